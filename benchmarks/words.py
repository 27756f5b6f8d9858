"""The word decoder beside Kaldi's, and a pass of HLDA's EM: python benchmarks/words.py DATA EXP BUDGET

EXP has had `sslkd run --methods hlda,cohort-lm` at BUDGET. Decoders get one core, and the test set.
"""

import os
import sys
import tempfile
from pathlib import Path

from harness import SSLKD, print_table, time_command, time_interleaved

from sslkd.data.posteriors import PosteriorReader
from sslkd.decode.options import SearchOptions
from sslkd.io.writer import open_table_writer

ONE_CORE = "export OMP_NUM_THREADS=1;"


def benchmark_decoding(trial):
    search, reader, seconds = SearchOptions(), PosteriorReader(f"scp:{trial}/selftrain-seed/test.post.scp"), 0
    with open_table_writer("ark,scp:scores.ark,scores.scp") as write:
        for key, posteriors in reader:
            write(key, reader.compute_log_likelihoods(posteriors, search.prior_scale))
            seconds += len(posteriors.log_probs) * reader.timing.shift
    time_command(f"{SSLKD} make-decoding-graph --data data --fst-text graph.txt lm.arpa exp/ali/classes.txt graph")
    time_command("fstcompile graph.txt HLG.fst && head -n 1 scores.scp >first.scp")
    decode_command = f"{ONE_CORE} {SSLKD} decode-words --word-penalty 0 graph scp:{reader.name} ark:lat.ark"
    list_command = f"{SSLKD} list-words --word-penalty 0 ark:lat.ark"
    # Kaldi counts states, and a phone has three.
    flags = f"--beam={search.beam} --max-active={3 * search.max_active} --acoustic-scale={search.acoustic_scale}"
    commands = {
        "best words": f"{decode_command} --lattice-beam 0 && {list_command} >sslkd.txt",
        "`decode-faster`": f"{ONE_CORE} decode-faster {flags} HLG.fst ark:scores.ark ark,t:kaldi.int",
        "the same on one utterance": f"{ONE_CORE} decode-faster {flags} HLG.fst scp:first.scp ark:first.ark",
        "lattices and 100-best lists": f"{decode_command} && {list_command} --format nbest",
    }
    for name, timing in zip(commands, time_interleaved(list(commands.values()), 1), strict=True):
        yield [name, f"{timing.seconds:.1f}", f"{timing.seconds / seconds:.4f} for a second of audio"]
    words = Path("graph/words.txt").read_text().split()[::2]
    lines = (line.split() for line in Path("kaldi.int").read_text().splitlines())
    Path("kaldi.txt").write_text("".join(f"{key} {' '.join(words[int(n)] for n in rest)}\n" for key, *rest in lines))
    for name in ("sslkd", "kaldi"):
        yield [
            f"WER, {name}",
            "",
            time_command(f"{SSLKD} compute-wer exp/sets/test/text {name}.txt >&2").log.splitlines()[0],
        ]


def generate_rows(trial):
    text = next(Path("data").glob("lm_text.txt*"))
    time_command(f"{SSLKD} train-lm {text} lm.arpa")
    for arguments in (
        f"acc-hlda-stats --hlda {trial}/hlda scp:exp/sets/train/feats.scp ark:stats.ark",
        f"estimate-hlda --unlabelled ark:stats.ark scp:{trial}/transforms/labelled.scp hlda",
    ):
        timing = time_command(f"{SSLKD} {arguments}")
        yield [f"`{arguments.split()[0]}`", f"{timing.seconds:.1f}", f"{timing.megabytes:.0f} MB"]
    yield from benchmark_decoding(trial)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        for name, path in zip(("data", "exp"), sys.argv[1:], strict=False):
            Path(scratch, name).symlink_to(Path(path).absolute())
        os.chdir(scratch)
        print_table(["Work", "Seconds", "Notes"], generate_rows(f"exp/{sys.argv[3]}"))
