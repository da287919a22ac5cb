"""Local files that fill with chunks, each sealed when its last one is in."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path

from convert_large.pipeline import Chunk
from convert_large.pipeline.numbers.sizes import PAGE, round_up
from convert_large.pipeline.storage import checksums, disk
from convert_large.pipeline.tensor import Address
from convert_large.stages.writer.journal import ChunkRecord


class Files:
    def __init__(
        self,
        folder: Path,
        sizes: Mapping[str, int],
        aligned: Collection[str],
        chunks_left: Mapping[str, int],
        on_sealed: Callable[[str], None] = lambda name: None,
    ) -> None:
        """The `aligned` files get direct I/O. Those without a count are sealed by the caller."""
        self._files = {
            name: disk.WritableFile(folder / name, size, direct_io=name in aligned)
            for name, size in sizes.items()
        }
        self._aligned, self._on_sealed = aligned, on_sealed
        self._chunks_left = dict(chunks_left)
        self._lock = threading.Lock()
        self._written: list[ChunkRecord] = []
        self.unsealed = set(sizes)

    def __getitem__(self, name: str) -> disk.WritableFile:
        return self._files[name]

    def write(self, chunks: Sequence[tuple[Address, Chunk]]) -> None:
        """Several threads may call this at once."""
        for name, group in groupby(chunks, lambda pair: pair[0].file):
            placed = [(address.offset, chunk) for address, chunk in group]
            records = [
                ChunkRecord(name, at, checksums.hash_piece(c.data), c.findings) for at, c in placed
            ]
            file = self._files[name]
            unshared = [(at, chunk) for at, chunk in placed if not _shared(chunk, file, at)]
            for offset, parts in _runs(unshared, padded=name in self._aligned):
                file.write(offset, parts)
            with self._lock:
                self._written += records
                left = self._chunks_left[name] = self._chunks_left.get(name, -1) - len(records)
            if not left:
                self.seal(name)
                self._on_sealed(name)

    def take_records(self) -> list[ChunkRecord]:
        """Return the records of the chunks written since the last call."""
        with self._lock:
            records, self._written = self._written, []
        return records

    def seal(self, name: str) -> None:
        self._files[name].seal()
        self.unsealed.remove(name)

    def close(self) -> None:
        with ExitStack() as open_files:
            for file in self._files.values():
                open_files.callback(file.close)


def _shared(chunk: Chunk, file: disk.WritableFile, offset: int) -> bool:
    return chunk.copy_of is not None and chunk.copy_of.clone_into(file, offset)


def _runs(
    chunks: list[tuple[int, Chunk]], *, padded: bool
) -> Iterator[tuple[int, list[memoryview]]]:
    """Join chunks that follow each other in the file, so that small ones share a write."""
    start = end = -1
    parts: list[memoryview] = []
    for offset, chunk in chunks:
        if offset != end:
            if parts:
                yield start, parts
            start, parts = offset, []
        size = round_up(chunk.nbytes, PAGE) if padded else chunk.nbytes
        if size > chunk.nbytes:
            chunk.memory[chunk.nbytes : size] = 0
        parts.append(chunk.memory.data[:size])
        end = offset + size
    if parts:
        yield start, parts
