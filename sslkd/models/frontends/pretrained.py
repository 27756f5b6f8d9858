"""Pretrained speech encoders: Whisper, w2v-BERT and the wav2vec 2.0 family, through Hugging Face transformers."""

import math
import os
import pickle
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sslkd.errors import UserError, format_error, require_extra
from sslkd.models.frontends.windows import is_bf16_supported
from sslkd.runtime.hardware import configure_cpu, select_device

_WAVEFORM_MODELS = ("wav2vec2", "wav2vec2-conformer", "hubert", "wavlm", "data2vec-audio", "unispeech", "unispeech-sat")
_WINDOW_SECONDS = 20
_W2V_BERT = "wav2vec2-bert"
# In samples. SeamlessM4TFeatureExtractor, which w2v-BERT uses, hard-codes both.
_FBANK_FRAME_LENGTH, _FBANK_FRAME_SHIFT = 400, 160


class Encoder:
    """A `WindowEncoder` that computes the hidden states of `layers`, counted from 1."""

    batch_size = 1

    def __init__(self, source: str, device_name: str) -> None:
        """Load `source`, which is a checkpoint directory or a Hugging Face model name."""
        configure_cpu()
        device = select_device(device_name)
        self._model, self.extractor = _load_pretrained(source)
        self._model.eval().requires_grad_(False).to(device)
        self.device, self._bf16, self._thread_local = device, is_bf16_supported(device), threading.local()
        config, self.sample_rate = self._model.config, self.extractor.sampling_rate
        self.config = config
        self.is_whisper = self.has_fixed_window = config.model_type == "whisper"
        self.transformer = self._model if self.is_whisper else self._model.encoder
        self._extractor_options = {"sampling_rate": self.sample_rate, "return_tensors": "pt"}
        self.window_length = _WINDOW_SECONDS * self.sample_rate
        if self.is_whisper:
            self.hop_length, self.window_length = 2 * self.extractor.hop_length, self.extractor.n_samples
            self.first_centre = 0.0
        elif config.model_type == _W2V_BERT:
            # Each step stacks `stride` filterbank frames. Without padding, an incomplete last step is dropped.
            self._extractor_options["pad_to_multiple_of"] = None
            self.hop_length = self.extractor.stride * _FBANK_FRAME_SHIFT
            self.first_centre = (_FBANK_FRAME_LENGTH + self.hop_length - _FBANK_FRAME_SHIFT) / 2 / self.sample_rate
        else:
            self.hop_length = math.prod(config.conv_stride)
            kernels = enumerate(config.conv_kernel)
            receptive_field = 1 + sum((size - 1) * math.prod(config.conv_stride[:index]) for index, size in kernels)
            self.first_centre = receptive_field / 2 / self.sample_rate
        self.layers = list(range(1, len(self.transformer.layers) + 1))
        for layer_number, layer in zip(self.layers, self.transformer.layers, strict=True):
            layer.register_forward_hook(partial(self._record_layer_output, layer_number))

    def _record_layer_output(self, layer_number: int, layer: Any, inputs: Any, output: Any) -> None:
        if layer_number in self.layers:
            self._thread_local.states.append((output[0] if isinstance(output, tuple) else output)[0])

    def select_layers(self, layers: Sequence[int]) -> None:
        """Output only `layers`, and truncate the encoder above the highest of them."""
        if not set(layers) <= set(self.layers):
            raise UserError(
                f"encoder layers must be between 1 and {len(self.transformer.layers)}, but are {list(layers)}"
            )
        self.layers, layer_count = sorted(set(layers)), max(layers)
        self.transformer.layers = self.transformer.layers[:layer_count]
        setattr(self.config, "encoder_layers" if self.is_whisper else "num_hidden_layers", layer_count)

    def save(self, directory: Path) -> None:
        """Write the encoder and its feature extractor to `directory`, as a Hugging Face checkpoint."""
        self._model.save_pretrained(directory)
        self.extractor.save_pretrained(directory)

    def encode_windows(self, windows: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the states [step, layer, unit] of each window. Padding would change them, so they run separately."""
        return [self._encode_window(samples) for samples in windows]

    @torch.inference_mode()
    def _encode_window(self, samples: np.ndarray) -> np.ndarray:
        samples = np.pad(samples, (0, max(0, 2 * self.hop_length - len(samples))))
        inputs = self.extractor(samples, **self._extractor_options)[self._model.main_input_name]
        self._thread_local.states = []
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._bf16):
            self._model(inputs.to(self.device))
        return torch.stack(self._thread_local.states, dim=1).float().cpu().numpy()


def _load_pretrained(source: str) -> tuple[Any, Any]:
    with require_extra("encoders"):
        import transformers
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # Otherwise transformers asks the Hub to convert a repository that has only pytorch_model.bin.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        model_class: Any = transformers.AutoModel
        if config.architectures == ["WhisperEncoder"]:
            from transformers.models.whisper.modeling_whisper import WhisperEncoder as model_class
        elif config.model_type not in ("whisper", _W2V_BERT, *_WAVEFORM_MODELS):
            raise UserError(f"{source}: is a {config.model_type} model; use Whisper, w2v-BERT or wav2vec 2.0")
        options = {"weights_only": True, "trust_remote_code": False, "dtype": torch.float32}
        model, loading_info = model_class.from_pretrained(source, output_loading_info=True, **options)
        if missing := [name for name in loading_info["missing_keys"] if "masked_spec_embed" not in name]:
            raise UserError(f"{source}: weight {min(missing)} is missing; download it again")
        if Path(source).is_dir() and not any(Path(source).glob("*processor_config.json")):
            extractor = _create_default_extractor(config)
        else:
            extractor = transformers.AutoFeatureExtractor.from_pretrained(source, trust_remote_code=False)
    except UserError:
        raise
    except pickle.UnpicklingError:
        raise UserError(
            f"{source}: its pytorch_model.bin is corrupt, or holds objects that PyTorch's weights-only loader rejects; "
            "download it again, or use a checkpoint with model.safetensors"
        ) from None
    except Exception as error:  # the hub, safetensors and transformers each define their own exception types
        hint = "specify a Hugging Face name, or a directory with config.json and model.safetensors or pytorch_model.bin"
        raise UserError(f"{source}: cannot be loaded ({format_error(error)[:300]}); {hint}") from None
    return model.encoder if isinstance(model, transformers.WhisperModel) else model, extractor


def _create_default_extractor(config: Any) -> Any:
    """Return the feature extractor for a checkpoint directory that has no preprocessor_config.json."""
    import transformers

    if config.model_type == "whisper":
        return transformers.WhisperFeatureExtractor(config.num_mel_bins)
    if config.model_type == _W2V_BERT:
        return transformers.SeamlessM4TFeatureExtractor()
    return transformers.Wav2Vec2FeatureExtractor()
