"""Page-aligned buffers, reused, under one budget in bytes."""

import asyncio
import mmap
import sys
from contextlib import suppress

import anyio
import numpy as np

from convert_large.pipeline.numbers.dtypes import Bytes
from convert_large.pipeline.numbers.sizes import MIB, Size, parse_size, round_up

_DEFAULT_MEMORY = 100 * MIB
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


def reuse_temporaries() -> None:
    """Make glibc keep freed arrays of a few MiB, rather than fault each new one in page by page.

    It keeps blocks up to twice the size of the largest that it has seen freed. See mallopt(3).
    """
    np.empty(12 * MIB, np.uint8)


class BufferPool:
    """A memory budget. Pipelines in one event loop may share one."""

    def __init__(self, max_memory: Size | None = None) -> None:
        max_memory = _DEFAULT_MEMORY if max_memory is None else max_memory
        self.limit = parse_size(max_memory, "--max-memory", minimum=1)
        self._allocated = 0
        self._idle: list[Bytes] = []
        self._turn = asyncio.Lock()  # First come, first served.
        self._returned = anyio.Event()

    async def take(self, size: int) -> Bytes:
        async with self._turn:
            while True:
                for index in reversed(range(len(self._idle))):
                    if self._idle[index].size == size:
                        return self._idle.pop(index)
                while self._idle and self._allocated + size > self.limit:
                    self._allocated -= self._idle.pop(0).size
                if self._allocated + size <= self.limit:
                    buffer = aligned_buffer(size)
                    self._allocated += size
                    return buffer
                self._returned = anyio.Event()
                await self._returned.wait()

    def give_back(self, buffer: Bytes) -> None:
        self._idle.append(buffer)
        self._returned.set()
