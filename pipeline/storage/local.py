"""Read ranges of a local file straight into arrays."""

from __future__ import annotations

import errno
import io
import os
import sys
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from convert_large.pipeline.numbers.dtypes import Bytes
from convert_large.pipeline.numbers.sizes import KIB, PAGE, round_up
from convert_large.pipeline.storage import page_cache
from convert_large.pipeline.storage.page_cache import MAX_VECTORS, set_direct

# Smaller reads gain more from the kernel's read-ahead than from skipping its cache.
_SMALLEST_DIRECT_READ = 256 * KIB


class Stamp(NamedTuple):
    """Differs whenever a file's content may. Tools restore the mtime, but cannot the ctime."""

    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, status: os.stat_result) -> Stamp:
        # On Windows `st_ctime` is the creation time, and deprecated.
        changed = 0 if sys.platform == "win32" else status.st_ctime_ns
        return cls(status.st_size, status.st_mtime_ns, changed)


class Read(NamedTuple):
    """Fill `memory[:size]` from `offset`. The rest of `memory` may be overwritten."""

    memory: Bytes
    offset: int
    size: int

    @property
    def pages(self) -> range:
        return range(self.offset // PAGE * PAGE, round_up(self.offset + self.size, PAGE))


class InputFile:
    """An open file for one thread. Opening costs microseconds, so nobody keeps one for long."""

    def __init__(self, path: Path, *, direct_io: bool = True) -> None:
        self._direct_io = direct_io
        self._file = io.FileIO(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def fileno(self) -> int:
        return self._file.fileno()

    def stamp(self) -> Stamp:
        return Stamp.of(os.fstat(self.fileno()))

    def as_file(self) -> BinaryIO:
        """Return a file for many small reads."""
        page_cache.stop_reading_ahead(self.fileno())  # That would fetch the weights in between.
        return open(self.fileno(), "rb", closefd=False)

    def read_into(self, memory: Bytes, offset: int, size: int) -> None:
        self.read([Read(memory, offset, size)])

    def read(self, reads: Iterable[Read]) -> None:
        """Carry out the reads, or raise EOFError. The page cache is used, but not filled."""
        fd = self.fileno()
        for run in runs(reads):
            start, size = run[0].offset, sum(read.size for read in run)
            is_large = size >= _SMALLEST_DIRECT_READ
            cached = page_cache.holds(fd, start, size) if is_large else None
            if is_large and not cached and self._direct_io and self._read_direct(run):
                continue
            for read in run:
                self._read_buffered(read)
            if cached is False:
                page_cache.release(fd, start, size)

    def _read_buffered(self, read: Read) -> None:
        self._file.seek(read.offset)
        view = read.memory.data[: read.size]
        while view:
            count = self._file.readinto(view)
            if not count:
                raise EOFError
            view = view[count:]

    def _read_direct(self, run: list[Read]) -> bool:
        """Scatter the run's pages over the arrays with one call, and say whether that worked."""
        pages = [read.pages for read in run]
        fd = self.fileno()
        if sys.platform != "linux" or any(len(r.pages) > r.memory.size for r in run):
            return False
        # A page that two tensors share is read for the first, and copied for the second.
        shared = [0] + [before.stop - after.start for before, after in pairwise(pages)]
        views = [r.memory.data[skip : len(r.pages)] for r, skip in zip(run, shared, strict=True)]
        if not set_direct(fd, True):
            return False
        try:
            count = os.preadv(fd, views, pages[0].start)
        except OSError as error:
            if error.errno != errno.EINVAL:  # The device wants a coarser alignment.
                raise
            return False
        finally:
            set_direct(fd, False)
        for (before, after), skip in zip(pairwise(run), shared[1:], strict=True):
            after.memory[:skip] = before.memory[len(before.pages) - skip : len(before.pages)]
        for memory, offset, size in run:
            if skew := offset % PAGE:
                memory[:size] = memory[skew : skew + size]
        return pages[0].start + count >= run[-1].offset + run[-1].size


def runs(reads: Iterable[Read], gap: int = PAGE) -> Iterator[list[Read]]:
    """Group reads that follow each other in the file, with fewer pages than `gap` between."""
    run: list[Read] = []
    end = 0
    for read in reads:
        if run and not (end <= read.offset < round_up(end, PAGE) + gap and len(run) < MAX_VECTORS):
            yield run
            run = []
        run.append(read)
        end = read.offset + read.size
    if run:
        yield run
