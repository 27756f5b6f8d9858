#!/usr/bin/env bash
# The Iban recipe. It takes every option of 'sslkd run'; --dry-run prints the commands of each stage.
# Settings are in conf/, queues in cmd.sh, and the environment in path.sh.
#
# 'make docs' generates this file. To add your own commands between the stages, edit a copy of it in this directory.
# They can use $data, $exp and sslkd.
# shellcheck disable=SC2086 # $stage and $stop_stage are integers

if [ $# -eq 0 ]; then
  echo "usage: $0 --iban DIR [--exp exp/iban] [--stage N] [--stop-stage N] [options of 'sslkd run']" >&2
  exit 2
fi

recipe_directory=$(dirname "$(readlink -f "$0")")
# shellcheck source=egs/common.sh
. "$recipe_directory/../common.sh"

stage=0
stop_stage=7
exp=exp/iban
parse_options "$@"

if [ $stage -le 0 ] && [ $stop_stage -ge 0 ]; then
  # Stage 0: prepare the corpus
  # Write the corpus as Kaldi data directories. No later stage is specific to the corpus.
  # Commands: prepare-iban
  # Outputs in $exp: data/{train,dev,test}
  run_stage 0
fi

if [ $stage -le 1 ] && [ $stop_stage -ge 1 ]; then
  # Stage 1: features
  # Validate the data directories, compute MFCCs or filterbanks, apply CMVN and append deltas.
  # Commands: validate-data-dir, compute-mfcc, compute-fbank, finish-feats
  # Outputs in $exp: feats/SET/{feats,cmvn}.{ark,scp}
  run_stage 1
fi

if [ $stage -le 2 ] && [ $stop_stage -ge 2 ]; then
  # Stage 2: alignments
  # Convert the labels to one class for each frame, or align the transcripts with a monophone GMM-HMM.
  # Commands: list-classes, make-ali, train-gmm, align
  # Outputs in $exp: ali/classes.txt, ali/SET/ali.{ark,scp}, ali/SET/phones.text
  run_stage 2
fi

if [ $stage -le 3 ] && [ $stop_stage -ge 3 ]; then
  # Stage 3: split
  # Split the training set into a labelled and an unlabelled part for each label budget. A corpus with only transcripts
  # is aligned again for each budget.
  # Commands: make-sets, split, train-gmm, align
  # Outputs in $exp: sets/{train,dev,test}, BUDGET/{labelled,unlabelled}
  run_stage 3
fi

if [ $stage -le 4 ] && [ $stop_stage -ge 4 ]; then
  # Stage 4: train the teacher and the baseline
  # Train the bidirectional teacher, and the baseline: the student's network on the labelled part alone.
  # Commands: store-states, train, dump-posteriors, adapt-feats, select-model
  # Outputs in $exp: BUDGET/{teacher,baseline}
  run_stage 4
fi

if [ $stage -le 5 ] && [ $stop_stage -ge 5 ]; then
  # Stage 5: dump posteriors
  # Write the teacher's posteriors for all training audio, labelled and unlabelled.
  # Commands: dump-posteriors, copy-posteriors
  # Outputs in $exp: BUDGET/post/post.scp
  run_stage 5
fi

if [ $stage -le 6 ] && [ $stop_stage -ge 6 ]; then
  # Stage 6: train the student
  # Train the student on the teacher's posteriors, which are streamed from disk.
  # Commands: train, select-model
  # Outputs in $exp: BUDGET/student
  run_stage 6
fi

if [ $stage -le 7 ] && [ $stop_stage -ge 7 ]; then
  # Stage 7: score and report
  # Score each system on dev and test, and write the report.
  # Commands: evaluate, kaldi-decode, kaldi-score, report
  # Outputs in $exp: BUDGET/SYSTEM/test.post.scp, results.json, report.{html,md}
  run_stage 7
fi
