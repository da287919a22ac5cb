"""The geometry of the page's charts, and its heat maps as images."""

from __future__ import annotations

import base64
import math
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convert_large.jobs.inspect.result import TensorInfo
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.pipeline.numbers.limits import FP16_MAX
from convert_large.stages.statistics.measures import ROUNDS_TO_ZERO
from convert_large.stages.statistics.pictures import EXPONENT_BIAS

LIMITS = {
    "FP16's largest": float(FP16_MAX),
    "loses precision": 2.0**-14,
    "rounds to zero": ROUNDS_TO_ZERO,
}
_MAX_BARS = 1000
# From dark to bright in even steps, so that it also reads in grey. The last entry is for NaN.
_RAMP = [(20, 16, 60), (98, 30, 120), (190, 60, 90), (245, 140, 40), (255, 250, 170)]
_NOT_FINITE = (0, 255, 255)


@dataclass(frozen=True)
class LogAxis:
    """Powers of ten, as percentages of the way from the lowest to the highest."""

    low: int
    high: int

    @classmethod
    def around(cls, values: Sequence[float]) -> LogAxis:
        exponents = [math.log10(value) for value in (*values, *LIMITS.values()) if value > 0]
        return cls(math.floor(min(exponents)), math.ceil(max(exponents)) + 1)

    def at(self, value: float) -> float:
        exponent = math.log10(value) if value > 0 else self.low
        return round(100 * (exponent - self.low) / (self.high - self.low), 2)

    def ticks(self) -> list[tuple[str, float]]:
        step = math.ceil((self.high - self.low) / 8)
        exponents = range(-(-self.low // step) * step, min(self.high, 308), step)
        return [(f"1e{e}" if e else "1", self.at(10.0**e)) for e in exponents]


def range_bars(tensors: Sequence[TensorInfo]) -> list[tuple[TensorInfo, float, float]]:
    """Return each weight with its RMS and peak or, if there are very many, the highest of a few."""
    bars = [(t, t.figures.rms or 0, t.figures.peak) for t in tensors if t.is_weight and t.figures]
    step = max(math.ceil(len(bars) / _MAX_BARS), 1)
    return [max(bars[i : i + step], key=lambda bar: bar[2]) for i in range(0, len(bars), step)]


def histogram_bars(counts: Array) -> list[tuple[float, int, float]]:
    """Return each occupied octave's lower edge, count, and height on a log scale."""
    tallest = math.log1p(counts[:255].max()) or 1
    return [
        (2.0 ** (field - EXPONENT_BIAS), count, round(100 * math.log1p(count) / tallest, 1))
        for field, count in enumerate(counts[:255].tolist())
        if count
    ]


def heat_map(cells: Array) -> tuple[str, float, float]:
    """Return a PNG's data URL, and the values of its darkest and brightest colours."""
    usable = cells[np.isfinite(cells) & (cells > 0)]
    low, high = (float(usable.min()), float(usable.max())) if usable.size else (1.0, 1.0)
    shades = np.log(np.clip(cells, low, high) / low) / (math.log(high / low) or 1)
    pixels = np.where(np.isfinite(cells), np.rint(shades * 254), 255).astype(np.uint8)
    steps = np.linspace(0, len(_RAMP) - 1, 255)
    ramp = [np.interp(steps, range(len(_RAMP)), channel) for channel in zip(*_RAMP, strict=True)]
    palette = np.stack(ramp, 1).astype(np.uint8).tobytes() + bytes(_NOT_FINITE)
    sections = {
        b"IHDR": struct.pack(">IIBBBBB", cells.shape[1], cells.shape[0], 8, 3, 0, 0, 0),
        b"PLTE": palette,
        b"IDAT": zlib.compress(np.pad(pixels, ((0, 0), (1, 0))).tobytes()),  # No filter on any row.
        b"IEND": b"",
    }
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)
        for kind, data in sections.items()
    )
    return f"data:image/png;base64,{base64.b64encode(png).decode()}", low, high
