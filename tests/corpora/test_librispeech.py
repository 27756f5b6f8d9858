"""The recipe, from a download from a local server to a student, with transcripts as the only labels."""

import os
import subprocess
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import soundfile

from sslkd.io.records import INTEGERS
from tests.support import (
    LEXICON,
    ROOT,
    SAMPLE_RATE,
    TINY_RUN,
    get_venv_environment,
    read_file_lines,
    read_keys,
    read_results,
    read_table,
    synthesize_tones,
)


@pytest.fixture
def mirror(cli):
    """Yield the --mirror flag of a local server, and the reference frame labels."""
    rng, reference_labels = np.random.default_rng(0), {}
    for site_directory in ("site/31", "site/11"):
        Path(site_directory).mkdir(parents=True)
    for part, speakers in (("train-clean-5", range(10, 18)), ("dev-clean-2", [20, 21])):
        for speaker in speakers:
            (chapter := Path(f"LibriSpeech/{part}/{speaker}/7")).mkdir(parents=True)
            for number in range(8):
                key, words = f"{speaker}-7-{number:04}", list(rng.choice(list(LEXICON), 3))
                phones = ["sil", *" ".join(map(LEXICON.get, words)).split(), "sil"]
                reference_labels[key] = np.repeat(phones, frames := rng.integers(7, 14, len(phones)))
                soundfile.write(chapter / f"{key}.flac", synthesize_tones(phones, frames * 160, rng), SAMPLE_RATE)
                with open(chapter / f"{speaker}-7.trans.txt", "a") as text:
                    print(key, *map(str.upper, words), *["ODD"] * (key == "10-7-0000"), file=text)
        with tarfile.open(f"site/31/{part}.tar.gz", "w:gz") as archive:
            archive.add(f"LibriSpeech/{part}")
    Path("site/11/librispeech-lexicon.txt").write_text("".join(f"{w.upper()}\t{p}1\n" for w, p in LEXICON.items()))
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=Path("site").absolute())
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"--mirror=http://127.0.0.1:{server.server_port}", reference_labels
        server.shutdown()


def test_recipe_trains_a_student_from_transcripts(cli, mirror):
    flags = ["--librispeech=mini", "--download", mirror[0], "--exp=exp", "--budgets=50", *TINY_RUN]
    env = get_venv_environment()
    process = subprocess.run([ROOT / "egs/librispeech/run.sh", *flags], env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert read_file_lines("exp/ali/train/missing_words.txt") == ["ODD 1"] and "10-7-0000" in read_keys(
        "exp/ali/train/ali.scp"
    )
    symbols = np.array(read_keys("exp/ali/classes.txt"))
    for directory in ("ali/test", "50/aligned/labelled", "50/aligned/dev"):
        alignments = read_table(f"scp:exp/{directory}/ali.scp", INTEGERS).items()
        assert np.concatenate([symbols[labels] == mirror[1][key][1:-1] for key, labels in alignments]).mean() > 0.85
    assert read_results(Path("exp"))[50, "student", "test", "frame_accuracy"] > 80
    # A budget's networks read neither stage 2's aligner, which has seen every transcript, nor its labels.
    script = cli("run", *flags, "--dry-run", "--stage=3", "--stop-stage=6").out
    assert "--text=" + str(Path("exp/50/labelled/text").absolute()) in script
    assert not any(
        name in script for name in ("ali/aligner", "50/labelled/ali.scp", "--dev=" + os.path.abspath("exp/sets"))
    )


def test_failed_download_leaves_no_files(cli, mirror):
    archive = Path("site/31/train-clean-5.tar.gz")
    archive.write_bytes(archive.read_bytes()[:50000])
    assert "not the archive" in cli.expect_error("prepare-librispeech", "--download", mirror[0], "mini", "data")
    assert "404" in cli.expect_error("prepare-librispeech", "--download", mirror[0] + "/no", "mini", "data")
    assert [path.name for path in Path("mini").rglob("*")] == ["LibriSpeech"]
