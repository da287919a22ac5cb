"""A tensor's histogram and heat maps, gathered chunk by chunk."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from convert_large.pipeline.numbers.dtypes import Array
from convert_large.stages.pooling import AVERAGE, MAX, Partial, Pooling

_CELLS = 128
EXPONENT_BIAS = 127


@dataclass(frozen=True)
class Picture:
    histogram: Array
    """For each float32 exponent field, how many values other than zero have it."""
    window: tuple[int, int]
    largest: Array
    average: Array
    """Both of the magnitudes. A cell is infinite if it holds a NaN or an infinity."""


Sketch = tuple[Array, list[Partial], list[Partial]]


class Painter:
    """Sees a tensor as a matrix of its first axis by the rest, or a vector as one row."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        sizes = [size for size in shape if size > 1]
        matrix = (sizes[0], math.prod(sizes[1:])) if len(sizes) > 1 else (1, math.prod(sizes))
        self._window = -(-matrix[0] // _CELLS), -(-matrix[1] // _CELLS)
        self._largest, self._average = (Pooling(k, matrix, self._window) for k in (MAX, AVERAGE))

    def sketch(self, values: Array, start: int) -> Sketch:
        magnitudes = np.abs(values).astype(np.float32, copy=False)
        histogram = np.bincount(magnitudes.view(np.int32) >> 23, minlength=256)
        histogram[0] -= magnitudes.size - np.count_nonzero(magnitudes.view(np.int32))
        return (
            histogram,
            self._largest.fold(magnitudes, start),
            self._average.fold(magnitudes, start),
        )

    def finish(self, sketches: list[Sketch]) -> Picture:
        largest = self._largest.combine(part for _, parts, _ in sketches for part in parts)
        average = self._average.combine(part for _, _, parts in sketches for part in parts)
        histogram = np.sum([counts for counts, _, _ in sketches], axis=0)
        largest, average = (
            np.where(np.isnan(cells), np.inf, cells) for cells in (largest, average)
        )
        return Picture(histogram, self._window, largest, average)
