"""Stage 0 for the demo: a corpus of synthetic speech, in many voices, through noisy channels."""

import io
from collections.abc import Iterator
from itertools import accumulate, islice
from pathlib import Path

import numpy as np
import soundfile

from sslkd.corpora.espeak import Synthesizer
from sslkd.corpora.sets import Utterance, write_sets
from sslkd.data.intervals import SILENCE, Interval
from sslkd.data.split import shuffle_by_hash
from sslkd.features.spectral import resample_audio
from sslkd.io.atomic import check_output_file, create_atomic_directory, register_managed_directory, write_lines

_SAMPLE_RATE, _SUCCESSOR_COUNT, _LM_SENTENCE_COUNT = 16000, 20, 5000
# The number of voices, and of utterances per voice. The sets have disjoint voices.
_SET_SIZES = {"train": (56, 14), "dev": (8, 6), "test": (16, 6)}
_VOICES = """
Alex Alicia Andrea Andy Annie Denis Diogo Gene Gene2 Henrique Hugo Jacky Lee Marco Mario Michael Mike Nguyen Reed
Storm adam anika announcer antonio aunty belinda benjamin boris caleb croak david ed edward edward2 f1 f2 f3 f4 f5
grandma grandpa gustave ian iven iven2 iven3 iven4 john kaukovalta klatt klatt2 klatt3 klatt4 klatt5 linda m1 m2 m3 m4
m5 m6 m7 m8 marcelo max michel miguel mike2 norbert pablo paul pedro quincy rob robert sandro shelby steph travis
victor
""".split()
_WORDS = """a about after again air all always an and animal answer any apple are around as ask at autumn away baby back
bag basket bath be beach because bed before begin behind below beside big bird black blue boat book both bottle box boy
branch bread bridge bring brother brown build bush busy but button by call came can carry castle catch chair change
cheese child choice church city clock close cloud coat coin cold come cook corner could country cousin cover cow dark
day deep did dinner do dog door down dream drink duck during each early earth edge egg eight enjoy enough evening every
face fall family far farm father feather field find finger fire first fish five floor flower follow food foot for forest
found four fresh friend from fruit full garden gave gentle giant girl give glass go gold good grass green ground grow
had hand happy has have he heavy her here high hill his hold home hope horse house how huge hungry in inside is island
it jacket join journey judge juice jump just keep key kitchen know lake large laugh lazy leaf learn leave left lemon
letter light like listen little long look loud love machine made make many market measure milk minute money month moon
morning mother mountain mouth move much music my name narrow near never new next night nine no noise north nothing now
ocean of off oil old on once open orange other our out over page paper path people picture place play pleasure pocket
point pull push put question quick quiet rabbit rain reach read red rich river road rock roof room round run said salt
sand saw school sea season see seven shadow shall she sheep ship shoe shop short should shout show silver sing sister
six sleep slow small smooth snow soft some song south speak spring stand star station stone stop story street strong
sugar summer sun table take teach thank that the their them then there these they thick thing think third this those
thought three through time to today together tooth town toy travel treasure tree true turn two under until up us use
usual valley very village visit voice wait walk wall want warm was wash watch water wave we weather went were wheel when
which while white who wide will window winter wish with woman wood word work would write year yellow yes you young your
zebra zero zoo""".split()


def _normalize_phoneme(phoneme: str) -> str:
    """Return `phoneme` without eSpeak's stress and allophone marks, or SILENCE for a pause."""
    name = phoneme.lstrip("',%=")
    return SILENCE if not name or name.startswith("_") else name[0] + name[1:].rstrip("2#-")


def _build_intervals(phonemes: list[tuple[int, str]], sample_count: int, sample_rate: int) -> list[Interval]:
    """Convert (start sample, phoneme) events to phone intervals in seconds."""
    intervals: list[Interval] = []
    events = [(0, "_"), *phonemes]
    for (start, phoneme), end in zip(events, [*(sample for sample, _ in phonemes), sample_count], strict=True):
        if min(end, sample_count) > start:
            # A glide that links two vowels, and a second pause, extend the previous interval.
            phone = _normalize_phoneme(phoneme)
            is_continuation = intervals and (phone == ";" or phone == intervals[-1].symbol == SILENCE)
            interval = intervals.pop() if is_continuation else Interval(start / sample_rate, 0, phone)
            intervals.append(interval._replace(end=min(end, sample_count) / sample_rate))
    return intervals


def _add_reverb_and_noise(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply a random impulse response and white noise at 8 to 25 dB SNR; clean synthetic speech is trivial."""
    impulse_response = rng.standard_normal(48) * 0.25 * np.exp(-np.arange(48) / 12)
    impulse_response[0] = 1
    speech = np.convolve(samples, impulse_response)[: len(samples)]
    noisy = speech / speech.std() + rng.standard_normal(len(speech)) * 10 ** (-rng.uniform(8, 25) / 20)
    return (noisy * (20000 / np.abs(noisy).max())).astype(np.int16)


def _generate_sentences(rng: np.random.Generator) -> Iterator[str]:
    """Yield samples of a sparse random bigram model, so that a language model has structure to learn."""
    successors = rng.integers(len(_WORDS), size=(len(_WORDS), _SUCCESSOR_COUNT))
    while True:
        steps = rng.integers(_SUCCESSOR_COUNT, size=rng.integers(6, 11))
        word_ids = accumulate(steps, lambda word, step: successors[word, step], initial=rng.integers(len(_WORDS)))
        yield " ".join(_WORDS[word_id] for word_id in word_ids)


def _synthesize_utterance(
    synthesizer: Synthesizer, words: str, voice: str, pitch: int, rng: np.random.Generator
) -> tuple[bytes, list[Interval]]:
    """Return a WAV file of `words` at a random speaking rate, and its phones."""
    samples, phonemes = synthesizer.synthesize_speech(f"{words}.", voice, int(rng.integers(140, 200)), pitch)
    audio = _add_reverb_and_noise(resample_audio(samples, synthesizer.sample_rate, _SAMPLE_RATE), rng)
    # libsndfile reports a full disk without its cause, so it only encodes.
    soundfile.write(buffer := io.BytesIO(), audio, _SAMPLE_RATE, format="WAV")
    return buffer.getvalue(), _build_intervals(phonemes, len(samples), synthesizer.sample_rate)


def _build_lexicon_entry(synthesizer: Synthesizer, word: str) -> str:
    samples, phonemes = synthesizer.synthesize_speech(f"{word}.", "m1", 170, 50)
    intervals = _build_intervals(phonemes, len(samples), synthesizer.sample_rate)
    return " ".join([word, *(interval.symbol for interval in intervals if interval.symbol != SILENCE)])


def prepare_corpus(data: Path, words_only: bool = False) -> None:
    """Synthesize the demo's audio, sets and LM text in `data`; unless `words_only`, with timed phones and a lexicon."""
    synthesizer, rng = Synthesizer(), np.random.default_rng(0)
    voices, sentences = iter(shuffle_by_hash(_VOICES, "voices")), _generate_sentences(rng)
    sets: dict[str, list[Utterance]] = {name: [] for name in _SET_SIZES}
    with create_atomic_directory(data / "audio") as staging:
        for name, (voice_count, utterance_count) in _SET_SIZES.items():
            for voice in islice(voices, voice_count):
                pitch, speaker = int(rng.integers(25, 75)), voice.lower()
                for index in range(utterance_count):
                    key, words = f"{speaker}-{index:02}", next(sentences)
                    wav_bytes, phones = _synthesize_utterance(synthesizer, words, voice, pitch, rng)
                    (staging / f"{key}.wav").write_bytes(wav_bytes)
                    audio_path = data / "audio" / f"{key}.wav"
                    sets[name].append(Utterance(key, speaker, audio_path, words, [] if words_only else phones))
        register_managed_directory(data)
        if words_only:
            check_output_file(data / "lexicon.txt")
            (data / "lexicon.txt").unlink(missing_ok=True)
        else:
            write_lines(data / "lexicon.txt", [_build_lexicon_entry(synthesizer, word) for word in _WORDS])
        write_lines(data / "lm_text.txt", islice(sentences, _LM_SENTENCE_COUNT))
    write_sets(data, sets)
