#!/usr/bin/env bash
# The LibriSpeech recipe: stage 2 aligns its transcripts. With --download, it fetches mini-LibriSpeech into DIR.
set -euo pipefail

if [[ $# -eq 0 ]]; then
  echo "usage: $0 --librispeech DIR [--download] [--exp exp/librispeech] [--budgets 1,10] [other options of 'sslkd run']" >&2
  exit 2
fi

exec "$(dirname "$(readlink -f "$0")")/../queues.sh" --exp exp/librispeech "$@"
