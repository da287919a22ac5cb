"""A weight as a view of a checkpoint's tensors, of which any run can be read as float32."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import as_strided
from onnx import TensorProto

from convert_large.pipeline.numbers.casts import widened
from convert_large.pipeline.numbers.dtypes import Array, Bytes, numpy_dtype
from convert_large.pipeline.numbers.memory import aligned_buffer
from convert_large.pipeline.numbers.sizes import PAGE
from convert_large.pipeline.storage.extents import SourceFile

Fetch = Callable[[SourceFile, Bytes, int, int], None]
"""Reads so many bytes from an offset of a file, to the start of some memory."""

_scratch = threading.local()


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor of the checkpoint."""

    name: str
    file: SourceFile
    offset: int
    length: int
    kind: str
    data_type: int
    """0 if it does not hold plain floats."""
    shape: tuple[int, ...]

    def read(self, start: int, out: Array, fetch: Fetch) -> None:
        dtype = numpy_dtype(self.data_type)
        size = out.size * dtype.itemsize
        if len(getattr(_scratch, "memory", ())) < size + 2 * PAGE:
            _scratch.memory = aligned_buffer(size + 2 * PAGE)
        fetch(self.file, _scratch.memory, self.offset + start * dtype.itemsize, size)
        raw = _scratch.memory[:size]
        if self.data_type == TensorProto.BFLOAT16:
            np.left_shift(raw.view("<u2"), 16, out=out.view(np.uint32), dtype=np.uint32)
        else:
            out[:] = widened(raw.view(dtype))

    def reach(self, count: int) -> int:
        """Return the most values that are held to read so many."""
        return count


@dataclass(frozen=True)
class View:
    """Strides and the offset count values, as in torch."""

    base: Stored | Joined
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read(self, start: int, out: Array, fetch: Fetch) -> None:
        shape, strides = self._axes()
        if strides in ((), (1,)):
            return self.base.read(self.offset + start, out, fetch)
        rows, skipped = rows_of(shape, start, out.size)
        shape = len(rows), *shape[1:]
        values = np.empty(_span(shape, strides), np.float32)
        self.base.read(self.offset + rows.start * strides[0], values, fetch)
        view = as_strided(values, shape, [4 * stride for stride in strides])
        out[:] = view.reshape(-1)[skipped : skipped + out.size]
        return None

    def reach(self, count: int) -> int:
        shape, strides = self._axes()
        if strides in ((), (1,)):
            return self.base.reach(count)
        rows = min(count // math.prod(shape[1:]) + 2, shape[0])
        return self.base.reach(_span((rows, *shape[1:]), strides))

    def _axes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the shape and strides with as few axes as will do."""
        shape, strides = list[int](), list[int]()
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size != 1 and strides and strides[-1] == size * stride:
                shape[-1], strides[-1] = shape[-1] * size, stride
            elif size != 1:
                shape.append(size)
                strides.append(stride)
        return tuple(shape), tuple(strides)


@dataclass(frozen=True)
class Joined:
    """Views side by side along an axis, times one number and plus another."""

    parts: tuple[View, ...]
    axis: int
    times: float
    plus: float

    def read(self, start: int, out: Array, fetch: Fetch) -> None:
        widths = [math.prod(part.shape[self.axis :]) for part in self.parts]
        if (lines := math.prod(self.parts[0].shape[: self.axis])) == 1:
            for part, width in zip(self.parts, widths, strict=True):
                if (piece := out[max(-start, 0) : max(width - start, 0)]).size:
                    part.read(max(start, 0), piece, fetch)
                start -= width
        else:
            rows, skipped = rows_of((lines, sum(widths)), start, out.size)
            pieces = [np.empty((len(rows), width), np.float32) for width in widths]
            for part, piece in zip(self.parts, pieces, strict=True):
                part.read(rows.start * piece.shape[1], piece.reshape(-1), fetch)
            out[:] = np.hstack(pieces).reshape(-1)[skipped : skipped + out.size]
        if self.times != 1:
            out *= np.float32(self.times)
        if self.plus:
            out += np.float32(self.plus)

    def reach(self, count: int) -> int:
        if math.prod(self.parts[0].shape[: self.axis]) > 1:
            count += 2 * sum(math.prod(part.shape[self.axis :]) for part in self.parts)
        return max(count, *(part.reach(min(count, math.prod(part.shape))) for part in self.parts))


def rows_of(shape: tuple[int, ...], start: int, count: int) -> tuple[range, int]:
    """Return the rows that hold a run of values, and how many values precede it in the first."""
    width = math.prod(shape[1:])
    return range(start // width, -(-(start + count) // width)), start % width


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
