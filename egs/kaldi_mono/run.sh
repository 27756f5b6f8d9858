#!/usr/bin/env bash
# A small monophone system, made with Kaldi's binaries alone, to try sslkd inside a Kaldi pipeline.
# It stands in for the features, alignments and graph that your own recipe already has.
#
# DATA holds train, dev and test (utt2spk, text, and a wav.scp of WAV audio), lexicon.txt and lm_text.txt[.gz].
# OUT gets data/{train,dev,test} with feats.scp and cmvn.scp, mono_ali, and graph.
# shellcheck disable=SC2086 # $stage and $stop_stage are integers
set -euo pipefail
export LC_ALL=C

stage=0
stop_stage=4
while [[ "${1:-} ${2:-}" =~ ^--(stage|stop[-_]stage)([= ])([0-4])( |$) ]]; do
  printf -v "${BASH_REMATCH[1]/-/_}" %s "${BASH_REMATCH[3]}"
  if [[ ${BASH_REMATCH[2]} == = ]]; then shift; else shift 2; fi
done
if [[ $# -lt 2 || $1 == --* || $stage -gt $stop_stage ]]; then
  echo "usage: $0 [--stage 0..4] [--stop-stage 0..4] DATA OUT [ITERATIONS [GAUSSIANS]]" >&2
  exit 2
fi
data=$1 iterations=${3:-16} gaussians=${4:-1000}
mkdir -p "$2"/{lang,mono_ali,graph}
out=$(cd "$2" && pwd)
lang=$out/lang ali=$out/mono_ali graph=$out/graph
train=$out/data/train model=$ali/final.mdl feats=ark:$out/deltas.ark
exec 3>&2 2>"$out/log"
trap 'echo "$0: failed; see $out/log" >&3' ERR

number_symbols() { awk '{ print $1, NR - 1 }'; }

if [ $stage -le 0 ] && [ $stop_stage -ge 0 ]; then
  # Stage 0: MFCCs and CMVN statistics, in OUT/data
  for set in train dev test; do
    dir=$out/data/$set
    mkdir -p "$dir"
    cp "$data/$set"/{wav.scp,utt2spk,text} "$dir"
    awk '{ utterances[$2] = utterances[$2] " " $1 } END { for (s in utterances) print s utterances[s] }' "$dir/utt2spk" | sort >"$dir/spk2utt"
    compute-mfcc-feats "scp:$dir/wav.scp" ark:- | copy-feats --compress=true ark:- "ark,scp:$dir/feats.ark,$dir/feats.scp"
    compute-cmvn-stats "--spk2utt=ark:$dir/spk2utt" "scp:$dir/feats.scp" "ark,scp:$dir/cmvn.ark,$dir/cmvn.scp"
  done
fi

if [ $stage -le 1 ] && [ $stop_stage -ge 1 ]; then
  # Stage 1: the lexicon transducer and the HMM topology, in OUT/lang
  # Every pronunciation ends in a disambiguation symbol, which keeps the graph determinisable.
  awk '{ word = $1; $1 = ""; print word $0, "#" ++seen[$0] }' "$data/lexicon.txt" >"$lang/lexicon.txt"
  { echo '<eps>'; cut -d' ' -f1 "$lang/lexicon.txt" | sort -u; echo '#0'; } | number_symbols >"$graph/words.txt"
  {
    printf '%s\n' '<eps>' sil
    cut -d' ' -f2- "$lang/lexicon.txt" | tr ' ' '\n' | grep -vx -e sil -e '#.*' | sort -u
    echo '#0'
    awk '{ print $NF }' "$lang/lexicon.txt" | sort -u
  } | number_symbols >"$lang/phones.txt"
  awk '/^#/ { print $2 }' "$lang/phones.txt" >"$lang/disambig.int"
  awk 'BEGIN { cost = log(2); print 0, 1, "<eps>", "<eps>", cost; print 0, 1, "sil", "<eps>", cost
               print 2, 1, "sil", "<eps>"; print 1, 1, "#0", "#0"; states = 3 }
       { from = 1
         for (i = 2; i < NF; i++) { print from, states, $i, i == 2 ? $1 : "<eps>"; from = states++ }
         print from, 1, $NF, "<eps>", cost; print from, 2, $NF, "<eps>", cost }
       END { print 1 }' "$lang/lexicon.txt" |
    fstcompile "--isymbols=$lang/phones.txt" "--osymbols=$graph/words.txt" | fstarcsort --sort_type=olabel >"$lang/L.fst"

  {
    echo "<Topology> <TopologyEntry> <ForPhones> $(awk 'NR > 1 && !/^#/ { printf "%s ", $2 }' "$lang/phones.txt") </ForPhones>"
    for state in 0 1 2; do
      echo "<State> $state <PdfClass> $state <Transition> $state 0.75 <Transition> $((state + 1)) 0.25 </State>"
    done
    echo "<State> 3 </State> </TopologyEntry> </Topology>"
  } >"$lang/topo"
fi

if [ $stage -le 2 ] && [ $stop_stage -ge 2 ]; then
  # Stage 2: a flat start and Viterbi training, in OUT/mono_ali
  apply-cmvn "--utt2spk=ark:$train/utt2spk" "scp:$train/cmvn.scp" "scp:$train/feats.scp" ark:- | add-deltas ark:- "$feats"
  gmm-init-mono "--train-feats=$feats" "$lang/topo" 39 "$model" "$ali/tree"
  awk 'NR == FNR { id[$1] = $2; next } { for (i = 2; i <= NF; i++) $i = id[$i]; print }' "$graph/words.txt" "$train/text" |
    compile-train-graphs "--read-disambig-syms=$lang/disambig.int" "$ali/tree" "$model" "$lang/L.fst" ark:- "ark:$out/graphs.ark"
  align-equal-compiled "ark:$out/graphs.ark" "$feats" "ark:$out/ali.ark"
  for ((iteration = 1; iteration <= iterations; iteration++)); do
    gmm-acc-stats-ali "$model" "$feats" "ark:$out/ali.ark" "$out/stats"
    gmm-est --min-gaussian-occupancy=3 "--mix-up=$((gaussians * iteration / iterations))" "$model" "$out/stats" "$model"
    gmm-align-compiled --acoustic-scale=0.1 --self-loop-scale=0.1 --beam=10 --retry-beam=40 \
      "$model" "ark:$out/graphs.ark" "$feats" "ark:$out/ali.ark"
  done
  gzip <"$out/ali.ark" >"$ali/ali.1.gz"
  rm "$out"/{deltas.ark,graphs.ark,ali.ark,stats}
fi

if [ $stage -le 3 ] && [ $stop_stage -ge 3 ]; then
  # Stage 3: a word bigram, OUT/lang/G.fst
  # Absolute discounting, with the bigrams that occur at least twice. State 0 is the backoff state.
  gzip -cdf "$data"/lm_text.txt* |
    awk 'NR == FNR { if (!/^(<eps>|#0) /) { id[$1] = $2; words++ }; next }
         { last = start = words + 1
           for (i = 1; i <= NF; i++) {
             if (!($i in id)) { last = 0; continue }
             count[$i]++; total++
             if (last) { pairs[last, $i]++; context_count[last]++ }
             last = id[$i]
           } }
         END { print start, 0, "#0", "<eps>"
               for (pair in pairs) if (pairs[pair] > 1) {
                 split(pair, part, SUBSEP)
                 probability = (pairs[pair] - 0.75) / context_count[part[1]]
                 bigram_mass[part[1]] += probability
                 print part[1], id[part[2]], part[2], part[2], -log(probability)
               }
               for (word in id) {
                 print 0, id[word], word, word, -log((count[word] + 0.5) / (total + 0.5 * words))
                 print id[word], 0, "#0", "<eps>", -log(1 - bigram_mass[id[word]])
               }
               print 0 }' "$graph/words.txt" - |
    fstcompile "--isymbols=$graph/words.txt" "--osymbols=$graph/words.txt" | fstarcsort >"$lang/G.fst"
fi

if [ $stage -le 4 ] && [ $stop_stage -ge 4 ]; then
  # Stage 4: the decoding graph, OUT/graph/HCLG.fst
  fsttablecompose "$lang/L.fst" "$lang/G.fst" | fstdeterminizestar --use-log=true | fstminimizeencoded | fstarcsort |
    fstcomposecontext --context-size=1 --central-position=0 "--read-disambig-syms=$lang/disambig.int" "$lang/ilabels" |
    fstarcsort >"$lang/CLG.fst"
  make-h-transducer "--disambig-syms-out=$lang/disambig_tid.int" "$lang/ilabels" "$ali/tree" "$model" >"$lang/H.fst"
  fsttablecompose "$lang/H.fst" "$lang/CLG.fst" | fstdeterminizestar --use-log=true | fstrmsymbols "$lang/disambig_tid.int" |
    fstrmepslocal | fstminimizeencoded | add-self-loops --self-loop-scale=0.1 --reorder=true "$model" >"$graph/HCLG.fst"
fi
