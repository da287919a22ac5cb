"""What some of a constant's values give away about it."""

import math

import numpy as np

from convert_large.pipeline.numbers.dtypes import Array

_WIDEST_SPREAD, _FEWEST = 32, 256


def magnitudes(values: Array) -> tuple[float, float]:
    """Return the largest magnitude and the root mean square, of the finite values."""
    wide = np.abs(values[np.isfinite(values)], dtype=np.float64)
    return float(wide.max(initial=0)), math.sqrt(wide @ wide / max(wide.size, 1))


def are_uneven(matrix: Array) -> bool:
    """Say whether its columns are on very different scales, as for prices beside shares."""
    # The upper quartile, which neither a stray value nor some zeros move.
    scales = np.sort(np.abs(matrix), axis=0)[len(matrix) * 3 // 4 :][:1]
    scales = scales[np.isfinite(scales) & (scales != 0)].astype(np.float64)
    # In a short column it may be small by chance.
    spread = _WIDEST_SPREAD if len(matrix) >= 8 else _WIDEST_SPREAD**2
    return bool(scales.size and scales.max() > spread * scales.min())


def are_computed(values: Array) -> bool:
    """Say whether they come from a formula, such as a DFT's: learned values hardly ever repeat.

    Those that have been through a half type do repeat, and so tell nothing.
    """
    flat = values.reshape(-1)
    bits = np.abs(flat[flat != 0][:4096]).view(np.uint32)
    if bits.size < _FEWEST or not (bits & 0x1FFF).any():
        return False
    # Not np.unique, which is slower, and imports numpy.ma.
    distinct = 1 + int(np.count_nonzero(np.diff(np.sort(bits + 0x40 >> 7))))
    return 1 < distinct < 0.75 * bits.size


def are_noise(values: Array) -> bool:
    """Say whether they scatter around zero, as learned ones do, and ids and prices do not."""
    wide = values[np.isfinite(values)].astype(np.float64)
    is_centred = wide.size > 0 and abs(wide.mean()) <= wide.std() / 2 and wide.min() < 0
    return not wide.any() or bool(is_centred and (wide % 1).any() and not are_computed(values))
