"""Find the float32 values that a narrower type cannot hold."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
from onnx import TensorProto

Float32Array = npt.NDArray[np.float32]

FP16_MAX = np.float32(65504)
LARGEST: dict[int, np.float32] = {
    TensorProto.FLOAT: np.finfo(np.float32).max,
    TensorProto.FLOAT16: FP16_MAX,
    TensorProto.BFLOAT16: np.float32((2 - 2**-7) * 2.0**127),
}
SMALLEST_NORMAL: dict[int, float] = {TensorProto.FLOAT16: 2**-14, TensorProto.BFLOAT16: 2**-126}
_MAGNITUDE, _INFINITY_BITS = 0x7FFFFFFF, 0x7F800000
_BLOCK = 2**16  # Keeps the temporary arrays small and in cache.


def beyond(values: Float32Array, limit: np.float32) -> Iterator[npt.NDArray[np.intp]]:
    """Yield the indices of the finite values beyond ±limit, a block at a time."""
    if within(values, limit):
        return
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK]
        if not within(block, limit):
            magnitude = block.view(np.uint32) & _MAGNITUDE
            outside = (magnitude > limit.view(np.uint32)) & (magnitude < _INFINITY_BITS)
            if outside.any():
                yield start + np.flatnonzero(outside)


def largest(values: Float32Array) -> float:
    """Return the value of the greatest magnitude."""
    return float(values[np.abs(values).argmax()])


def within(values: Float32Array, limit: np.float32) -> bool:
    # All the bits together bound the magnitude. For weights below 2, this one pass settles it.
    if np.bitwise_or.reduce(values.view(np.uint32)) & _MAGNITUDE <= limit.view(np.uint32):
        return True
    # A NaN fails both comparisons, so it cannot hide an outlier. With fmax a signalling one can.
    return bool(values.max() <= limit and values.min() >= -limit)
