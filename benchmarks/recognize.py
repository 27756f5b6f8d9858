"""Time `sslkd recognize` against a plain transformers loop over the same Whisper encoder, as whole commands.

    python benchmarks/recognize.py [--repeats N] MODEL_DIR AUDIO...

The loop reads each file, cuts it into windows of 30 s, and runs the feature extractor and the encoder on all threads.
It does no decoding and writes nothing. It runs in fp32, and also in bf16 if the CPU has that.
"""

import argparse
import json
import shlex
import sys
import tempfile
from pathlib import Path

import soundfile
from harness import SSLKD, print_table, time_interleaved


def run_plain_loop(encoder_name, precision, audio_paths):
    import soxr
    import torch
    import transformers

    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
    extractor = transformers.AutoFeatureExtractor.from_pretrained(encoder_name)
    encoder = transformers.WhisperModel.from_pretrained(encoder_name, dtype=dtype).encoder.eval()
    for path in audio_paths:
        samples, sample_rate = soundfile.read(path, dtype="float32", always_2d=True)
        samples = soxr.resample(samples.mean(axis=1), sample_rate, extractor.sampling_rate)
        for start in range(0, len(samples), extractor.n_samples):
            window = samples[start : start + extractor.n_samples]
            inputs = extractor(window, sampling_rate=extractor.sampling_rate, return_tensors="pt").input_features
            with torch.inference_mode():
                encoder(inputs.to(dtype))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_dir", type=Path)
    parser.add_argument("audio", nargs="+")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--encoder", help="the checkpoint for the loop; by default, the one that the model names")
    parser.add_argument("--loop", choices=["fp32", "bf16"], help="run only the plain loop, in this precision")
    arguments = parser.parse_args()
    encoder_name = (
        arguments.encoder
        or json.loads((arguments.model_dir / "model.json").read_text())["features"]["features"]["name"]
    )
    if arguments.loop:
        run_plain_loop(encoder_name, arguments.loop, arguments.audio)
        return
    precisions = ["fp32", "bf16"] if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else ["fp32"]
    inputs = shlex.join([str(arguments.model_dir), *arguments.audio])
    loop = shlex.join([sys.executable, __file__, "--encoder", encoder_name])
    with tempfile.TemporaryDirectory() as directory:
        commands = {"sslkd recognize": f"{SSLKD} recognize --format txt --output $(mktemp -d -p {directory}) {inputs}"}
        commands |= {f"transformers loop, {name}": f"{loop} --loop {name} {inputs}" for name in precisions}
        timings = time_interleaved(list(commands.values()), arguments.repeats)
    minutes = sum(soundfile.info(path).duration for path in arguments.audio) / 60
    rows = [
        [name, f"{timing.seconds:.1f}", f"{timing.seconds / timings[0].seconds:.2f}", f"{timing.megabytes:.0f}"]
        for name, timing in zip(commands, timings, strict=True)
    ]
    print_table([f"{minutes:.1f} minutes of audio", "Seconds", "Relative to sslkd", "Peak MB"], rows)


if __name__ == "__main__":
    main()
