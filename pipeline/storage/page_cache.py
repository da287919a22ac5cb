"""Keep a huge job out of the page cache, which spares a copy and everyone else's cached files.

All of it is for Linux, and does nothing elsewhere.
"""

import errno
import os
import sys
from contextlib import suppress
from mmap import PAGESIZE
from typing import Any

_syscall: Any = None
if sys.platform == "linux":
    import fcntl

    with suppress(ImportError, OSError, AttributeError):  # Python can be built without ctypes.
        import ctypes

        _syscall = ctypes.CDLL(None).syscall

MAX_VECTORS = 1024  # IOV_MAX
UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)
_CACHESTAT = 451  # The same on every architecture but Alpha and MIPS.
_F_GET_SEALS = 1034  # The same on all.
# A build has only the names that its C library's headers had, and conda-forge's are old.
_DIRECT_IO = ("O_DIRECT", "preadv", "pwritev", "posix_fallocate")


def set_direct(fd: int, on: bool) -> bool:
    """Return whether the file now bypasses the page cache. Not every file system can."""
    if sys.platform == "linux" and all(hasattr(os, name) for name in _DIRECT_IO):
        try:
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT if on else 0)
            return on
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
    return False


def is_in_memory(fd: int) -> bool:
    """Say whether a file is on a memory file system, the only kind that knows seals."""
    if sys.platform == "linux":
        with suppress(OSError):
            return fcntl.fcntl(fd, _F_GET_SEALS) >= 0
    return False


def holds(fd: int, offset: int, length: int) -> bool | None:
    """Say whether most of a range is cached, or None if the kernel does not tell (before 6.5)."""
    if sys.platform == "linux" and _syscall:
        span, counts = (ctypes.c_uint64 * 2)(offset, length), (ctypes.c_uint64 * 5)()
        long = ctypes.c_long
        if _syscall(long(_CACHESTAT), long(fd), span, counts, long(0)) == 0:
            return int(counts[0]) * PAGESIZE * 2 > length
    return None


def release(fd: int, offset: int, length: int) -> None:
    """Start writing back the dirty pages in a range, and drop the clean ones."""
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            os.posix_fadvise(fd, offset, length, os.POSIX_FADV_DONTNEED)


def stop_reading_ahead(fd: int) -> None:
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
