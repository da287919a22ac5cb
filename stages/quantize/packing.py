"""Run the kernel on some rows of a weight, and lay its results out as a scheme stores them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from convert_large.pipeline import Loss, ModelError, StageError
from convert_large.pipeline.graph.place import Place
from convert_large.pipeline.numbers.casts import cast
from convert_large.pipeline.numbers.dtypes import Array, data_type_of, numpy_dtype
from convert_large.stages.quantize.scheme import (
    CODES,
    LOW_CODES,
    LOW_ZEROS,
    SCALES,
    ZEROS,
    Layout,
    Scheme,
)


class Blocks(NamedTuple):
    """Each array has a row for each of the product's outputs."""

    codes: Array
    low_codes: Array
    scales: Array
    zeros: Array
    loss: Loss
    """Not finite if a value was not."""
    largest: float


def round_blocks(rows: Array, first: int, scheme: Scheme, into: Mapping[str, Array]) -> Blocks:
    """`rows` is a contiguous float matrix, which begins at the weight's row `first`.

    The codes go straight `into` the bytes given for their role, if they need no rearranging.
    """
    if scheme.only:
        rows = np.ascontiguousarray(rows[:, scheme.only.start : scheme.only.stop])
    outer, inner = rows.shape if scheme.axis else rows.shape[::-1]
    blocks, totals = -(-inner // scheme.block), np.zeros(4)
    shape = outer, blocks * scheme.block * scheme.stored_bits // 8
    given = {} if scheme.layout is Layout.STANDARD else into
    codes, low_codes = (
        given[role].reshape(shape)
        if role in given
        else np.empty(shape if role in scheme.roles else 0, np.uint8)
        for role in (CODES, LOW_CODES)
    )
    scales, zeros = np.empty((outer, blocks), np.float32), np.empty((outer, blocks), np.uint8)
    importance = np.ones(blocks * scheme.block, np.float32)
    if scheme.importance:
        importance[:inner] = np.frombuffer(scheme.importance, np.float32)[
            0 if scheme.axis else first :
        ][:inner]
    arrays = rows, importance, codes, low_codes, scales, zeros, totals
    source = *rows.shape, scheme.axis, data_type_of(rows.dtype)
    form = scheme.scale_type, scheme.bits, scheme.block, scheme.symmetric, scheme.in_halves
    _kernel()(*(array.ctypes.data for array in arrays), *source, *form)
    error, norm, least, most = totals.tolist()
    loss = Loss(math.sqrt(error / norm) if norm else 0.0, math.sqrt(norm))
    return Blocks(codes, low_codes, scales, zeros, loss, max(least, most, key=abs))


def laid_out(blocks: Blocks, inner: int, scheme: Scheme) -> dict[str, Array]:
    """Return the parts by their roles."""
    codes, low_codes, scales, zeros = blocks[:4]
    if (dtype := numpy_dtype(scheme.scale_type)) != np.float32:
        wide, scales = scales, np.empty(scales.shape, dtype)
        cast(wide.reshape(-1), scales.reshape(-1), scheme.scale_type)
    if scheme.layout is Layout.STANDARD:
        return _standard(codes, scales, zeros, inner, scheme)
    if scheme.in_halves:
        parts = {CODES: codes, ZEROS: paired(zeros >> 4), SCALES: scales}
        return parts | {LOW_CODES: low_codes, LOW_ZEROS: paired(zeros & 15)}
    return {CODES: codes, SCALES: scales, ZEROS: paired(zeros) if scheme.bits == 4 else zeros}


def _kernel() -> Callable[..., None]:
    from convert_large.stages.quantize import native  # LLVM is large, so only now.

    try:
        return native.kernel()
    except native.CompilerError as error:
        raise StageError(f"numba cannot compile the quantizer: {error}") from None


def _standard(
    codes: Array, scales: Array, zeros: Array, inner: int, scheme: Scheme
) -> dict[str, Array]:
    steps = unpaired(codes)[:, :inner]
    if not scheme.axis:
        steps, scales, zeros = steps.T, scales.T, zeros.T
    signs = np.uint8(8 * scheme.symmetric)  # Two's complement.
    return {
        CODES: paired(steps.reshape(1, -1) ^ signs),
        SCALES: scales,
        ZEROS: paired(zeros.reshape(1, -1)),
    }


def paired(items: Array) -> Array:
    """Put each row's 4-bit items two to a byte, the first in the low half."""
    if items.shape[1] % 2:
        items = np.pad(items, [(0, 0), (0, 1)])
    pairs = np.ascontiguousarray(items).view("<u2")
    packed: Array = (pairs | pairs >> 4).astype(np.uint8)
    return packed


def unpaired(packed: Array) -> Array:
    pairs = packed.astype("<u2")
    items: Array = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    return items


def not_finite(place: Place) -> ModelError:
    return place.error(
        f"holds NaN or infinity, so it cannot be quantized. Leave it with `keep={place.name!r}`"
    )
