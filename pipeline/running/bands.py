"""Transposition as a stream: join the bands of columns that a stage makes into whole rows.

A stage that turns a matrix around gets some of its rows at a time, and so makes a band of the
result's columns. The bands wait, in memory or in a temporary file, until the last is in. The
result's chunks then come in groups of their own, so later stages notice nothing.
"""

from __future__ import annotations

import tempfile
from contextlib import suppress
from typing import IO, Self

import numpy as np

from convert_large.pipeline.chunk import Chunk
from convert_large.pipeline.errors import OutputError, os_errors_as
from convert_large.pipeline.numbers.dtypes import Bytes
from convert_large.pipeline.numbers.sizes import MIB
from convert_large.pipeline.report import Finding, merge_findings
from convert_large.pipeline.running.schedule import ChunkGroup, Schedule
from convert_large.pipeline.tensor import Tensor

_IN_MEMORY = 12 * MIB


class Joiner:
    """Takes the groups in order after one stage, and holds the bands of one weight at a time."""

    def __init__(self, position: int, schedule: Schedule) -> None:
        self._position, self._schedule = position, schedule
        self._bands: dict[Tensor, _Bands] = {}
        # Both are used again for each weight, since new pages cost more than the copying.
        self._memory, self._memory_used = np.empty(_IN_MEMORY, np.uint8), 0
        self._file: IO[bytes] | None = None
        self._file_used = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            with suppress(OSError):  # What it could not write is no longer needed.
                self._file.close()

    def join(self, group: ChunkGroup) -> None:
        made: dict[Tensor, list[Chunk]] = {}
        chunks: list[Chunk] = []
        for chunk in group.chunks:
            is_band = self._schedule.banded.get(chunk.tensor) == self._position
            (made.setdefault(chunk.tensor.root, []) if is_band else chunks).append(chunk)
        with os_errors_as(OutputError, "write a temporary file in", tempfile.gettempdir()):
            for tensor, start, stop, _, is_joined in group.ranges:
                for band in made.pop(tensor, ()):
                    self._bands_of(band.tensor).add(band)
                if is_joined and tensor in self._bands:
                    chunks.append(group.allocate(tensor, start, stop))
                    self._bands[tensor].fill(chunks[-1])
        group.chunks = chunks

    def _bands_of(self, tensor: Tensor) -> _Bands:
        if self._bands and next(iter(self._bands)).root is not tensor.root:
            self._bands, self._memory_used, self._file_used = {}, 0, 0
        if tensor in self._bands:
            return self._bands[tensor]
        if self._memory_used + tensor.nbytes <= _IN_MEMORY:
            bands = _Bands(tensor, self._memory[self._memory_used :][: tensor.nbytes])
            self._memory_used += tensor.nbytes
        else:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            bands = _Bands(tensor, self._file, self._file_used)
            self._file_used += tensor.nbytes
        return self._bands.setdefault(tensor, bands)


class _Bands:
    def __init__(self, tensor: Tensor, store: Bytes | IO[bytes], offset: int = 0) -> None:
        assert tensor.part
        self._store, self._offset, self._lines = store, offset, tensor.part.lines
        self._width = tensor.nbytes // self._lines
        self._spans: list[tuple[int, int]] = []
        """The first byte and the width of each band, within a line."""
        self._findings: list[Finding] = []

    def add(self, band: Chunk) -> None:
        self._findings += band.findings
        self._spans.append((band.byte_start // self._lines, band.nbytes // self._lines))
        if isinstance(self._store, np.ndarray):
            _place(self._store.reshape(self._lines, -1), *self._spans[-1], band.data)
        else:
            self._store.seek(self._offset + band.byte_start)
            self._store.write(band.data.data)

    def fill(self, chunk: Chunk) -> None:
        start, stop = chunk.byte_start, chunk.byte_start + chunk.nbytes
        chunk.findings = [] if start else merge_findings(self._findings)
        if isinstance(self._store, np.ndarray):
            chunk.data[:] = self._store[start:stop]
            return
        first, skipped = divmod(start, self._width)
        count = -(-stop // self._width) - first
        is_whole = count * self._width == chunk.nbytes
        lines = chunk.data if is_whole else np.empty(count * self._width, np.uint8)
        for left, width in self._spans:
            self._store.seek(self._offset + left * self._lines + first * width)
            band = np.frombuffer(self._store.read(count * width), np.uint8)
            _place(lines.reshape(count, -1), left, width, band)
        if not is_whole:
            chunk.data[:] = lines[skipped : skipped + chunk.nbytes]


def _place(lines: Bytes, left: int, width: int, band: Bytes) -> None:
    item = f"V{width}"  # numpy moves one large item quicker than a short run of bytes.
    lines[:, left : left + width].view(item)[:, 0] = band.view(item)
