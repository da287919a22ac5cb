"""Writes that reach the disk: quickly for shards, and in a known order for everything."""

from __future__ import annotations

import errno
import os
import struct
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from convert_large.pipeline.errors import OutputError, os_errors_as
from convert_large.pipeline.numbers.sizes import MIB, PAGE, round_up
from convert_large.pipeline.storage.page_cache import (
    MAX_VECTORS,
    UNSUPPORTED,
    is_in_memory,
    release,
    set_direct,
)

if sys.platform != "win32":
    import fcntl

_FLAGS = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)
# Bounds how long a sync can take, and so what a kill loses and how long Ctrl-C waits.
_MAX_UNSYNCED = 64 * MIB
_FICLONERANGE = 0x4020940D  # As on x86, Arm and RISC-V. fcntl names it from Python 3.12.


class WritableFile:
    """A file that several threads write at offsets. It is open from first write to `close`.

    With `direct_io`, each write must be of whole, aligned pages.
    """

    def __init__(self, path: Path, size: int, *, direct_io: bool = False) -> None:
        self.path, self.size, self._direct = path, size, direct_io
        self._fd: int | None = None
        self._lock = threading.Lock()
        self._unsynced = 0
        self._sync_error: OSError | None = None
        self.can_share = sys.platform == "linux"

    def write(self, offset: int, parts: Sequence[memoryview]) -> None:
        """Write the parts one after another."""
        with os_errors_as(OutputError, "write", self.path):
            with self._lock:
                fd = self._open()
            parts = list(parts)
            while parts:
                count = self._write_direct(fd, offset, parts) if self._direct else 0
                count = count or self._write_buffered(fd, offset, parts[0])
                if not count:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                offset += count
                while parts and count >= len(parts[0]):
                    count -= len(parts.pop(0))
                if count:
                    parts[0] = parts[0][count:]

    def share(self, offset: int, source: int, span: range) -> bool:
        """Take over whole pages of an open file without a copy, and say whether that worked."""
        with self._lock, os_errors_as(OutputError, "write", self.path):
            fd = self._open()
        if sys.platform == "linux":
            # File systems refuse in many ways. If one is failing, the write will say so instead.
            with suppress(OSError):
                request = struct.pack("qQQQ", source, span.start, len(span), offset)
                fcntl.ioctl(fd, _FICLONERANGE, request)
                return True
        self.can_share = False
        return False

    def sync(self) -> None:
        with self._lock, os_errors_as(OutputError, "write", self.path):
            self._sync()

    def seal(self) -> None:
        """Give the file its exact size, sync it and close it."""
        with self._lock, os_errors_as(OutputError, "write", self.path):
            fd = self._open(reserve=False)
            if os.fstat(fd).st_size != self.size:
                os.ftruncate(fd, self.size)
            self._sync()
        self.close()

    def close(self) -> None:
        with self._lock, os_errors_as(OutputError, "write", self.path):
            fd, self._fd = self._fd, None
            if fd is not None:
                os.close(fd)

    def _open(self, *, reserve: bool = True) -> int:
        if self._fd is None:
            self._fd = os.open(self.path, _FLAGS, 0o666)
            # In memory there is no cache to bypass, and reserving means zeroing it all first.
            wanted = self._direct and reserve and not is_in_memory(self._fd)
            self._direct = wanted and set_direct(self._fd, True)
            if self._direct:
                _reserve(self._fd, round_up(self.size, PAGE))
        return self._fd

    def _write_direct(self, fd: int, offset: int, parts: list[memoryview]) -> int:
        try:
            if sys.platform == "linux":
                return os.pwritev(fd, parts[:MAX_VECTORS], offset)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Blocks are larger here, or a write fell short.
                raise
        self._direct = set_direct(fd, False)
        return 0

    def _write_buffered(self, fd: int, offset: int, part: memoryview) -> int:
        # One at a time: the kernel allows no more per file, and its waiters spin.
        with self._lock:
            os.lseek(fd, offset, os.SEEK_SET)
            count = os.write(fd, part)
            self._unsynced += count
            if self._unsynced > _MAX_UNSYNCED:
                self._sync()
                release(fd, 0, 0)
            elif count >= MIB:
                release(fd, offset, count)
        return count

    def _sync(self) -> None:
        # Linux reports a failed writeback once and forgets the data, so a retry would lie.
        if self._sync_error:
            raise self._sync_error
        if self._fd is not None:
            try:
                sync(self._fd)
            except OSError as error:
                self._sync_error = error
                raise
            self._unsynced = 0


def _reserve(fd: int, size: int) -> None:
    """Direct writes run in parallel only into space that is allocated."""
    if sys.platform == "linux":
        try:
            # Where glibc would emulate this with a write per block, O_DIRECT makes it fail.
            os.posix_fallocate(fd, 0, size)
        except OSError as error:
            if error.errno not in (*UNSUPPORTED, errno.EBADF):
                raise


def sync(fd: int) -> None:
    if sys.platform == "darwin" and hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # fsync stops at the drive's cache there.
            return
        except OSError as error:
            if error.errno not in (*UNSUPPORTED, errno.ENOTTY):
                raise
    os.fsync(fd)


def sync_file(path: Path) -> None:
    with path.open("r+b") as file:
        sync(file.fileno())


def sync_folder(path: Path) -> None:
    """Make the names in a folder durable. Windows has no such call, and logs them in order."""
    if sys.platform == "win32":
        return
    with os_errors_as(OutputError, "sync", path):
        fd = os.open(path, os.O_RDONLY)
        try:
            sync(fd)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
        finally:
            os.close(fd)


def write_file(path: Path, content: bytes) -> None:
    file = WritableFile(path, len(content))
    try:
        file.write(0, [memoryview(content)] if content else [])
        file.seal()
    finally:
        file.close()
