"""Read ranges of a local file straight into arrays."""

from __future__ import annotations

import errno
import io
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from convert_large.pipeline.dtypes import Bytes
from convert_large.pipeline.sizes import KIB, PAGE, round_up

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


class InputFile:
    """An open file for one thread. Opening costs microseconds, so nobody keeps one for long."""

    def __init__(self, path: Path, *, direct_io: bool = True) -> None:
        self._path, self._direct_io = path, direct_io
        self._file = io.FileIO(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def stamp(self) -> Stamp:
        return Stamp.of(os.fstat(self._file.fileno()))

    def read_into(self, memory: Bytes, offset: int, size: int) -> None:
        """Fill `memory[:size]`, or raise EOFError. The rest of `memory` may be overwritten."""
        if self._direct_io and size >= _SMALLEST_DIRECT_READ and self._bypass(memory, offset, size):
            return
        self._file.seek(offset)
        view = memory.data[:size]
        while view:
            count = self._file.readinto(view)
            if not count:
                raise EOFError
            view = view[count:]

    def _bypass(self, memory: Bytes, offset: int, size: int) -> bool:
        """Read past the page cache, unless it has the data already. Say whether that worked."""
        if sys.platform != "linux":
            return False
        skew = offset % PAGE
        pages = round_up(skew + size, PAGE)
        middle = round_up(offset + size // 2, PAGE)
        if pages > memory.size or memory.ctypes.data % PAGE or self._is_cached(middle):
            return False
        try:
            with io.FileIO(self._path, opener=_open_direct) as direct:
                if Stamp.of(os.fstat(direct.fileno())) != self.stamp():
                    return False  # The path leads to another file by now.
                count = os.preadv(direct.fileno(), [memory.data[:pages]], offset - skew)
        except OSError as error:
            if error.errno != errno.EINVAL:  # No direct I/O here, or not at this alignment.
                raise
            self._direct_io, count = False, 0
        # Asking about the page fetched it, which would mislead the next run.
        os.posix_fadvise(self._file.fileno(), middle, PAGE, os.POSIX_FADV_DONTNEED)
        if skew:
            memory[:size] = memory[skew : skew + size]
        return count >= skew + size

    def _is_cached(self, offset: int) -> bool:
        if sys.platform == "linux":
            with suppress(OSError, AttributeError, NotImplementedError):
                return bool(os.preadv(self._file.fileno(), [bytearray(1)], offset, os.RWF_NOWAIT))
        return False


def _open_direct(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_DIRECT", 0))
