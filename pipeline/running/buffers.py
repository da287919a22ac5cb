"""Buffers, reused, under one budget in bytes."""

from collections.abc import Sized

import anyio

from convert_large.pipeline.numbers.dtypes import Bytes
from convert_large.pipeline.numbers.memory import aligned_buffer
from convert_large.pipeline.numbers.sizes import MIB, Size, parse_size

_DEFAULT_MEMORY = 100 * MIB


class BufferPool:
    """A memory budget. Pipelines in one event loop may share one."""

    def __init__(self, max_memory: Size | None = None) -> None:
        self._is_default = max_memory is None
        max_memory = _DEFAULT_MEMORY if max_memory is None else max_memory
        self.limit = parse_size(max_memory, "`max_memory`", minimum=1)
        self._allocated = 0
        self._idle: list[Bytes] = []
        self._returned = anyio.Event()

    def leave_room(self, size: int) -> None:
        """Shrink a budget that the user did not set."""
        if self._is_default:
            self.limit = min(self.limit, _DEFAULT_MEMORY - size)

    async def take(self, size: int, in_use: Sized) -> Bytes:
        """A run with no buffer `in_use` always gets one, as the others may be waiting for it."""
        while True:
            for index in reversed(range(len(self._idle))):
                if self._idle[index].size == size:
                    return self._idle.pop(index)
            while self._idle and self._allocated + size > self.limit:
                self._allocated -= self._idle.pop(0).size
            if self._allocated + size <= self.limit or not len(in_use):
                buffer = aligned_buffer(size)
                self._allocated += size
                return buffer
            await self._returned.wait()

    def give_back(self, buffer: Bytes) -> None:
        if self._allocated > self.limit:
            self._allocated -= buffer.size
        else:
            self._idle.append(buffer)
        self._returned.set()
        self._returned = anyio.Event()
