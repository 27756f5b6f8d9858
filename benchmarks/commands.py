"""Every command's time and peak memory: on a few utterances, on a corpus, and on ten copies of it.

DATA has train, dev and test, with wav.scp, utt2spk, text and phones.ctm; and lexicon.txt and lm_text.txt[.gz].
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from harness import BENCHMARK_DIRECTORY, print_table, run_in_subprocess, time_command
from resize import resize_corpus, write_corpus_layouts

from sslkd.cli.main import sslkd

# Number of copies of the corpus, and the interface. 1x runs first, since the others reuse its network.
COLUMNS = {"1x": (1, "sslkd"), "tiny": (0, "sslkd"), "tiny-bin": (0, "bin"), "10x": (10, "bin")}
# Commands with a fixed input size, and commands that only start others.
EXCLUDED_COMMANDS = {"demo", "prepare-demo", "run-job", "serve-jobs"}

MFCC, FEATS, ALI = "scp:exp/mfcc/train/feats.scp", "scp:exp/sets/train/feats.scp", "scp:exp/sets/train/ali.scp"
LABELLED_FEATS, LABELLED_ALI = "scp:exp/10/labelled/feats.scp", "scp:exp/10/labelled/ali.scp"
DEV_FEATS, DEV_ALI, DEV_POST = (
    "scp:exp/sets/dev/feats.scp",
    "scp:exp/sets/dev/ali.scp",
    "scp:exp/10/teacher/dev.post.scp",
)
WORD_SETS, POST, DISCARD = "--dev exp/sets/dev --lattices ark:lat.ark", "scp:post/post.scp", "ark:/dev/null"
DEV_SCP_FLAGS = "--feats exp/sets/dev/feats.scp --labelled few/labelled/feats.scp"
SHORT_RUN_FLAGS = "--oracle false --generations 1 --set teacher.model=lstm --set train.epochs=0.1"
CTC_FLAGS = "--criterion ctc --role teacher --units units --text data/dev/text"
AS_KALDI_LATTICES = r"""awk '/\[/ { print $1; end = 0; next }
  { ids = ""; for (n = $6; n < $7; n++) ids = ids (ids ? "_1" : 1); print $1, $2, $3, $4 "," $5 "," ids }
  $2 > end { end = $2 } /\]/ { print end "\n" }'"""

# The input's label, and the command. A command without a label prepares the next one, and is not timed.
COMMANDS = [
    ("stages 1 to 3", "run --data data --exp exp --budgets 10 --stop-stage 3"),
    ("the same, up to date", "run --data data --exp exp --budgets 10 --stop-stage 3"),
    ("train", "prepare-librispeech librispeech out/librispeech"),
    ("train", "prepare-timit --allow-partial timit out/timit"),
    ("dev", "prepare-iban iban out/iban"),
    ("all", "validate-data-dir data"),
    ("all", "list-classes data out/classes.txt"),
    ("train", f"make-ali exp/ali/classes.txt data/train {FEATS} out/ali"),
    ("all", "make-sets data exp/feats exp/ali out/sets"),
    ("all", "make-ctc-sets data out/transcript-sets"),
    ("train", "draw-ctc-audio out/transcript-sets/train out/ctc-audio"),
    ("train", "split --budget 0.3 exp/sets/train few"),
    ("train", f"info {FEATS}"),
    ("dev", f"compute-mfcc scp:data/dev/wav.scp {DISCARD}"),
    ("dev", f"compute-fbank scp:data/dev/wav.scp {DISCARD}"),
    ("dev", "make-fbank data/dev out/fbank"),
    ("train", f"copy-feats {FEATS} {DISCARD}"),
    ("train", f"compute-cmvn-stats --utt2spk data/train/utt2spk {MFCC} ark:cmvn.ark"),
    ("train", f"apply-cmvn --utt2spk data/train/utt2spk ark:cmvn.ark {MFCC} {DISCARD}"),
    ("train", f"add-deltas {MFCC} {DISCARD}"),
    ("train", f"splice-feats {MFCC} {DISCARD}"),
    ("dev", "finish-feats --cmvn causal --computed scp:exp/mfcc/dev/feats.scp data/dev causal"),
    ("", f"test -d ../teacher || sslkd train --role teacher --epochs 1 --feats {FEATS} --ali {ALI} ../teacher"),
    ("train", f"dump-posteriors ../teacher {FEATS} ark,scp:post.partial/post.1.ark,post.partial/post.1.scp"),
    ("train", "merge-shards --nj 1 --stem post post"),
    ("0.2 passes over train", f"train --role student --epochs 0.2 --feats {FEATS} --posteriors {POST} student"),
    ("a model", "select-model --or-first student out/student"),
    ("a model", "export-onnx student out/student.onnx"),
    ("train", f"copy-posteriors {POST} {DISCARD}"),
    ("train", f"adapt-feats --utt2spk data/train/utt2spk {POST} {FEATS} {DISCARD}"),
    ("train", f"score-frames {POST} {ALI}"),
    ("train", f"decode-phones --text phones.hyp {POST}"),
    ("train", "compute-wer exp/sets/train/phones.text phones.hyp"),
    ("dev", "evaluate --model ../teacher --dev exp/sets/dev --train-phones exp/sets/train/phones.text exp/10/teacher"),
    ("dev", "report exp exp/10/teacher/scores.json"),
    ("", f"sslkd decode-phones --textgrids folder {DEV_POST}"),
    ("dev", "prepare-folder folder out/folder"),
    ("dev", "align-folder iban/data/wav out/timed"),
    ("dev", "recognize --output out/recognized ../teacher $(find folder -type l)"),
    ("", f"sslkd train --role baseline --epochs 0.001 --feats scp:causal/feats.scp --ali {DEV_ALI} live"),
    ("", "head -c $((100000 * $(wc -l <data/dev/utt2spk))) /dev/urandom >samples.raw"),
    ("as much noise as dev", "stream-posteriors live <samples.raw"),
    ("0.6% of train", "store-states --layer 4 openai/whisper-base few/labelled few/labelled out/states"),
    ("whisper-base", "make-encoder --layers 3 openai/whisper-base encoder"),
    ("0.6% of train", "encode-audio encoder few/labelled out/encoded"),
    ("10% of train", f"train-gmm --ali {LABELLED_ALI} {LABELLED_FEATS} gmm"),
    ("10% of train", f"align --data data gmm {LABELLED_FEATS} data/train/text out/aligned"),
    ("10% of train", f"select-fisher gmm {LABELLED_FEATS} {LABELLED_ALI} selection.npz"),
    ("dev", f"classify-segments gmm {DEV_FEATS} {DEV_ALI} {DISCARD}"),
    ("dev", f"compute-fisher gmm {DEV_FEATS} {DEV_ALI} selection.npz {DISCARD}"),
    ("", "awk 'NR % 2' exp/sets/dev/ali.scp >half.scp"),
    ("dev, half labelled", f"make-graph --ali scp:half.scp {DEV_POST} graph.npz"),
    ("dev, half labelled", f"tune-graph graph.npz {DEV_ALI} pmp.json"),
    ("dev, half labelled", f"propagate graph.npz {DISCARD}"),
    ("train", f"acc-hlda-stats --ali {ALI} {FEATS} ark:stats.ark"),
    ("dev", "estimate-hlda --dev exp/sets/dev ark:stats.ark hlda"),
    ("dev", f"classify-frames hlda {DEV_FEATS} {DISCARD}"),
    ("train", f"transform-feats hlda/final.mat 'ark:sslkd splice-feats {MFCC} ark:- |' {DISCARD}"),
    ("text", "filter-lm-text --exclude data/dev --exclude data/test data/lm_text.txt filtered.txt"),
    ("train", "make-units data/train/text units"),
    ("text", "make-ctc-graph --transcripts data/train/text --lm-text data/lm_text.txt units ctc-graph"),
    ("", f"sslkd train {CTC_FLAGS} --epochs 1 --feats {DEV_FEATS} ctc-model"),
    ("", f"sslkd dump-posteriors ctc-model {DEV_FEATS} ark,scp:ctc.ark,ctc.scp"),
    ("dev", "tune-ctc --dev data/dev ctc-graph scp:ctc.scp ctc-model"),
    ("dev", "decode-ctc ctc-model scp:ctc.scp out/words.ctm"),
    ("dev", "score-ctc --dev data/dev --dev-hyp out/words.ctm ctc-model"),
    ("a model", "select-ctc-model --model ctc-model out/ctc-model"),
    ("", "sslkd make-fbank --num-mel-bins 64 --cmvn none --deltas 0 data/dev log-mel"),
    (
        "",
        "sslkd train --criterion ctc --role baseline --epochs 1 --text data/dev/text --units units "
        "--feats scp:log-mel/feats.scp live-ctc",
    ),
    ("", "sslkd dump-posteriors live-ctc scp:log-mel/feats.scp ark:live-ctc.ark"),
    ("", "sslkd tune-ctc --dev data/dev ctc-graph ark:live-ctc.ark live-ctc"),
    ("as much noise as dev", "stream-words live-ctc <samples.raw"),
    ("text", "normalize-text units data/lm_text.txt out/normalized.txt"),
    ("text", "train-lm data/lm_text.txt lm.arpa"),
    ("text", "compute-perplexity lm.arpa data/lm_text.txt"),
    ("text", "make-decoding-graph --data data lm.arpa exp/ali/classes.txt graph"),
    ("dev", f"decode-words graph {DEV_POST} ark:lat.ark"),
    ("dev", "list-words --format nbest ark:lat.ark"),
    ("", f"sslkd copy-feats ark:lat.ark ark,t:- | {AS_KALDI_LATTICES} >lat.txt"),
    ("dev", f"import-lattices graph/words.txt ark:lat.txt {DISCARD}"),
    ("dev", f"score-words {WORD_SETS} words"),
    ("dev", f"train-confidence {WORD_SETS} words"),
    ("", "cp -R ../teacher out/word-model && cp words/scales.json out/word-model"),
    ("dev", f"add-word-decoder {WORD_SETS} graph out/word-model"),
    ("train", "draw-audio --share 0.5 exp/10 out/audio"),
    ("dev", "select-hypotheses words/confidence.npz ark:lat.ark exp/sets/dev selection"),
    ("dev", f"select-transcripts {DEV_SCP_FLAGS} selection/words.ctm exp/sets/dev out/transcripts"),
    ("dev", f"make-targets --data data {DEV_POST} selection/words.ctm {DISCARD}"),
    ("train", f"align-posteriors --data data {POST} data/train/text {DISCARD}"),
    ("dev", "find-cohorts ark:lat.ark cohorts.txt"),
    ("text", "train-cohort-lm data/lm_text.txt cohorts.txt cohort.npz"),
    ("dev", f"rescore-words {WORD_SETS} --cohort-lm cohort.npz lm.arpa out/rescored"),
    ("", "rm -r exp/10/teacher"),
    ("stages 4 to 7, with 0.1 passes of each network", f"run --data data --exp exp --budgets 10 {SHORT_RUN_FLAGS}"),
]
KALDI_ALI = "ark:gunzip -c ../kaldi/mono_ali/ali.1.gz | ali-to-pdf ../kaldi/mono_ali/final.mdl ark:- ark:- |"
KALDI_TABLES = f"--feats {LABELLED_FEATS} --ali '{KALDI_ALI}'"
KALDI_SEARCH = "--acoustic-scale 0.3 --beam 10 --lattice-beam 4 ../kaldi/mono_ali/final.mdl ../kaldi/graph"
if shutil.which("latgen-faster-mapped"):
    COMMANDS += [
        ("", f"test -d ../wav || {sys.executable} {BENCHMARK_DIRECTORY}/resize.py data exp/10/labelled ../wav"),
        ("", f"test -d ../kaldi || {BENCHMARK_DIRECTORY.parent}/egs/kaldi_mono/run.sh ../wav ../kaldi 8 500"),
        ("", f"test -d ../pdfs || sslkd train --role teacher --epochs 20 {KALDI_TABLES} ../pdfs"),
        ("dev", f"kaldi-decode --model ../pdfs {KALDI_SEARCH} {DEV_FEATS} out/kaldi/decode_dev/lat.1.gz"),
        ("dev", "kaldi-score --dev exp/sets/dev ../kaldi/graph out/kaldi"),
    ]
else:
    EXCLUDED_COMMANDS |= {"kaldi-decode", "kaldi-score"}


def format_command(interface, command):
    name, _, arguments = command.partition(" ")
    if interface == "sslkd":
        return f"sslkd {command}"
    return f"{BENCHMARK_DIRECTORY.parent / ('egs/timit/run.sh' if name == 'run' else f'bin/sslkd-{name}')} {arguments}"


def time_column(source, directory, copy_count, interface):
    directory.mkdir()
    os.chdir(directory)
    run_in_subprocess(resize_corpus, source, directory / "data", copy_count)
    run_in_subprocess(write_corpus_layouts, directory / "data", directory)
    if not copy_count:  # a few utterances need not have every class of the shared network
        time_command("cp ../teacher/classes.txt data")
    for input_label, command in COMMANDS:
        timing = time_command(format_command(interface, command) if input_label else command)
        if input_label:
            cell = f"{timing.seconds:.1f} s" + (f", {timing.megabytes:.0f} MB" if copy_count else "")
            print(directory.name, command.split()[0], cell, file=sys.stderr)
            yield cell


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="by default, the demo's synthetic corpus")
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=COLUMNS, help="1x first, unless --keep has it")
    parser.add_argument("--keep", type=Path, help="work in this directory, and leave it")
    options = parser.parse_args()
    rows = [(command.split()[0], input_label) for input_label, command in COMMANDS if input_label]
    if missing := sslkd.commands.keys() - dict(rows).keys() - EXCLUDED_COMMANDS:
        sys.exit(f"add {', '.join(sorted(missing))} to COMMANDS")
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as scratch:
        work = (options.keep or Path(scratch)).absolute()
        work.mkdir(exist_ok=True)
        source = (options.data or work / "demo").absolute()
        if not options.data:
            time_command(f"sslkd prepare-demo {source}")
        columns = [list(time_column(source, work / name, *COLUMNS[name])) for name in options.columns]
    table = ([f"`{name}`", input_label, *cells] for (name, input_label), *cells in zip(rows, *columns, strict=True))
    print_table(["Command", "Reads", *options.columns], table)


if __name__ == "__main__":
    main()
