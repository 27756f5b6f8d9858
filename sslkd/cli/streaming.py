"""Commands for live audio, and ONNX export."""

import sys
from pathlib import Path

import click

from sslkd.cli.base import PATH, define_command, log, make_boolean_option
from sslkd.errors import UserError

_START_MESSAGE = "reading %d Hz audio, with a latency of %.1f ms"


@define_command("stream-words", "exp/100/ctc-student <samples.raw")
@click.argument("model_dir", type=PATH)
def stream_words(model_dir: Path) -> None:
    """Print words for live audio on standard input.

    The input is raw 16-bit mono samples at 16 kHz. Each line is a JSON object: a partial result while a phrase grows,
    and a final one, with word times and confidences, at each pause.
    """
    from sslkd.features.online import read_sample_chunks
    from sslkd.inference import word_stream

    stream = word_stream.WordStream(model_dir)
    log.info(_START_MESSAGE, stream.rate, 1000 * stream.latency)
    if not word_stream.stream_words(stream, read_sample_chunks(sys.stdin.buffer), sys.stdout.buffer):
        raise UserError("standard input has no audio")


@define_command("stream-posteriors", "exp/100/student <samples.raw")
@click.argument("model_dir", type=PATH)
def stream_posteriors(model_dir: Path) -> None:
    """Print log-posteriors for audio on standard input.

    The input is raw 16-bit mono samples. Each frame's line is printed as soon as its look-ahead has arrived.
    """
    from sslkd.inference import streaming
    from sslkd.inference.recognizer import Recognizer
    from sslkd.runtime.hardware import configure_cpu

    configure_cpu()
    stream = Recognizer(model_dir, "cpu").open_stream()
    log.info(_START_MESSAGE, stream.sample_rate, 1000 * stream.latency)
    if not streaming.stream_posteriors(stream, sys.stdin.buffer, sys.stdout.buffer):
        raise UserError("standard input has less than one frame of audio")


@define_command("export-onnx", "exp/100/ctc-student student.onnx")
@click.argument("model_dir", type=PATH)
@click.argument("onnx_file", type=PATH)
@make_boolean_option("--int8", "Store a CTC student's weights as 8-bit integers.")
def export_onnx(model_dir: Path, onnx_file: Path, int8: bool) -> None:
    """Export a student as a streaming ONNX graph.

    The graph maps a chunk and a state to log-posteriors and the next state. A CTC student's graph reads samples, and
    an LSTM's reads features.
    """
    from sslkd.inference import onnx_export

    onnx_export.export_onnx(model_dir, onnx_file, int8)
