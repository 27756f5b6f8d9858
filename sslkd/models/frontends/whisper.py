"""The frozen layers of a stored Whisper encoder. Unlike the transformers model, they accept unpadded input."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sslkd.models.frontends.transformer import LayerShape, TransformerLayer, make_key_mask, quantize_layers
from sslkd.models.frontends.windows import is_bf16_supported

# Whisper's log-mel spectrogram: the sizes in samples, and the range below the window's maximum in units of 10 dB.
_FFT_SIZE, _FRAME_SHIFT, _DYNAMIC_RANGE = 400, 160, 8.0
_GPU_BATCH_SIZE = 32


class WhisperLayers(nn.Module):
    """The log-mel spectrogram, the convolutions and the Transformer layers. Its attribute names are stored keys."""

    mel_filters: Tensor
    positions: Tensor

    def __init__(self, arrays: Mapping[str, np.ndarray], shape: LayerShape, layer_count: int) -> None:
        super().__init__()
        with torch.device("meta"):
            for name in ("mel_filters", "positions"):
                self.register_buffer(name, torch.empty(arrays[name].shape))
            self.conv1 = nn.Conv1d(len(arrays["mel_filters"]), shape.width, 3, padding=1)
            self.conv2 = nn.Conv1d(shape.width, shape.width, 3, stride=2, padding=1)
            self.layers = nn.ModuleList(TransformerLayer(shape) for _ in range(layer_count))
        self.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()}, assign=True)

    def compute_log_mel(self, samples: Tensor) -> Tensor:
        """Return Whisper's scaled log-mel spectrogram [bin, frame] of `samples`."""
        window = torch.hann_window(_FFT_SIZE, device=samples.device)
        spectrum = torch.stft(samples, _FFT_SIZE, _FRAME_SHIFT, window=window, return_complex=True)[:, :-1]
        log_mel = (self.mel_filters @ (spectrum.real.square() + spectrum.imag.square())).clamp_(min=1e-10).log10_()
        return (log_mel.maximum(log_mel.max() - _DYNAMIC_RANGE) + 4) / 4

    def forward(self, log_mels: Sequence[Tensor], layer_numbers: Sequence[int]) -> list[Tensor]:
        """Return the states [step, layer, unit] of `layer_numbers`, counted from 1, for each of `log_mels`."""
        inputs = [functional.gelu(self.conv2(functional.gelu(self.conv1(log_mel)))).T for log_mel in log_mels]
        lengths = [len(steps) for steps in inputs]
        states = nn.utils.rnn.pad_sequence(inputs, batch_first=True) + self.positions[: max(lengths)]
        is_padded = min(lengths) < max(lengths)
        key_mask = make_key_mask(torch.tensor(lengths, device=states.device), max(lengths)) if is_padded else None
        outputs = []
        for layer_number, layer in enumerate(self.layers, 1):
            states = layer(states, key_mask)
            if layer_number in layer_numbers:
                outputs.append(states)
        return [steps[:length] for steps, length in zip(torch.stack(outputs, dim=2), lengths, strict=True)]


class WhisperEncoder:
    """A `WindowEncoder` that runs `WhisperLayers` on a device."""

    sample_rate, hop_length, first_centre = 16000, 2 * _FRAME_SHIFT, 0.0

    def __init__(
        self, module: WhisperLayers, layers: Sequence[int], windowing: str, cpu_precision: str, device: torch.device
    ) -> None:
        self._module, self._layers, self.device = module.eval().to(device), layers, device
        self.uses_bf16 = (device.type != "cpu" or cpu_precision == "int8") and is_bf16_supported(device)
        if cpu_precision == "int8":
            quantize_layers(module)
        self.has_fixed_window, self.window_length = windowing == "packed", len(module.positions) * self.hop_length
        self.batch_size = 1 if self.device.type == "cpu" else _GPU_BATCH_SIZE

    @torch.inference_mode()
    def encode_windows(self, windows: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the states [step, layer, unit] of each window of samples between -1 and 1. This is thread-safe."""
        log_mels = []
        for samples in windows:
            step_count = max(1, -(-len(samples) // self.hop_length))
            # Whisper needs a long input. Once a window is half full, more padding only costs time.
            needs_padding = self.has_fixed_window and 2 * len(samples) < self.window_length
            sample_count = self.window_length if needs_padding else step_count * self.hop_length
            padded = torch.from_numpy(np.pad(samples, (0, sample_count - len(samples))))
            log_mels.append(self._module.compute_log_mel(padded.to(self.device)))
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_bf16):
            return [states.float().cpu().numpy() for states in self._module(log_mels, self._layers)]
