"""Encoder directories, which hold a pretrained encoder that is split into frozen and fine-tuned layers."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sslkd.data.labels import FrameTiming
from sslkd.errors import UserError
from sslkd.io.arrays import write_arrays
from sslkd.io.atomic import create_atomic_directory, write_json
from sslkd.io.checksum import compute_sampled_checksum
from sslkd.models.frontends.conversion import convert_layers, convert_whisper, find_layer_shape
from sslkd.models.frontends.options import EncoderOptions
from sslkd.models.frontends.pretrained import Encoder
from sslkd.models.frontends.states import DESCRIPTION_FILE, FORMAT_VERSION, TOP_LAYERS_FILE, WHISPER_FILE
from sslkd.models.frontends.whisper import WhisperEncoder, WhisperLayers
from sslkd.models.frontends.windows import WindowEncoder

log = logging.getLogger(__name__)

LayerProbe = Callable[[WindowEncoder], list[float]]
"""Returns a dev loss for each layer that the encoder outputs."""


def _select_layers(losses: list[float], tuned_count: int, includes_last: bool) -> list[int]:
    """Return the stored layers: the two best ones, or the one from which the tuned layers reach both.

    With `includes_last`, one of the two is the last. A linear probe underrates Whisper's, which encodes whole words.
    """
    ranked_layers = sorted(range(1, len(losses) + 1), key=lambda layer: losses[layer - 1])
    if includes_last:
        ranked_layers.sort(key=lambda layer: layer != len(losses))
    best_layers = sorted(ranked_layers[:2])
    return [max(1, best_layers[-1] - tuned_count)] if tuned_count else best_layers


def _open_all_layers(encoder: Encoder, options: EncoderOptions) -> WindowEncoder:
    shape = find_layer_shape(encoder.config)
    if not encoder.is_whisper or not shape:
        return encoder
    module = WhisperLayers(convert_whisper(encoder, len(encoder.layers)), shape, len(encoder.layers))
    return WhisperEncoder(module, encoder.layers, options.windowing, options.cpu_precision, encoder.device)


def make_encoder(
    source: str, options: EncoderOptions, probe_layers: LayerProbe | None, output_directory: Path, device: str
) -> None:
    """Split the checkpoint `source`, and write it to `output_directory`. Without `options.layers`, run the probe."""
    if not options.layers and not probe_layers:
        raise UserError("specify --layers, or else --units, --labelled and --dev to select the layers on dev")
    encoder = Encoder(source, device)
    shape, layer_count = find_layer_shape(encoder.config), len(encoder.layers)
    tuned_count = min(options.tuned_layers, layer_count - 1)
    if tuned_count and not shape:
        log.warning("%s: the layers of a %s model cannot be fine-tuned; freezing it", source, encoder.config.model_type)
        tuned_count = 0
    layers = sorted({int(layer) for layer in options.layers})
    if not layers and probe_layers:
        layers = _select_layers(probe_layers(_open_all_layers(encoder, options)), tuned_count, encoder.is_whisper)
    if layers[0] < 1 or layers[-1] + tuned_count > layer_count:
        limit = f"{layer_count - tuned_count} with --tuned-layers={tuned_count}"
        raise UserError(f"{source}: --layers must be between 1 and {limit}, but is {','.join(options.layers)}")
    log.info("storing layer %s of %s, below %d fine-tuned layers", ",".join(map(str, layers)), source, tuned_count)
    with create_atomic_directory(output_directory) as staging:
        write_arrays(staging / TOP_LAYERS_FILE, convert_layers(encoder, layers[-1], tuned_count))
        is_converted = encoder.is_whisper and shape is not None
        if is_converted:
            write_arrays(staging / WHISPER_FILE, convert_whisper(encoder, layers[-1]))
        else:
            encoder.select_layers(layers)
            encoder.save(staging)
        features: dict[str, Any] = {
            "kind": "encoder",
            "name": Path(source).resolve().name if Path(source).is_dir() else source,
            "layers": layers,
            "normalized": not tuned_count,
            "windowing": options.windowing,
            "checksum": compute_sampled_checksum(staging / (WHISPER_FILE if is_converted else "model.safetensors")),
        }
        details = {
            "runtime": "whisper" if is_converted else "transformers",
            "sample_rate": encoder.sample_rate,
            "dimension": len(layers) * encoder.config.hidden_size,
            "tuned_layers": tuned_count,
            "shape": shape and shape._asdict(),
            "cpu_precision": options.cpu_precision,
        }
        timing = FrameTiming(encoder.hop_length / encoder.sample_rate, encoder.first_centre)._asdict()
        description = {"features": features, "timing": timing, "encoder": details}
        write_json(staging / DESCRIPTION_FILE, {"format_version": FORMAT_VERSION} | description)
