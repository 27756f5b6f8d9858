"""A CTC student on long streams: python benchmarks/streaming.py MODEL_DIR DATA_DIR [MEMORY_MINUTES]

DATA_DIR has wav.scp at the model's rate, utt2spk and text. Each speaker's utterances are joined into one stream.
Times are CPU times of one thread. The memory test repeats the audio for MEMORY_MINUTES, by default 60.
"""

import os
import sys
import tempfile
import time
from collections import defaultdict
from itertools import cycle
from pathlib import Path

import numpy as np
from harness import print_table

from sslkd.data.ctc_units import CtcUnits
from sslkd.data.datadir import DataDir
from sslkd.inference.onnx_export import export_onnx
from sslkd.inference.word_stream import PhraseSearch, WordStream
from sslkd.io.audio import open_recording
from sslkd.scoring.error_rate import count_errors, read_transcripts

RATE = 16000
PACED_SECONDS = 20


def join_utterances(directory, units):
    """Return each speaker's samples, and reference words."""
    parts, references = defaultdict(list), defaultdict(list)
    for key, words in read_transcripts(str(directory.path / "text")).items():
        segment, speaker = directory.segments[key], directory.speakers[key]
        with open_recording(directory.recordings[segment.recording]) as recording:
            parts[speaker].append(recording.read(segment.channel, segment.start, segment.end).samples)
        references[speaker] += units.tokenize_text(" ".join(words))
    return {speaker: np.concatenate(samples, dtype=np.float32) for speaker, samples in parts.items()}, references


def split_chunks(samples, size):
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def list_words(results):
    return [word.word for result in results for word in result.words]


def measure_word_stream(model, streams, references, chunk_ms):
    hypotheses, delays, last_word_delays, cpu_seconds = {}, [], [], 0
    for speaker, samples in streams.items():
        stream, results, start = WordStream(model), [], time.thread_time()
        for count, chunk in enumerate(split_chunks(samples, RATE * chunk_ms // 1000), 1):
            for result in stream.feed(chunk):
                results.append(result)
                delays += [count * chunk_ms / 1000 - word.end for word in result.words]
                last_word_delays += delays[-1:] if result.words else []
        hypotheses[speaker] = list_words(results + stream.finish())
        cpu_seconds += time.thread_time() - start
    real_time_factor = cpu_seconds * RATE / sum(map(len, streams.values()))
    percentiles = ["{:.2f}, {:.2f}".format(*np.percentile(values, [50, 90])) for values in (last_word_delays, delays)]
    return [
        f"{chunk_ms} ms",
        f"{count_errors(references, hypotheses).rate:.1f}",
        f"{real_time_factor:.4f}",
        *percentiles,
    ]


def measure_paced_stream(model, samples):
    """Between chunks that arrive in real time, the caches grow cold."""
    stream, cpu_seconds = WordStream(model), 0
    chunks = split_chunks(samples[: PACED_SECONDS * RATE], RATE // 50)
    for chunk in chunks:
        time.sleep(0.02)
        start = time.thread_time()
        stream.feed(chunk)
        cpu_seconds += time.thread_time() - start
    return ["20 ms, in real time", "", f"{cpu_seconds / (0.02 * len(chunks)):.4f}", "", ""]


def measure_memory(model, streams, minutes):
    stream, chunks = WordStream(model), cycle(split_chunks(np.concatenate(list(streams.values())), RATE))
    for second in range(1, 60 * minutes + 1):
        stream.feed(next(chunks))
        if second == 60 or second % (15 * minutes) == 0:
            resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
            yield [f"{second / 60:g}", f"{resident_pages * os.sysconf('SC_PAGE_SIZE') / 2**20:.1f}"]


def measure_onnx(model, streams, references, path, use_int8):
    """The graph's posteriors go through the search of stream-words. The time is that of the graph alone."""
    import onnxruntime

    export_onnx(model, path, use_int8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, hypotheses, cpu_seconds = onnxruntime.InferenceSession(path, options), {}, 0
    metadata = session.get_modelmeta().custom_metadata_map
    step_samples, look_ahead = int(metadata["step_samples"]), int(metadata["look_ahead"])
    for speaker, samples in streams.items():
        padded = np.pad(samples, (0, -len(samples) % step_samples + look_ahead * step_samples))
        state, rows, start = np.zeros(session.get_inputs()[1].shape, np.float32), [], time.thread_time()
        for chunk in split_chunks(padded, 2 * step_samples):
            log_posteriors, state = session.run(None, {"samples": chunk, "state": state})
            rows.append(log_posteriors)
        cpu_seconds += time.thread_time() - start
        search = PhraseSearch(model, step_samples / RATE)
        results = search.advance_blocks(split_chunks(np.concatenate(rows)[look_ahead:], 2))
        hypotheses[speaker] = list_words(results + search.finalize_phrase())
    real_time_factor = cpu_seconds * RATE / sum(map(len, streams.values()))
    size, error_rate = path.stat().st_size / 1e6, count_errors(references, hypotheses).rate
    return ["int8" if use_int8 else "float32", f"{size:.1f}", f"{real_time_factor:.4f}", f"{error_rate:.1f}"]


def run_benchmark(model, data, memory_minutes):
    streams, references = join_utterances(DataDir(data), CtcUnits.read(model))
    first_samples, stream = next(iter(streams.values())), WordStream(model)
    print(f"{sum(map(len, streams.values())) / RATE / 60:.1f} minutes; latency {1000 * stream.latency:.0f} ms\n")
    rows = [measure_word_stream(model, streams, references, chunk_ms) for chunk_ms in (20, 100)]
    header = ["Chunks", "WER", "Real-time factor", "Delay of a phrase's last word (s; median, 90%)", "Of all words"]
    print_table(header, [*rows, measure_paced_stream(model, first_samples)])
    print_table(["Minutes of audio", "Resident MB"], measure_memory(model, streams, memory_minutes))
    with tempfile.TemporaryDirectory() as scratch:
        rows = [measure_onnx(model, streams, references, Path(scratch, "model.onnx"), int8) for int8 in (False, True)]
    print_table(["ONNX weights", "MB", "Real-time factor", "WER"], rows)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    run_benchmark(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 60)
