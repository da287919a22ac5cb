"""Quantize rows of a matrix. Each block gets the scale that fits it best, of the few tried."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import ml_dtypes
import numpy as np

from convert_large.pipeline.numbers.casts import widened
from convert_large.pipeline.numbers.dtypes import Array, numpy_dtype
from convert_large.stages.pooling import MAX, MIN, Kind, Pooling
from convert_large.stages.quantize.scheme import Scheme

# The scales of a slab are worked out together, in few calls. Its values are then rounded a tile at
# a time, so that the passes stay in the core's cache. Rows of 4096 would collide there.
_SLAB, _TILE = 768_000, 256_000
# With 15 steps, finer steps are worth more than the few extreme values that they cut off.
_SHRINK = {4: 0.97, 8: 1.0}
_per_thread = threading.local()


class NotFiniteError(Exception):
    pass


@dataclass
class Quantized:
    """One item for each value or block, shaped as the rows are, but padded to whole blocks."""

    codes: Array
    scales: Array
    zeros: Array
    largest: float = 0.0
    norm: float = 0.0
    error_norm: float = 0.0


def quantize(rows: Array, scheme: Scheme) -> Quantized:
    block, axis, scale_dtype = scheme.block, scheme.axis, numpy_dtype(scheme.scale_type)
    if padding := -rows.shape[axis] % block:
        rows = np.pad(rows, [(0, 0), (0, padding)] if axis else [(0, padding), (0, 0)])
    per_block = list(rows.shape)
    per_block[axis] //= block
    result = Quantized(
        np.empty(rows.shape, np.uint8),
        np.empty(per_block, scale_dtype),
        np.empty(per_block, np.uint8),
    )
    # numpy is only quick along long rows, so each block is made a column: (bands, block, columns).
    values, codes = (
        array.reshape(1, -1, block).transpose(0, 2, 1)
        if axis
        else array.reshape(-1, block, rows.shape[1])
        for array in (rows, result.codes)
    )
    scales, zeros = (a.reshape(len(values), 1, -1) for a in (result.scales, result.zeros))
    for slab in _cut(values.shape, _SLAB):
        x = values[slab]
        if x.dtype != np.float32 or not x.flags.c_contiguous:
            x = _scratch("slab", x.shape)
            for tile in _cut(x.shape, _TILE):
                part = values[slab][tile]
                x[tile] = widened(part.swapaxes(1, 2)).swapaxes(1, 2) if axis else widened(part)
        scales[slab], zeros[slab] = _fit(x, codes[slab], scheme, result)
    return result


def _cut(shape: tuple[int, ...], size: int) -> Iterator[tuple[slice, ...]]:
    """Yield boxes of whole blocks, with at most `size` values each."""
    width = min(shape[2], size // shape[1])
    bands = size // (shape[1] * width)
    for band, left in product(range(0, shape[0], bands), range(0, shape[2], width)):
        yield np.s_[band : band + bands, :, left : left + width]


def _scratch(name: str, shape: tuple[int, ...]) -> Array:
    """Return this thread's array of that name. Under Dask's malloc settings, new ones are slow."""
    size, arrays = math.prod(shape), vars(_per_thread)
    if name not in arrays or arrays[name].size < size:
        arrays[name] = np.empty(size, np.float32)
    array: Array = arrays[name][:size].reshape(shape)
    return array


def _fit(x: Array, codes: Array, scheme: Scheme, result: Quantized) -> tuple[Array, Array]:
    """Fill in the codes, and return the scales and zero points."""
    top, middle = 2**scheme.bits - 1, 2 ** (scheme.bits - 1)
    limits = ml_dtypes.finfo(result.scales.dtype)  # type: ignore[no-untyped-call]
    # The range includes zero, so that zero is exact.
    low, high = np.minimum(_per_block(MIN, x), 0), np.maximum(_per_block(MAX, x), 0)
    lowest, highest = float(low.min()), float(high.max())
    if not math.isfinite(lowest + highest):
        raise NotFiniteError
    result.largest = max(result.largest, lowest, highest, key=abs)
    if scheme.symmetric:
        scale, zero = np.maximum(high / (middle - 1), low / -middle), np.full_like(low, middle)
    else:
        scale = high / top - low / top
    scale = np.maximum(scale * _SHRINK[scheme.bits], max(float(limits.smallest_subnormal), 1e-37))
    scale = widened(scale.astype(result.scales.dtype))
    if not scheme.symmetric:
        zero = np.rint(top / 2 - (low / 2 + high / 2) / scale).clip(0, top)

    error_square, overlap, step_square = _round(x, codes, scale, zero, top)
    # Given the codes, least squares gives the best scale.
    with np.errstate(over="ignore"):
        fitted = scale * (1 + overlap / np.maximum(step_square, 1))
        fitted = fitted.clip(limits.smallest_subnormal, limits.max / middle).astype(
            result.scales.dtype
        )
    fitted[step_square == 0] = 0  # So that no kernel leaves a rounding error in a block of zeros.
    change = widened(fitted) / scale - 1
    square_scale = np.square(scale, dtype=np.float64)
    left_over = error_square - change * (2 * overlap - change * step_square)
    result.error_norm = math.hypot(result.error_norm, _root_sum(left_over * square_scale))
    result.norm = math.hypot(
        result.norm, _root_sum((error_square + 2 * overlap + step_square) * square_scale)
    )
    return fitted, zero


def _round(x: Array, codes: Array, scale: Array, zero: Array, top: int) -> Array:
    """Fill in the codes. Return each block's sums of error², error · step and step².

    They are in units of the scale, where no square can overflow.
    """
    inverse, lowest, highest = 1 / scale, -zero, top - zero
    sums = np.zeros((3, *scale.shape), np.float32)
    for tile in _cut(x.shape, _TILE):
        errors = np.multiply(x[tile], inverse[tile], out=_scratch("errors", x[tile].shape))
        steps = np.rint(errors, out=_scratch("steps", errors.shape))
        np.maximum(np.minimum(steps, highest[tile], out=steps), lowest[tile], out=steps)
        errors -= steps
        # With 255 steps the errors do not follow the values, and a refit would gain nothing.
        pairs = {0: (errors, errors), 1: (errors, steps), 2: (steps, steps)}
        for index in pairs if top < 255 else (0, 2):
            np.einsum("abc,abc->ac", *pairs[index], out=sums[index][tile][:, 0])
        codes[tile] = np.add(steps, zero[tile], out=steps).astype(np.uint8)
    return sums


def _per_block(kind: Kind, x: Array) -> Array:
    bands, block, columns = x.shape
    ((_, _, folded),) = Pooling(kind, (bands * block, columns), (block, 1)).fold(x.reshape(-1))
    return folded[:, None]


def _root_sum(squares: Array) -> float:
    return math.sqrt(max(float(squares.sum()), 0))


def pack(items: Array, scheme: Scheme) -> Array:
    """Return codes or zero points as the bytes that the scheme stores."""
    axis = scheme.axis
    if scheme.for_dequantize_linear:
        items, axis = items.reshape(1, -1), 1
        if scheme.symmetric:
            items = items ^ 2 ** (scheme.bits - 1)  # Two's complement.
    if scheme.stored_bits == 8:
        return items
    if items.shape[axis] % 2:
        items = np.pad(items, [(0, 0), (0, 1)] if axis else [(0, 1), (0, 0)])
    if axis:
        pairs = np.ascontiguousarray(items).view("<u2")
        packed: Array = (pairs | pairs >> 4).astype(np.uint8)
    else:
        packed = items[0::2] | items[1::2] * np.uint8(16)
    return packed
