"""The layers of a causal-conv model as compiled loops, for a few steps at a time.

For so few steps, the overhead of a PyTorch or NumPy operation exceeds its arithmetic, and BLAS would pack each weight.
The kernels check no index: `CausalWeights` has checked the shapes.
"""

import numba
import numpy as np

from sslkd.data.posteriors import LOG_FLOOR
from sslkd.models.causal_weights import LAYER_NORM_EPSILON, MAX_LOG_ENERGY, RATIO_FLOOR, Affine

# Each block reads all the weights from memory, and adds latency. `apply_linear` is unrolled for these two constants.
BLOCK_STEPS = 2
# The inputs that one pass over the outputs accumulates.
_INPUT_GROUP = 4

_compile_kernel = numba.njit(cache=True, nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")


def pack_linear(layer: Affine) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return 16-bit weights [input, output], their scales [output] and the biases. Memory bandwidth limits a layer."""
    scales = np.maximum(np.abs(layer.weight).max(axis=1), 1e-12) / np.iinfo(np.int16).max
    integers = np.rint(layer.weight.T / scales).astype(np.int16, order="C")
    return np.pad(integers, ((0, -len(integers) % _INPUT_GROUP), (0, 0))), scales, layer.bias


@_compile_kernel
def apply_linear(values: np.ndarray, weight: np.ndarray, scales: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Map `values` [BLOCK_STEPS, input] to [BLOCK_STEPS, output], with a layer from `pack_linear`."""
    outputs = np.zeros((BLOCK_STEPS, len(bias)), np.float32)
    first, second, last_index = outputs[0], outputs[1], values.shape[1] - 1
    for index in range(0, len(weight), _INPUT_GROUP):
        # Padding rows of `weight` are zero, so they can take any input.
        i, j, k = min(index + 1, last_index), min(index + 2, last_index), min(index + 3, last_index)
        x0, x1, x2, x3 = values[0, index], values[0, i], values[0, j], values[0, k]
        y0, y1, y2, y3 = values[1, index], values[1, i], values[1, j], values[1, k]
        for column in range(len(bias)):
            w0, w1 = np.float32(weight[index, column]), np.float32(weight[index + 1, column])
            w2, w3 = np.float32(weight[index + 2, column]), np.float32(weight[index + 3, column])
            first[column] += x0 * w0 + x1 * w1 + x2 * w2 + x3 * w3
            second[column] += y0 * w0 + y1 * w1 + y2 * w2 + y3 * w3
    for row in outputs:
        for column in range(len(bias)):
            row[column] = row[column] * scales[column] + bias[column]
    return outputs


@_compile_kernel
def normalize_frames(feats: np.ndarray, history: np.ndarray, step_count: int) -> np.ndarray:
    """Return the network's inputs [step, value] for `feats` [step, frame, bin], which follow `step_count` steps.

    `history` [step, bin] is a ring buffer of the recent steps' mean magnitudes.
    """
    frame_count, bin_count = feats.shape[1:]
    ratios, sums = np.empty((len(feats), frame_count, 2, bin_count), np.float32), np.empty(bin_count, np.float32)
    for step in range(len(feats)):
        latest = history[(step_count + step) % len(history)]
        latest[:], sums[:] = 0, 0
        for frame in range(frame_count):
            for index in range(bin_count):
                magnitude = np.exp(np.float32(0.5 * min(feats[step, frame, index], MAX_LOG_ENERGY)))
                ratios[step, frame, 0, index] = magnitude
                latest[index] += magnitude / frame_count
        for row in range(len(history)):
            for index in range(bin_count):
                sums[index] += history[row, index]
        row_count, mean_sum = min(step_count + step + 1, len(history)), sums.sum() / bin_count
        for frame in range(frame_count):
            for index in range(bin_count):
                scaled = ratios[step, frame, 0, index] * row_count
                ratios[step, frame, 0, index] = np.log(np.float32(scaled / sums[index] + RATIO_FLOOR))
                ratios[step, frame, 1, index] = np.log(np.float32(scaled / mean_sum + RATIO_FLOOR))
    return ratios.reshape(len(feats), -1)


@_compile_kernel
def normalize_logits(logits: np.ndarray) -> None:
    """Replace `logits` [step, unit] by their floored log-softmax."""
    for row in logits:
        largest, total = row.max(), 0.0
        for logit in row:
            total += np.exp(logit - largest)
        for index in range(len(row)):
            row[index] = max(row[index] - largest - np.log(total), LOG_FLOOR)


@_compile_kernel
def normalize_layer(values: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> None:
    """Apply layer normalisation to `values` [step, width], in place."""
    for row in values:
        mean = variance = 0.0
        for index in range(len(row)):
            mean += row[index] / len(row)
        for index in range(len(row)):
            variance += (row[index] - mean) ** 2 / len(row)
        scale = 1 / np.sqrt(variance + LAYER_NORM_EPSILON)
        for index in range(len(row)):
            row[index] = (row[index] - mean) * scale * weight[index] + bias[index]


@_compile_kernel
def apply_block(
    values: np.ndarray,
    history: np.ndarray,
    left_context: int,
    kernel: np.ndarray,
    norm: tuple[np.ndarray, np.ndarray],
    expand: tuple[np.ndarray, np.ndarray, np.ndarray],
    project: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> np.ndarray:
    """Shift `values` [step, width] into `history` [tap - 1 + step, width], and return the block's outputs."""
    (step_count, width), tap_count = values.shape, len(kernel)
    for row in range(len(history)):
        source = history[row + step_count] if row < tap_count - 1 else values[row - tap_count + 1]
        for index in range(width):
            history[row, index] = source[index]
    mixed = np.zeros((step_count, width), np.float32)
    for step in range(step_count):
        for tap in range(tap_count):
            for index in range(width):
                mixed[step, index] += history[step + tap, index] * kernel[tap, index]
    normalize_layer(mixed, *norm)
    hidden = apply_linear(mixed, *expand)
    for step in range(step_count):
        for index in range(hidden.shape[1]):
            hidden[step, index] /= np.float32(1) + np.exp(-hidden[step, index])
    outputs = apply_linear(hidden, *project)
    for step in range(step_count):
        for index in range(width):
            outputs[step, index] += history[left_context + step, index]
    return outputs
