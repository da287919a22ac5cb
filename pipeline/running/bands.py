"""Transposition as a stream: join the bands of columns that a stage makes into whole rows.

A stage that turns a matrix around gets some of its rows at a time, and so makes a band of the
result's columns. The bands wait in a spill file until the last is in. The result's chunks then come
in groups of their own, with the same bounds as the bands had, so later stages notice nothing.
"""

from __future__ import annotations

import tempfile
from typing import Self

import numpy as np

from convert_large.pipeline.chunk import Chunk
from convert_large.pipeline.errors import OutputError, os_errors_as
from convert_large.pipeline.numbers.dtypes import Bytes
from convert_large.pipeline.numbers.sizes import MIB
from convert_large.pipeline.report import Finding
from convert_large.pipeline.running.schedule import ChunkGroup, Schedule
from convert_large.pipeline.tensor import Tensor

_IN_MEMORY, _WINDOW = 16 * MIB, 4 * MIB


class Joiner:
    """Takes the groups in order, after the stage at `position`."""

    def __init__(self, position: int, schedule: Schedule) -> None:
        self._position, self._schedule = position, schedule
        self._spills: dict[Tensor, _Spill] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._spills:
            self._spills.popitem()[1].close()

    def join(self, group: ChunkGroup) -> None:
        bands: dict[Tensor, list[Chunk]] = {}
        chunks: list[Chunk] = []
        for chunk in group.chunks:
            is_band = self._schedule.banded.get(chunk.tensor) == self._position
            (bands.setdefault(chunk.tensor.root, []) if is_band else chunks).append(chunk)
        with os_errors_as(OutputError, "write a temporary file in", tempfile.gettempdir()):
            for root, start, stop, _, joined in group.ranges:
                if self._spills and next(iter(self._spills)).root is not root:
                    self.__exit__()
                for band in bands.pop(root, ()):
                    if band.tensor not in self._spills:
                        self._spills[band.tensor] = _Spill(band.tensor)
                    self._spills[band.tensor].add(band)
                for tensor in filter(self._spills.__contains__, joined):
                    chunks.append(
                        group.allocate(tensor, tensor.position(start), tensor.position(stop))
                    )
                    self._spills[tensor].fill(chunks[-1])
        group.chunks = chunks


class _Spill:
    def __init__(self, tensor: Tensor) -> None:
        assert tensor.part
        self._lines, self._width = tensor.part.lines, tensor.nbytes // tensor.part.lines
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY if tensor.nbytes <= _IN_MEMORY else 1)  # noqa: SIM115
        self._bands: list[tuple[int, int]] = []
        """The offset in the file and the width of each, in bytes."""
        self._findings: dict[int, list[Finding]] = {}
        self._window, self._window_start = np.empty(0, np.uint8), 0

    def close(self) -> None:
        self._file.close()

    def add(self, band: Chunk) -> None:
        self._bands.append((band.byte_start, band.nbytes // self._lines))
        self._findings[band.start] = band.findings
        self._file.write(band.data.data)

    def fill(self, chunk: Chunk) -> None:
        chunk.findings, done = self._findings[chunk.start], 0
        while done < chunk.nbytes:
            at = chunk.byte_start + done
            if not 0 <= at - self._window_start < self._window.size:
                self._window = self._read_lines(line := at // self._width)
                self._window_start = line * self._width
            piece = self._window[at - self._window_start :][: chunk.nbytes - done]
            chunk.data[done : (done := done + piece.size)] = piece

    def _read_lines(self, first: int) -> Bytes:
        """Return many lines at once, since each time costs a read from every band."""
        count = min(max(_WINDOW // self._width, 1), self._lines - first)
        lines = np.empty((count, self._width), np.uint8)
        for offset, width in self._bands:
            self._file.seek(offset + first * width)
            left, item = offset // self._lines, f"V{width}"  # numpy moves whole items quickest.
            runs = np.frombuffer(self._file.read(count * width), item)
            lines[:, left : left + width].view(item)[:, 0] = runs
        return lines.reshape(-1)
