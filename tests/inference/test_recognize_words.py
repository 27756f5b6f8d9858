"""`recognize` with a CTC model."""

from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import soundfile

from sslkd.cli.main import execute_command
from sslkd.data.textgrid import read_textgrid
from sslkd.features.context import get_stored_transform
from sslkd.features.options import parse_stored_options
from sslkd.inference.audio_files import find_audio_files
from sslkd.inference.word_transcription import FeaturePipeline
from sslkd.io.records import MATRIX
from sslkd.io.tables import Table
from tests.support import LEXICON, SAMPLE_RATE, make_set, read_file_lines, synthesize_tones

SENTENCES = [["cad", "bac", "db"], ["ab", "dc", "ab"], ["db", "cad", "cad"], ["bac", "ab", "dc"]]
# Each sentence starts at a multiple of this.
SENTENCE_SECONDS = 3
TRAIN_COMMAND = (
    "train --criterion=ctc --role=teacher --units=ctc --text=data/text --feats=scp:feats/feats.scp"
    " --hidden=32 --layers=1 --epochs=15 --batch-steps=100 --learning-rate=0.01"
)
REGULARIZERS = ("dropout", "stretch", "time-mask", "channel-mask", "noise")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("words")
    random, tables = np.random.default_rng(0), {"wav.scp": "", "utt2spk": "", "text": ""}
    for index, words in enumerate([*SENTENCES, *random.choice(list(LEXICON), (16, 3))]):
        write_recording(path := directory / f"data/{index:02}.wav", [words], seconds=1.3 + index % 4 * 0.3)
        for name, value in zip(tables, (path, "speaker", " ".join(words)), strict=True):
            tables[name] += f"u{index:02} {value}\n"
    for name, content in tables.items():
        (directory / "data" / name).write_text(content)
    commands = [
        "compute-mfcc scp:data/wav.scp ark,scp:raw.ark,raw.scp".split(),
        "finish-feats --cmvn=none --computed=scp:raw.scp data feats".split(),
        "make-units data/text ctc".split(),
        "make-ctc-graph --transcripts=data/text ctc graph".split(),
        [*TRAIN_COMMAND.split(), *(f"--{name}=0" for name in REGULARIZERS), "model"],
        "dump-posteriors model scp:feats/feats.scp ark:post.ark".split(),
        "tune-ctc --dev=data graph ark:post.ark model".split(),
    ]
    with chdir(directory):
        assert not any(map(execute_command, commands))
    return directory / "model"


def write_recording(path, sentences, seconds=SENTENCE_SECONDS):
    random, parts = np.random.default_rng(0), []
    for words in sentences:
        phones = ["sil", *" sil ".join(map(LEXICON.get, words)).split(), "sil"]
        lengths = [SAMPLE_RATE // 10] * (len(phones) - 1)
        parts.append(synthesize_tones(phones, [*lengths, round(seconds * SAMPLE_RATE) - sum(lengths)], random))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.concatenate(parts), SAMPLE_RATE)


def test_every_format_has_the_words_on_the_timeline(cli, model):
    write_recording("talk.wav", SENTENCES)
    formats = [f"--format={name}" for name in ("txt", "srt", "ctm", "textgrid", "eaf")]
    suggestions = cli("recognize", *formats, model, "talk.wav").out.splitlines()
    phrases, words = list(map(" ".join, SENTENCES)), [word for sentence in SENTENCES for word in sentence]
    assert read_file_lines("recognized/talk.txt") == phrases == read_file_lines("recognized/talk.srt")[2::4]
    ctm_rows = [line.split() for line in read_file_lines("recognized/talk.ctm")]
    assert [row[4] for row in ctm_rows] == words and all(0.5 < float(row[5]) <= 1 for row in ctm_rows)
    np.testing.assert_allclose(
        [float(row[2]) for row in ctm_rows[::3]], 0.1 + SENTENCE_SECONDS * np.arange(4), atol=0.2
    )
    tiers = read_textgrid(Path("recognized/talk.TextGrid")).tiers
    texts = {tier.name: [text for *_, text in tier.entries if text] for tier in tiers}
    assert texts == {"sslkd phrases": phrases, "sslkd words": words, "sslkd confidence": [row[5] for row in ctm_rows]}
    assert all(f">{phrase}<" in Path("recognized/talk.eaf").read_text() for phrase in phrases)
    confidences = [float(line.split("\t")[3]) for line in suggestions]
    assert confidences and confidences == sorted(confidences)


def test_directory_with_equal_stems_and_files_without_words(cli, model):
    write_recording("new/a/talk.wav", SENTENCES[:1])
    write_recording("new/b/c/talk.flac", SENTENCES[1:2])
    noise = np.random.default_rng(0).normal(0, 0.1, 5 * SAMPLE_RATE)
    for name, samples in {"noise": noise, "silence": 0 * noise, "no-samples": noise[:0]}.items():
        soundfile.write(f"new/b/{name}.wav", samples, SAMPLE_RATE)
    Path("new/b/no-bytes.wav").touch()
    Path("new/b/damaged.wav").write_text("not audio")
    assert "new/b/damaged.wav" in cli.expect_error("recognize", "--format=txt", "--format=textgrid", model, "new")
    actual = {str(path.relative_to("recognized")): path.read_text().split() for path in Path().glob("*/**/*.txt")}
    expected = {f"b/{name}.txt": [] for name in ("noise", "silence", "no-samples", "no-bytes")}
    assert actual == expected | {"a/talk.txt": SENTENCES[0], "b/c/talk.txt": SENTENCES[1]}
    assert read_textgrid(Path("recognized/b/no-samples.TextGrid")).end > 0


@pytest.mark.parametrize("suffix", ["TextGrid", "eaf", "srt"])
def test_corrected_output_is_a_transcript(cli, model, suffix):
    write_recording("corpus/talk.wav", SENTENCES)
    assert "corpus/talk.wav" in cli("recognize", f"--format={suffix}", model, "corpus").out
    Path(f"corpus/talk.{suffix}").write_text(Path(f"recognized/talk.{suffix}").read_text().replace("ab dc ab", "ab ab"))
    cli("prepare-folder", "corpus", "data")
    actual = [line.split()[1:] for line in read_file_lines("data/train/text")]
    assert actual == [SENTENCES[0], ["ab", "ab"], *SENTENCES[2:]]
    assert not cli("recognize", "--output=again", model, "corpus").out


def test_output_names_are_distinct(cli):
    paths = list(map(Path, ["x/a/one.wav", "x/b/one.wav", "x/b/one.mp3", "x/b/two.v1.wav"]))
    assert find_audio_files([paths[0], paths[3], paths[0].absolute()]) == {
        paths[0]: Path("one"),
        paths[3]: Path("two.v1"),
    }
    assert list(map(str, find_audio_files(paths).values())) == ["a/one", "b/one.wav", "b/one.mp3", "b/two.v1"]


@pytest.mark.parametrize("cmvn", ["speaker", "utterance", "causal"])
def test_features_in_memory_equal_those_of_stage_1(cli, cmvn):
    make_set(Path("data"), ["s0", "s1"], 2, 0)
    cli("compute-mfcc", "scp:data/wav.scp", "ark,scp:raw.ark,raw.scp")
    cli("finish-feats", f"--cmvn={cmvn}", "--computed=scp:raw.scp", "data", "feats")
    expected = Table("scp:feats/feats.scp", MATRIX)
    pipeline = FeaturePipeline(*parse_stored_options(expected.description), get_stored_transform(expected.description))
    segments = [(key, soundfile.read(f"data/audio/{key}.wav", dtype="float32")[0]) for key in expected.locations]
    for (key, actual), expected_key in zip(pipeline.compute_features(segments), expected.locations, strict=True):
        assert key == expected_key
        np.testing.assert_allclose(actual, expected[key], atol=1e-3)


def test_phone_model_writes_the_readable_files(cli, finished):
    write_recording("new/talk.wav", SENTENCES[:1])
    Path("new/damaged.wav").write_text("not audio")
    model = finished.exp / "50/teacher"
    assert "new/damaged.wav" in cli.expect_error("recognize", "--format=ctm", model, "new")
    assert [path.name for path in Path("recognized").iterdir()] == ["talk.ctm"]
    assert "gives phones" in cli.expect_error("recognize", "--format=srt", model, "new")
