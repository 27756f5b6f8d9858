"""A corpus at another size, and in the layouts that the prepare- commands read. Its audio is linked, not copied."""

import sys
from collections import defaultdict
from pathlib import Path

import soundfile

from sslkd.io.atomic import write_lines
from sslkd.lm.text import read_sentences

TABLE_NAMES = ("wav.scp", "utt2spk", "utt2episode", "text", "phones.ctm")
TINY_UTTERANCES, TINY_SENTENCES = {"train": 20, "dev": 4, "test": 4}, 50


def read_fields(path):
    return list(read_sentences(path))


def write_rows(path, rows):
    write_lines(path, map(" ".join, rows))


def resize_corpus(source, data, copy_count):
    """Write `copy_count` copies with distinct speakers and LM words, or a few utterances if it is 0."""
    prefixes = ["", *(f"{index}x" for index in range(1, copy_count))]
    for name, count in TINY_UTTERANCES.items():
        keys = [key for key, _ in read_fields(source / name / "utt2spk")]
        selected_keys = set(keys if copy_count else keys[:: len(keys) // count][:count])
        for table in (path for path in map((source / name).joinpath, TABLE_NAMES) if path.exists()):
            rows, id_field_count = (
                [row for row in read_fields(table) if row[0] in selected_keys],
                1 + table.name.startswith("utt2"),
            )
            prefixed_rows = (
                [prefix + field for field in row[:id_field_count]] + row[id_field_count:]
                for prefix in prefixes
                for row in rows
            )
            write_rows(data / name / table.name, prefixed_rows)
    sentences = read_fields(next(source.glob("lm_text.txt*")))[: None if copy_count else TINY_SENTENCES]
    write_rows(data / "lm_text.txt", ([prefix + word for word in words] for prefix in prefixes for words in sentences))
    all_sentences = sentences + [words for name in TINY_UTTERANCES for words in read_fields(data / name / "text")]
    vocabulary = {word for words in all_sentences for word in words}
    write_rows(
        data / "lexicon.txt", (row for row in read_fields(source / "lexicon.txt") if copy_count or row[0] in vocabulary)
    )


def write_corpus_layouts(data, root):
    """Write the training set in the layouts of LibriSpeech and TIMIT, and dev as Iban and as a directory."""
    audio, phones = dict(read_fields(data / "train/wav.scp")), defaultdict(list)
    for key, _, start, length, *_ in read_fields(data / "train/phones.ctm"):
        phones[key].append([str(round(16000 * time)) for time in (float(start), float(start) + float(length))] + ["aa"])
    transcripts = read_fields(data / "train/text")
    for first in range(0, len(transcripts), 100):
        chapter, speaker = root / f"librispeech/train-all/{first}/1", root / f"timit/train/dr1/m{first // 100:04}"
        write_rows(chapter / "1.trans.txt", transcripts[first : first + 100])
        for index, (key, *_) in enumerate(transcripts[first : first + 100]):
            write_rows(speaker / f"si{index}.phn", phones[key])
            for link in (chapter / f"{key}.flac", speaker / f"si{index}.wav"):
                link.symlink_to(audio[key])
    (root / "folder").mkdir()
    for key, path in read_fields(data / "dev/wav.scp"):
        (root / "folder" / (key + Path(path).suffix)).symlink_to(path)
    audio, transcripts = dict(read_fields(data / "dev/wav.scp")), read_fields(data / "dev/text")
    for name in ("train", "dev"):
        write_rows(root / f"iban/data/{name}/text", transcripts)
    for key, *words in transcripts:
        write_rows(root / f"iban/data/wav/{key}.txt", [words])
        (root / f"iban/data/wav/{key}.wav").symlink_to(audio[key])


def write_kaldi_layout(data, labelled, root):
    """Write a set as WAV files, the only format that Kaldi reads, and link it as train, dev and test."""
    audio = dict(read_fields(labelled / "wav.scp"))
    write_rows(root / "train/wav.scp", ([key, f"{root / key}.wav"] for key in audio))
    for key, path in audio.items():
        soundfile.write(f"{root / key}.wav", *soundfile.read(path, dtype="int16"))
    for path in (root / "train/utt2spk", root / "train/text", root / "lexicon.txt", root / "lm_text.txt"):
        path.symlink_to((data if path.parent == root else labelled) / path.name)
    for name in ("dev", "test"):
        (root / name).symlink_to("train")


if __name__ == "__main__":
    write_kaldi_layout(*(Path(name).resolve() for name in sys.argv[1:]))
