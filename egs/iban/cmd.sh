#!/usr/bin/env bash
# How run.sh submits jobs. With neither variable set, they run on this machine. See docs/clusters.md.
# A cmd.sh in the working directory replaces this file.

# export train_cmd="sbatch --mem=4G"  # features, dumps and decoding; or run.pl, queue.pl, slurm.pl
# export cuda_cmd="sbatch --gres=gpu:1"  # training
