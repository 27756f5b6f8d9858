"""align-folder against `mfa train`: time, memory and word boundary errors; wrong transcripts; one long recording.

DATA is a data directory with wav.scp, utt2spk and text. TIMIT has SPEAKER/NAME.wav and SPEAKER/NAME.wrd.
"""

import argparse
import csv
import os
import re
import resource
import shlex
import tempfile
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np
import soundfile
from harness import SSLKD, print_table, run_in_subprocess, time_command

from sslkd.data.textgrid import read_textgrid

SAMPLE_RATE = 16000
SWAPPED_FRACTION, WORST_FRACTION = 0.05, 0.1
# The part of a long recording's utterances that its text, or its audio, lacks.
MISSING_RANGE = 0.4, 0.45


def list_utterances(data, minutes):
    """Return (speaker, key, audio path, text) for `minutes` of `data`, drawn at random and then sorted."""
    paths, speakers, texts = (
        dict(line.split(maxsplit=1) for line in (data / name).read_text().splitlines())
        for name in ("wav.scp", "utt2spk", "text")
    )
    utterances, seconds = [], 0
    for key in np.random.default_rng(0).permutation(sorted(paths)).tolist():
        if seconds < 60 * minutes:
            utterances.append((speakers[key], key, paths[key], texts[key]))
            seconds += soundfile.info(paths[key]).duration
    return sorted(utterances)


def read_timit(timit):
    """Return the utterances as `list_utterances` does, and each one's words as (start, end, word)."""
    utterances, references = [], {}
    for path in sorted(timit.rglob("*.[wW][rR][dD]")):
        speaker, rows = path.parent.name, map(str.split, path.read_text().splitlines())
        words = [(int(start) / SAMPLE_RATE, int(end) / SAMPLE_RATE, word) for start, end, word in rows]
        audio, key = path.with_suffix(".wav" if path.suffix == ".wrd" else ".WAV"), f"{speaker}_{path.stem}"
        utterances.append((speaker, key, audio, " ".join(word for *_, word in words)))
        references[speaker, key] = words
    return utterances, references


def write_corpus(directory, utterances):
    for speaker, key, audio, text in utterances:
        (directory / speaker).mkdir(parents=True, exist_ok=True)
        soundfile.write(directory / speaker / f"{key}.wav", soundfile.read(audio)[0], SAMPLE_RATE)
        (directory / speaker / f"{key}.lab").write_text(text + "\n")


def write_joined_recording(directory, audio_utterances, text_utterances):
    directory.mkdir()
    with soundfile.SoundFile(directory / "joined.wav", "w", SAMPLE_RATE, 1) as stream:
        for _, _, audio, _ in audio_utterances:
            stream.write(soundfile.read(audio)[0])
    (directory / "joined.txt").write_text("".join(f"{text}\n" for *_, text in text_utterances))


def read_words(path):
    tiers = read_textgrid(path).tiers if path.exists() else []
    return [entry for tier in tiers if tier.name == "words" for entry in tier.entries if entry[2]]


def measure_command(*arguments):
    """Return the wall seconds, CPU seconds and peak megabytes of the largest process, as table cells."""
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    timing = time_command(" ".join(map(str, arguments)))
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_seconds
    return [f"{timing.seconds:.0f}", f"{cpu_seconds:.0f}", f"{timing.megabytes:.0f}"]


def compute_boundary_errors(output, references):
    """Return the errors [word, 2] in ms of each utterance whose TextGrid has as many words as its reference."""
    errors = {}
    for (speaker, key), expected in references.items():
        actual = read_words(output / speaker / f"{key}.TextGrid")
        if len(actual) == len(expected):
            errors[speaker, key] = 1000 * abs(np.array([word[:2] for word in actual]) - [word[:2] for word in expected])
    return errors


def compare_boundaries(work, utterances, references, arguments):
    lexicon, corpus = shlex.quote(str(arguments.lexicon)), work / "corpus"
    run_in_subprocess(write_corpus, corpus, utterances)
    timings = {"sslkd": measure_command(SSLKD, "align-folder --lexicon", lexicon, corpus, work / "sslkd")}
    if arguments.mfa:
        environment = f"PATH={shlex.quote(str(arguments.mfa / 'bin'))}:$PATH MFA_ROOT_DIR={work}/root PYTHONPATH="
        flags = f"--num_jobs {os.cpu_count()} --output_directory {work}/mfa"
        timings["mfa"] = measure_command(environment, "mfa train", flags, corpus, lexicon, work / "mfa.zip")
    # MFA has no pronunciation for a word that the lexicon lacks, so the other words are also scored separately.
    vocabulary = set(re.findall(r"^\S+", arguments.lexicon.read_text().lower(), re.MULTILINE))
    speakers, rows = sorted({speaker for speaker, _ in references}), []
    for name, timing in timings.items():
        errors = compute_boundary_errors(work / name, references)
        subsets = {
            "all": list(errors.values()),
            "in the lexicon": [errors[key][[word in vocabulary for *_, word in references[key]]] for key in errors],
            **{speaker: [errors[key] for key in errors if key[0] == speaker] for speaker in speakers},
        }
        for subset, parts in subsets.items():
            values = np.concatenate([np.zeros((0, 2)), *parts])
            scores = [f"{values.mean():.1f}", *(f"{100 * (values <= limit).mean():.1f}" for limit in (20, 50))]
            rows.append([name, subset, str(len(values)), *scores, *(timing if subset == "all" else [""] * 3)])
    print_table(["Aligner", "Words", "Count", "Mean error, ms", "% in 20 ms", "% in 50 ms", "s", "CPU s", "MB"], rows)


def find_swapped_transcripts(work, utterances, references, arguments):
    candidates = [index for index, utterance in enumerate(utterances) if utterance[:2] not in references]
    indices = np.random.default_rng(0).choice(candidates, round(SWAPPED_FRACTION * len(utterances)), replace=False)
    swapped = list(utterances)
    for index, source_index in zip(indices, np.roll(indices, 1), strict=True):
        swapped[index] = (*utterances[index][:3], utterances[source_index][3])
    run_in_subprocess(write_corpus, work / "swapped", swapped)
    output = work / "swapped-output"
    measure_command(SSLKD, "align-folder --lexicon", shlex.quote(str(arguments.lexicon)), work / "swapped", output)
    with open(next(output.glob("*.csv")), encoding="utf-8-sig") as stream:
        worst_rows = list(csv.reader(stream))[1:][: round(WORST_FRACTION * len(utterances))]
    worst_keys = {Path(row[0]).stem for row in worst_rows}
    detected = np.mean([utterances[index][1] in worst_keys for index in indices])
    mean_error = np.concatenate(list(compute_boundary_errors(output, references).values())).mean()
    row = [str(len(indices)), f"{100 * detected:.1f}", f"{mean_error:.1f}"]
    print_table(["Swapped transcripts", "% in the worst 10%", "Mean error, ms"], [row])


def align_joined_recordings(work, arguments):
    full, half = (list_utterances(arguments.long, arguments.minutes / divisor) for divisor in (1, 2))
    start, end = (round(fraction * len(full)) for fraction in MISSING_RANGE)
    partial, rows = full[:start] + full[end:], []
    cases = {"half": (half, half), "full": (full, full), "text-gap": (full, partial), "audio-gap": (partial, full)}
    for name, (audio_utterances, text_utterances) in cases.items():
        run_in_subprocess(write_joined_recording, work / name, audio_utterances, text_utterances)
        timing = measure_command(SSLKD, "align-folder", work / name, work / f"{name}-output")
        bounds = np.cumsum([0, *(soundfile.info(audio).duration for _, _, audio, _ in audio_utterances)])
        words = read_words(work / f"{name}-output/joined.TextGrid")
        owners = np.searchsorted(bounds, [(start + end) / 2 for start, end, _ in words]) - 1
        inside_count = word_count = 0
        for index, utterance in enumerate(audio_utterances):
            if utterance in text_utterances:
                expected = utterance[3].split()
                actual = [words[word_index][2] for word_index in np.flatnonzero(owners == index)]
                inside_count += sum(
                    block.size for block in SequenceMatcher(None, expected, actual, False).get_matching_blocks()
                )
                word_count += len(expected)
        counts = [str(word_count), f"{100 * inside_count / word_count:.1f}", str(len(words) - inside_count)]
        rows.append([name, f"{bounds[-1] / 60:.0f}", *counts, *timing])
    print_table(["Recording", "Minutes", "Words", "% in their utterance", "Misplaced", "s", "CPU s", "MB"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("timit", type=Path)
    parser.add_argument("lexicon", type=Path)
    parser.add_argument("--minutes", type=float, default=60, help="of DATA, and of the long recording")
    parser.add_argument("--mfa", type=Path, help="the conda environment of the Montreal Forced Aligner")
    parser.add_argument("--long", type=Path, help="a data directory to join into one recording, aligned as letters")
    parser.add_argument("--parts", nargs="+", default=["boundaries", "swaps", "long"])
    arguments = parser.parse_args()
    timit_utterances, references = read_timit(arguments.timit)
    utterances = list_utterances(arguments.data, arguments.minutes) + timit_utterances
    with tempfile.TemporaryDirectory() as work:
        if "boundaries" in arguments.parts:
            compare_boundaries(Path(work), utterances, references, arguments)
        if "swaps" in arguments.parts:
            find_swapped_transcripts(Path(work), utterances, references, arguments)
        if "long" in arguments.parts and arguments.long:
            align_joined_recordings(Path(work), arguments)


if __name__ == "__main__":
    main()
