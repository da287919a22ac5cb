"""Page-aligned memory, as direct I/O needs it."""

import mmap
import sys
from contextlib import suppress

import numpy as np

from convert_large.pipeline.numbers.dtypes import Bytes
from convert_large.pipeline.numbers.sizes import MIB, round_up

_HUGE_PAGE = 2 * MIB


def aligned_buffer(size: int) -> Bytes:
    if sys.platform != "linux":
        return np.frombuffer(mmap.mmap(-1, size), np.uint8)
    # Huge pages make first use and direct I/O cheaper. Linux aligns a mapping for them if its
    # length is a multiple of theirs; the part beyond `size` is never touched, so it costs nothing.
    memory = mmap.mmap(-1, round_up(size, _HUGE_PAGE), flags=mmap.MAP_PRIVATE)
    with suppress(OSError, AttributeError):  # Not every kernel has them, nor every Python.
        memory.madvise(mmap.MADV_HUGEPAGE, 0, size - size % _HUGE_PAGE)
    return np.frombuffer(memory, np.uint8, size)
