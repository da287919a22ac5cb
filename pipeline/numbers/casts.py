"""Casts between float32, FP16 and BF16: to nearest even, with finite values staying finite."""

import numkong
import numpy as np

from convert_large.pipeline.numbers import dtypes
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.pipeline.numbers.limits import LARGEST, Float32Array, beyond, largest, within

_BLOCK = 2**19  # Still in cache for the range check after the cast.


def cast(values: Array, out: Array, data_type: int) -> list[tuple[int, float]]:
    """Fill `out`. For each run of values that saturated, return their count and the largest."""
    saturated = []
    for start in range(0, values.size, _BLOCK):
        wide, narrow = widened(values[start : start + _BLOCK]), out[start : start + _BLOCK]
        numkong.astype(wide, dtypes.name(data_type), out=narrow)  # type: ignore[arg-type]
        if within(wide, LARGEST[data_type]):
            continue
        # numkong's rounding to BF16 can carry a NaN into infinity or zero.
        nans = np.isnan(wide)
        with np.errstate(invalid="ignore"):
            narrow[nans] = wide[nans]
        for where in beyond(wide, LARGEST[data_type]):
            narrow[where] = np.copysign(LARGEST[data_type], wide[where])
            saturated.append((where.size, largest(wide[where])))
    return saturated


def rounded_to(values: Float32Array, data_type: int) -> Float32Array:
    """Return the nearest values that a float type holds."""
    if (dtype := dtypes.numpy_dtype(data_type)) == np.float32:
        return values
    cast(np.ravel(values), narrow := np.empty(values.size, dtype), data_type)
    return widened(narrow).reshape(values.shape)


def widened(values: Array) -> Float32Array:
    if values.dtype == np.float32:
        return values
    if values.dtype == np.float16:
        numkong.astype(values, "float32", out=(wide := np.empty(values.shape, np.float32)))
        return wide
    return values.astype(np.float32)
