#!/usr/bin/env bash
# The environment of run.sh. Only --kaldi-ali-dir and --kaldi-graph-dir need Kaldi's binaries. See docs/kaldi.md.
# A path.sh in the working directory replaces this file.

# export KALDI_ROOT=/opt/kaldi
# . "$KALDI_ROOT/tools/config/common_path.sh"
# export PATH=$KALDI_ROOT/egs/wsj/s5/utils/parallel:$PATH  # run.pl, queue.pl and slurm.pl
