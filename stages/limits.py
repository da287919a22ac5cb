"""Find the float32 values that a narrower type cannot hold."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

Float32Array = npt.NDArray[np.float32]

FP16_MAX = np.float32(65504)
_INFINITY_BITS = 0x7F800000
_BLOCK = 2**16  # Keeps the temporary arrays small and in cache.


def beyond(
    values: Float32Array, limit: np.float32
) -> Iterator[tuple[Float32Array, npt.NDArray[np.bool_]]]:
    """Yield each block of `values` that has finite values beyond ±limit, and a mask of those."""
    if _within(values, limit):
        return
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK]
        if not _within(block, limit):
            magnitude = block.view(np.uint32) & 0x7FFFFFFF
            outside = (magnitude > limit.view(np.uint32)) & (magnitude < _INFINITY_BITS)
            if outside.any():
                yield block, outside


def _within(values: Float32Array, limit: np.float32) -> bool:
    # A NaN fails both comparisons, so it cannot hide an outlier. With fmax a signalling one can.
    return not values.size or bool(values.max() <= limit and values.min() >= -limit)
