#!/usr/bin/env bash
# The TIMIT recipe: stage 0 prepares the corpus, and stages 1 to 7 are the same as for any other.
set -euo pipefail

if [[ $# -eq 0 ]]; then
  echo "usage: $0 --timit DIR [--exp exp/timit] [--budgets 1,10] [other options of 'sslkd run']" >&2
  exit 2
fi

exec "$(dirname "$(readlink -f "$0")")/../queues.sh" --exp exp/timit "$@"
