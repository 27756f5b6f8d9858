"""Linear layers with 8-bit matrix products, for inference on x86 CPUs."""

import platform

import numba
import numpy as np
import torch
from torch import Tensor, nn

# Without VNNI, the sum of two products saturates at 16 bits. With 7-bit weights, it cannot on any CPU.
_MAX_WEIGHT, _MAX_INPUT, _INPUT_ZERO_POINT = 64, 127, 128


def is_int8_supported() -> bool:
    """Return whether this CPU and PyTorch build have oneDNN's 8-bit kernels."""
    return platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _quantize_rows(rows: np.ndarray, integers: np.ndarray, scales: np.ndarray) -> None:
    """Fill `integers` [row, input] and `scales` [row, 1], reading each of the float32 `rows` from memory once."""
    bits, max_bits = rows.view(np.int32), np.zeros(1, np.int32)
    for row in range(len(rows)):
        # Without their sign, floats are ordered like their bit patterns, whose maximum is vectorised.
        largest = np.int32(0)
        for column in range(rows.shape[1]):
            largest = max(largest, np.int32(bits[row, column] & 0x7FFFFFFF))
        max_bits[0] = largest
        scales[row, 0] = max(max_bits.view(np.float32)[0], 1e-12) / _MAX_INPUT
        factor = np.float32(1) / scales[row, 0]
        for column in range(rows.shape[1]):
            integers[row, column] = np.int32(rows[row, column] * factor + np.float32(_INPUT_ZERO_POINT + 0.5))


class Int8Linear(nn.Module):
    """A frozen linear layer with a scale for each output unit and each input row, so rows do not affect each other."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight, self._bias = linear.weight.detach(), linear.bias.detach()
        self._scales = weight.abs().amax(dim=1).clamp_(min=1e-12) / _MAX_WEIGHT
        self._zero_points = torch.zeros(len(weight), dtype=torch.long)
        integers = (weight / self._scales[:, None]).round_().to(torch.int8)
        self._weight = torch.ops.onednn.qlinear_prepack(integers, None)

    def forward(self, values: Tensor) -> Tensor:
        """Map `values` [..., input] to [..., output]."""
        rows = values.detach().flatten(0, -2).float().contiguous()
        integers, row_scales = torch.empty(rows.shape, dtype=torch.uint8), torch.empty(len(rows), 1)
        _quantize_rows(rows.numpy(), integers.numpy(), row_scales.numpy())
        weight = self._weight, self._scales, self._zero_points
        products = torch.ops.onednn.qlinear_pointwise(
            integers, 1.0, _INPUT_ZERO_POINT, *weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(self._bias, products, row_scales, out=products).unflatten(0, values.shape[:-1])
