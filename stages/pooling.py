"""Windowed reduction: one kernel for every kind, float type and window.

Windows tile the input, so the stride is the window, and those at the far edges may be smaller.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convert_large.pipeline.numbers.casts import widened
from convert_large.pipeline.numbers.dtypes import Array

_BAND = 2**20  # Values per pass: enough that threads rarely meet at the interpreter's lock.
# numpy pays for each run of neighbours that it reduces, so the quickest call depends on the length.
_DOTTED = range(12, 257)  # einsum adds in a row, so longer sums would lose precision.
_LONG = 64


@dataclass(frozen=True)
class Kind:
    fold: np.ufunc
    """Joins two values. It must be associative."""
    identity: float
    prepare: Callable[[Array], Array] = lambda values: values
    finish: Callable[[Array, Array], Array] | None = None
    """Makes the results from the folded values and the windows' sizes."""


MAX = Kind(np.maximum, -math.inf)
MIN = Kind(np.minimum, math.inf)
SUM = Kind(np.add, 0)
AVERAGE = Kind(np.add, 0, finish=lambda total, count: np.divide(total, count, out=total))


def lp(p: float) -> Kind:
    prepare = np.square if p == 2 else lambda values: np.abs(values) ** p
    return Kind(np.add, 0, prepare, lambda total, count: total ** (1 / p))


class Partial(NamedTuple):
    """Folded values for a rectangle of windows, which other chunks may also have a share in."""

    row: int
    column: int
    folded: Array


class Pooling:
    """Pools an array that arrives in flat chunks. `fold` is safe to call from many threads."""

    def __init__(self, kind: Kind, shape: tuple[int, ...], window: int | tuple[int, ...]) -> None:
        window = (window,) if isinstance(window, int) else window
        if len(shape) != len(window) or len(shape) not in (1, 2) or min(window) < 1:
            raise ValueError(f"cannot pool the shape {shape} with the window {window}")
        self._kind = kind
        self.shape = tuple(-(-size // step) for size, step in zip(shape, window, strict=True))
        self._rows, self._columns = (1, *shape)[-2:]
        self.height, self.width = (1, *window)[-2:]

    def fold(self, values: Array, start: int = 0) -> list[Partial]:
        """Fold the values that begin at `start` in the flattened array."""
        prepared = self._kind.prepare(values if values.dtype == np.float64 else widened(values))
        partials = []
        for row, column, block in _rectangles(prepared, start, self._columns):
            block = self._fold_axis(block, 0, self.height, row)
            block = self._fold_axis(block, 1, self.width, column)
            if np.may_share_memory(block, values):  # The caller may reuse its buffer.
                block = block.copy()
            partials.append(Partial(row // self.height, column // self.width, block))
        return partials

    def combine(self, partials: Iterable[Partial], dtype: type[np.floating] = np.float64) -> Array:
        """Return the result, given the partials of every chunk."""
        result = np.full((1, *self.shape)[-2:], self._kind.identity, dtype)
        for row, column, folded in partials:
            area = result[row : row + folded.shape[0], column : column + folded.shape[1]]
            self._kind.fold(area, folded, out=area)
        return self.finish(result).reshape(self.shape)

    def finish(self, folded: Array, row: int = 0, column: int = 0) -> Array:
        """Return the results for a rectangle of windows that are complete."""
        if self._kind.finish is None:
            return folded
        heights = _sizes(self._rows, self.height, row, folded.shape[0], folded.dtype)
        widths = _sizes(self._columns, self.width, column, folded.shape[1], folded.dtype)
        return self._kind.finish(folded, heights[:, None] * widths)

    def _fold_axis(self, block: Array, axis: int, window: int, offset: int) -> Array:
        length, fold = block.shape[axis], self._kind.fold
        if window == 1 or length == 1:
            return block
        head = min(-offset % window, length)
        tail = head + (length - head) // window * window
        lines = block.swapaxes(0, axis)
        parts = [fold.reduce(lines[:head], keepdims=True)] if head else []
        if tail > head:
            parts.append(_fold_windows(fold, lines[head:tail], window))
        if tail < length:
            parts.append(fold.reduce(lines[tail:], keepdims=True))
        joined: Array = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return joined.swapaxes(0, axis)


def pool(
    values: Array, window: int | tuple[int, ...], kind: Kind, *, workers: int | None = None
) -> Array:
    """Pool a vector or a matrix. The result is float32, or float64 if the values are."""
    pooling = Pooling(kind, values.shape, window)
    matrix = values.reshape((1, *values.shape)[-2:])
    height, width = pooling.height, pooling.width
    result = np.empty((1, *pooling.shape)[-2:], "f8" if values.dtype == np.float64 else "f4")
    rows, columns = matrix.shape
    # Whole windows per task, so that no two tasks share a result.
    tall = max(_BAND * min(height, 2) // max(columns, 1) // height, 1) * height
    wide = max(columns, 1) if rows > 1 else max(_BAND // width, 1) * width

    def work(corner: tuple[int, int]) -> None:
        top, left = corner
        band = matrix[top : top + tall, left : left + wide]
        ((row, column, folded),) = pooling.fold(band.reshape(-1), top * columns + left)
        area = np.s_[row : row + folded.shape[0], column : column + folded.shape[1]]
        result[area] = pooling.finish(folded, row, column)

    corners = [(top, left) for top in range(0, rows, tall) for left in range(0, columns, wide)]
    if len(corners) < 2 or workers == 1:
        list(map(work, corners))
    else:
        with ThreadPoolExecutor(workers or os.cpu_count()) as threads:
            list(threads.map(work, corners))
    return result.reshape(pooling.shape)


def _fold_windows(fold: np.ufunc, lines: Array, window: int) -> Array:
    """Fold each `window` lines into one."""
    windows = lines.reshape(-1, window, lines.shape[1])
    folded: Array
    are_neighbours = lines.strides[0] <= lines.itemsize
    if window <= (2 if are_neighbours else 4):  # `reduce` would begin with a copy.
        folded = _fold_all(fold, *windows.swapaxes(0, 1))
    elif not are_neighbours:
        folded = fold.reduce(windows, axis=1)
    elif fold is np.add and window in _DOTTED:
        folded = np.einsum("abc->ac", windows)
    else:
        folded = _fold_runs(fold, lines.T.reshape(-1), window).reshape(-1, len(windows)).T
    return folded


def _fold_runs(fold: np.ufunc, values: Array, length: int) -> Array:
    """Fold each run of `length` neighbours."""
    if length >= _LONG:
        return fold.reduceat(values, np.arange(0, values.size, length))
    # Only unbroken arrays get vector instructions. They win even though most results go unused.
    if length == 3:
        return _fold_all(fold, values[:-2], values[1:-1], values[2:])[::3]
    step = 1
    while length % (2 * step) == 0 and length // step > 4:
        values, step = fold(values[:-step], values[step:]), 2 * step
    return _fold_all(fold, *(values[start::length] for start in range(0, length, step)))


def _fold_all(fold: np.ufunc, *arrays: Array) -> Array:
    folded: Array = fold(*arrays[:2])
    for array in arrays[2:]:
        fold(folded, array, out=folded)
    return folded


def _rectangles(values: Array, start: int, columns: int) -> Iterator[tuple[int, int, Array]]:
    """Yield a flat chunk as the end of a row, whole rows, and the start of a row."""
    while values.size:
        row, column = divmod(start, columns)
        if column or values.size < columns:
            block = values[: columns - column].reshape(1, -1)
        else:
            block = values[: values.size // columns * columns].reshape(-1, columns)
        yield row, column, block
        values, start = values[block.size :], start + block.size


def _sizes(length: int, window: int, first: int, count: int, dtype: np.dtype[np.generic]) -> Array:
    """Return the sizes of some windows along an axis, or just one if they are all alike."""
    if (first + count) * window <= length:
        return np.array([window], dtype)
    return np.minimum(length - np.arange(first, first + count) * window, window).astype(dtype)
