"""Alignments are unchanged by a round trip through CTMs and TextGrids."""

from pathlib import Path

import numpy as np
import pytest

from sslkd.data.classes import ClassTable
from sslkd.data.labels import FrameTiming
from sslkd.features.options import MfccOptions
from sslkd.io.atomic import write_lines
from sslkd.io.records import INTEGERS
from tests.support import read_table, write_table

FRAME_OPTIONS = [
    {},
    {"snip_edges": False},
    {"frame_length": 50.0},
    {"frame_shift": 12.5},
    {"frame_shift": 30.0},
    {"frame_shift": 5.0},
]
CLASSES = ClassTable(("0", "1", "2", "3"))
TOPOLOGY = """<Topology> <TopologyEntry> <ForPhones> 1 2 3 </ForPhones>
<State> 0 <PdfClass> 0 <Transition> 0 0.5 <Transition> 1 0.5 </State> <State> 1 </State> </TopologyEntry> </Topology>"""


def make_labels(min_duration):
    durations = np.random.default_rng(0).integers(min_duration, 30, 200)
    return np.repeat(np.arange(200, dtype=np.int32) % 3 + 1, durations)


def import_labels(cli, frame_count, timing):
    """Run make-ali on the directory `data`, whose only utterance is u."""
    write_lines(Path("data/utt2spk"), ["u s"])
    CLASSES.write(Path("classes.txt"))
    feats = write_table("feats", {"u": np.zeros((frame_count, 1), np.float32)}, {"timing": timing})
    cli("make-ali", "classes.txt", "data", feats, "ali")
    return read_table("scp:ali/ali.scp", INTEGERS)["u"].tolist()


@pytest.mark.parametrize("options", FRAME_OPTIONS, ids=str)
def test_ctm_from_ali_to_phones_is_exact(cli, kaldi, options):
    labels, timing = make_labels(1), MfccOptions(**options).timing
    # Phone p has the transition ids 2p - 1 (its self-loop) and 2p (its exit).
    write_lines(Path("ali.txt"), ["u " + " ".join(map(str, 2 * labels - (np.diff(labels, append=0) == 0)))])
    Path("topo").write_text(TOPOLOGY)
    kaldi("gmm-init-mono topo 1 final.mdl tree")
    ctm = kaldi(f"ali-to-phones --ctm-output --frame-shift={timing['shift']} final.mdl ark:ali.txt -")
    write_lines(Path("data/phones.ctm"), ctm.splitlines())
    assert import_labels(cli, len(labels), timing) == labels.tolist()

    rows = list(map(str.split, ctm.splitlines()))
    write_lines(Path("data/segments"), [f"u rec 7.123 {7.123 + len(labels) * timing['shift']}"])
    write_lines(Path("data/phones.ctm"), (f"rec 1 {float(row[2]) + 7.123:.3f} {row[3]} {row[4]}" for row in rows))
    assert import_labels(cli, len(labels), timing) == labels.tolist()


@pytest.mark.parametrize("output", ["--ctm=data/phones.ctm", "--textgrids=data/textgrids"])
@pytest.mark.parametrize(
    "options", [{}, {"frame_shift": 12.5, "snip_edges": False}, {"sample_frequency": 22050.0}], ids=str
)
def test_decode_phones_output_is_exact(cli, output, options):
    labels, timing = make_labels(3)[:400], MfccOptions(**options).timing
    labels[-3:] = labels[-4]
    log_posteriors = np.log(np.eye(4, dtype=np.float32)[labels] + np.float32(1e-20))
    description = {"encoding": "log", "classes": CLASSES.symbols, "timing": timing}
    cli("decode-phones", output, write_table("post", {"u": log_posteriors}, description))
    assert import_labels(cli, len(labels), timing) == labels.tolist()


def test_times_to_frames_inverts_frames_to_times():
    frames = np.arange(100_000)
    for timing in FrameTiming(), FrameTiming(220 / 22050, 0.0125), FrameTiming(0.0125, 0.00625):
        assert (timing.times_to_frames(timing.frames_to_times(frames)) == frames).all()
