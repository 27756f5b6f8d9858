"""Audio containers: complete files are read to their end, and truncated ones are rejected."""

import io
import subprocess
import sys

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from sslkd.errors import UserError
from sslkd.io.audio import open_recording
from sslkd.io.specifiers import Location

RATE = 16000
NOISE = np.random.default_rng(0).normal(0, 3000, 2 * RATE).astype(np.int16)
TONE = (3000 * np.sin(0.1 * np.arange(3 * RATE))).astype(np.int16)
LOSSLESS_FORMATS = ["WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "FLAC"]


def encode_audio(samples, file_format="WAV", **options):
    stream = io.BytesIO()
    soundfile.write(stream, samples, RATE, format=file_format, **options)
    return stream.getvalue()


def encode_mp3_without_xing_header(samples):
    content = encode_audio(samples, "MP3", bitrate_mode="VARIABLE", compression_level=0.5)
    return content[content.index(content[:2], 4) :]


def encode_flac_without_length(samples):
    content = encode_audio(samples, "FLAC")
    return content[:21] + bytes([content[21] & 0xF0]) + bytes(20) + content[42:]


def encode_with_ffmpeg(samples, container_format, codec):
    stream = io.BytesIO()
    with av.open(stream, "w", format=container_format) as container:
        audio = container.add_stream(codec, rate=RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
        frame.sample_rate, frame.pts = RATE, 0
        container.mux([*audio.encode(frame), *audio.encode(None)])
    return stream.getvalue()


def read_samples(source):
    """Read the whole recording, and check that random access, blocks and the duration agree."""
    with open_recording(source) as recording:
        samples, rate = recording.read()
        np.testing.assert_allclose(np.concatenate(list(recording.iterate_blocks())) * 32768, samples, atol=0.1)
        assert recording.duration_seconds == len(samples) / rate
        np.testing.assert_allclose(recording.read(0, 0.5, 1).samples, samples[rate // 2 : rate], atol=0.1)
    return samples


@pytest.fixture(params=["file", "pipe"])
def create_source(request, tmp_path):
    def write_source(content):
        (path := tmp_path / "audio").write_bytes(content)
        return Location(str(path) if request.param == "file" else f"cat '{path}' |")

    return write_source


@pytest.mark.parametrize("file_format", LOSSLESS_FORMATS)
def test_lossless_file_is_exact_and_rejected_if_truncated(create_source, file_format):
    content = encode_audio(NOISE, file_format)
    np.testing.assert_array_equal(read_samples(create_source(content)), NOISE)
    with pytest.raises(UserError):
        read_samples(create_source(content[: len(content) * 3 // 4]))


def test_mp3_segments_equal_slices_of_the_whole():
    content = encode_audio(np.concatenate([NOISE, TONE]), "MP3", bitrate_mode="CONSTANT", compression_level=0.9)
    with open_recording(content) as recording:
        samples = recording.read().samples
        for start_sample in range(4 * RATE, 0, -5000):
            segment = recording.read(0, start_sample / RATE, start_sample / RATE + 0.25).samples
            np.testing.assert_allclose(segment, samples[start_sample : start_sample + RATE // 4], atol=0.1)


def test_truncated_mp3_is_rejected(create_source):
    content = encode_audio(NOISE, "MP3")
    assert len(read_samples(create_source(content))) == len(NOISE)
    with pytest.raises(UserError, match="truncated"):
        read_samples(create_source(content[: len(content) * 3 // 4]))


def test_flac_without_length_is_exact_and_rejected_if_truncated(create_source):
    content = encode_flac_without_length(NOISE)
    np.testing.assert_array_equal(read_samples(create_source(content)), NOISE)
    with pytest.raises(UserError, match="truncated"):
        read_samples(create_source(content[:-5000]))


@pytest.mark.parametrize("parts", [(NOISE, TONE), (0 * TONE, NOISE)])
@pytest.mark.parametrize("tag", [b"", b"ID3\3\0\0\0\0\x40\0" + bytes(8192)], ids=["untagged", "id3"])
def test_mp3_without_xing_header_is_read_to_its_end(create_source, parts, tag):
    content = tag + encode_mp3_without_xing_header(np.concatenate(parts)) + b"TAG" + bytes(125)
    assert len(read_samples(create_source(content))) / RATE == pytest.approx(5, abs=0.15)


@pytest.mark.parametrize("file_format", ["MP3", "OGG"])
def test_concatenated_files_are_read_to_their_end(create_source, file_format):
    content = encode_audio(NOISE, file_format) + encode_audio(TONE, file_format)
    assert len(read_samples(create_source(content))) / RATE == pytest.approx(5, abs=0.2)


@pytest.mark.parametrize(("container_format", "codec"), [("mp4", "alac"), ("matroska", "flac"), ("ogg", "flac")])
def test_containers_that_libsndfile_lacks(create_source, container_format, codec):
    content = encode_with_ffmpeg(NOISE, container_format, codec)
    np.testing.assert_array_equal(read_samples(create_source(content)), NOISE)
    with pytest.raises(UserError):
        read_samples(create_source(content[: len(content) * 3 // 4]))


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_ogg_may_end_in_a_tag_but_not_before_its_last_page(create_source, subtype):
    content = encode_audio(NOISE, "OGG", subtype=subtype)
    with open_recording(create_source(content + b"TAG" + bytes(125))) as recording:
        assert len(recording.read().samples) == len(NOISE)
    for end in (-1, content.rindex(b"OggS")):
        with pytest.raises(UserError, match="truncated"):
            read_samples(create_source(content[:end]))


def test_mp3_in_a_wav_container(create_source):
    content = encode_with_ffmpeg(NOISE, "wav", "mp3")
    assert len(read_samples(create_source(content))) / RATE == pytest.approx(2, abs=0.15)


@pytest.mark.parametrize("declared_size", [0, 2000])
def test_wav_of_an_interrupted_recorder_is_read_to_its_end(create_source, declared_size):
    content = bytearray(encode_audio(NOISE))
    content[4:8], content[40:44] = (36 + declared_size).to_bytes(4, "little"), declared_size.to_bytes(4, "little")
    np.testing.assert_array_equal(read_samples(create_source(content)), NOISE)


def test_wav_chunk_after_the_samples_is_not_audio(create_source):
    content = encode_audio(NOISE) + b"LIST" + (9000).to_bytes(4, "little") + bytes(9000)
    np.testing.assert_array_equal(read_samples(create_source(content)), NOISE)


def test_truncated_wav_of_3_gigabytes_is_rejected(create_source):
    content = encode_audio(NOISE)
    with pytest.raises(UserError, match="truncated"):
        read_samples(create_source(content[:40] + (3 * 10**9).to_bytes(4, "little") + content[44:]))


@settings(max_examples=60)
@given(st.lists(st.integers(0, 9000), max_size=3), st.integers(1100, 60000))
def test_truncation_is_detected_after_any_chunks(chunk_sizes, missing_bytes):
    content = encode_audio(NOISE)
    chunks = b"".join(b"JUNK" + size.to_bytes(4, "little") + bytes(size + size % 2) for size in chunk_sizes)
    content = b"RIFF" + (len(content) + len(chunks) - 8).to_bytes(4, "little") + content[8:36] + chunks + content[36:]
    np.testing.assert_array_equal(read_samples(content[:-8]), NOISE[:-4])
    with pytest.raises(UserError, match="truncated"):
        read_samples(content[:-missing_bytes])


def test_playlist_is_not_followed(tmp_path):
    (tmp_path / "a.mp3").write_bytes(encode_audio(NOISE, "MP3"))
    (tmp_path / "list").write_bytes(b"ID3\3\0\0\0\0\0\0ffconcat version 1.0\nfile a.mp3\n")
    with pytest.raises(UserError, match="not readable as audio"):
        read_samples(Location(str(tmp_path / "list")))


def test_libsndfile_formats_need_no_pyav(tmp_path):
    mp3 = encode_mp3_without_xing_header(NOISE)
    contents = [encode_audio(NOISE), encode_audio(NOISE, "NIST"), encode_audio(NOISE, "OGG", subtype="OPUS")]
    for index, content in enumerate([*contents, encode_flac_without_length(NOISE), mp3]):
        (tmp_path / str(index)).write_bytes(content)
    code = (
        "import sys; sys.modules['av'] = None\n"
        "from sslkd.io.audio import Location, open_recording\n"
        "for path in sys.argv[1:]:\n"
        "    with open_recording(Location(path)) as recording: print(len(recording.read().samples))"
    )
    result = subprocess.run([sys.executable, "-c", code, *sorted(tmp_path.iterdir())], capture_output=True, text=True)
    assert result.stdout.split() == [str(len(NOISE))] * 4 and "pip install av" in result.stderr


@pytest.mark.parametrize("channel_count", [1, 3])
def test_pcm16_wav_matches_libsndfile_without_calling_it(create_source, monkeypatch, channel_count):
    samples = np.resize(NOISE, (300_001, channel_count))
    content = encode_audio(samples)
    monkeypatch.setattr(soundfile.SoundFile, "_open", None)
    with open_recording(create_source(content)) as recording:
        channel = channel_count - 1
        assert recording.sample_rate == RATE and recording.duration_seconds == len(samples) / RATE
        np.testing.assert_array_equal(recording.read(channel, 1, 19).samples, samples[RATE:, channel])
        blocks = np.concatenate(list(recording.iterate_blocks(channel)))
    monkeypatch.undo()
    expected, _ = soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True)
    np.testing.assert_array_equal(blocks, expected[:, channel])
