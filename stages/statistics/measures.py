"""The figures of one tensor, gathered chunk by chunk."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from convert_large.pipeline.numbers.dtypes import Array
from convert_large.pipeline.numbers.limits import FP16_MAX
from convert_large.stages.pooling import MAX, MIN, SUM, Kind, Pooling, lp

ROUNDS_TO_ZERO = 2.0**-25  # Half of FP16's smallest value, which is a tie that goes to zero.
_L2, _ROW = lp(2), 8192
_SQUARES_FIT_FLOAT32 = (1e-12, 1e15)


@dataclass(frozen=True)
class Figures:
    """The first four are over the finite values, and are None if there is none."""

    min: float | None = None
    max: float | None = None
    mean: float | None = None
    rms: float | None = None
    finite: int = 0
    nan: int = 0
    infinite: int = 0
    beyond_fp16: int = 0
    zero_in_fp16: int = 0

    @property
    def peak(self) -> float:
        return max(abs(self.min or 0), abs(self.max or 0))


def measure(values: Array, *, is_float: bool) -> Figures:
    """Measure a flat block of float32 or float64 values."""
    nan = infinite = 0
    low, high = _whole(MIN, values), _whole(MAX, values)
    if not math.isfinite(low) or not math.isfinite(high):
        nan, size = int(np.isnan(values).sum()), values.size
        values = values[np.isfinite(values)]
        infinite = size - values.size - nan
        if not values.size:
            return Figures(nan=nan, infinite=infinite)
        low, high = _whole(MIN, values), _whole(MAX, values)
    peak, beyond, zero = max(-low, high), 0, 0
    if is_float:
        magnitudes = np.abs(values)
        beyond = int(np.count_nonzero(magnitudes > FP16_MAX)) if peak > float(FP16_MAX) else 0
        if (tiny := magnitudes <= ROUNDS_TO_ZERO).any():
            zero = int(np.count_nonzero(magnitudes[tiny]))
    scale = 1.0
    if peak and not _SQUARES_FIT_FLOAT32[0] < peak < _SQUARES_FIT_FLOAT32[1]:
        values, scale = values.astype(np.float64) / peak, peak
    mean = _whole(SUM, values) / values.size * scale
    rms = _whole(_L2, values) / math.sqrt(values.size) * scale
    return Figures(low, high, mean, rms, values.size, nan, infinite, beyond, zero)


def merge(parts: Iterable[Figures]) -> Figures:
    parts = list(parts)
    counts = [
        sum(getattr(part, name) for part in parts)
        for name in ("finite", "nan", "infinite", "beyond_fp16", "zero_in_fp16")
    ]
    known = [
        (p.finite / counts[0], p.min or 0, p.max or 0, p.mean or 0, p.rms or 0)
        for p in parts
        if p.finite
    ]
    if not known:
        return Figures(None, None, None, None, *counts)
    shares, lows, highs, means, rmss = zip(*known, strict=True)
    mean = math.fsum(share * mean for share, mean in zip(shares, means, strict=True))
    rms = math.hypot(*(math.sqrt(share) * rms for share, rms in zip(shares, rmss, strict=True)))
    return Figures(min(lows), max(highs), mean, rms, *counts)


def _whole(kind: Kind, values: Array) -> float:
    """Pool with one window. numpy adds rows to each other faster than it sums one long row."""
    shape = -(-values.size // _ROW), _ROW
    pooling = Pooling(kind, shape, shape)
    return float(pooling.combine(pooling.fold(values))[0, 0])
