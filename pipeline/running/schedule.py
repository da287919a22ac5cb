"""Cut the plan's tensors into chunks, and pack the chunks into buffer-sized batches."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from convert_large.pipeline.chunk import Chunk
from convert_large.pipeline.errors import SettingsError
from convert_large.pipeline.numbers import dtypes
from convert_large.pipeline.numbers.sizes import MIB, PAGE, format_size, round_up
from convert_large.pipeline.plan import Plan
from convert_large.pipeline.tensor import Tensor


class Piece(NamedTuple):
    """A chunk of a source tensor that has no memory yet."""

    tensor: Tensor
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return dtypes.byte_count(self.tensor.data_type, self.stop - self.start)


@dataclass(eq=False)
class Batch:
    """What moves through the queues: one large chunk or many small ones, in one buffer."""

    number: int
    pieces: list[Piece]
    buffer: dtypes.Bytes
    ready_at: float
    """When the previous stage let go of it."""
    chunks: list[Chunk] = field(default_factory=list)
    used: int = 0

    def allocate(self, tensor: Tensor, start: int, stop: int) -> Chunk:
        size = _memory(tensor, stop - start)
        self.used += size
        return Chunk(tensor, start, stop, self.buffer[self.used - size : self.used])

    def release(self) -> dtypes.Bytes:
        """Give up the buffer and every view of it, so that the pool can free it."""
        buffer = self.buffer
        del self.buffer, self.chunks
        return buffer


class Schedule:
    """Chunk boundaries depend on the plan alone; the memory budget only affects the packing."""

    def __init__(self, plan: Plan, max_memory: int) -> None:
        self._leaves: dict[Tensor, list[Tensor]] = {}
        for tensor in plan.tensors:
            self._leaves.setdefault(tensor.root, []).append(tensor)
        self._with_memory: dict[Tensor, list[Tensor]] = {}
        largest = usual = everything = 0
        for root, leaves in self._leaves.items():
            self._with_memory[root] = _prune(root, leaves)
            root.chunk_length = root.chunk_length or _chunk_length(root, leaves, plan.chunk_size)
            need = self._need(root, min(root.size, root.chunk_length))
            largest, everything = max(largest, need), everything + need
            if dtypes.byte_count(root.data_type, root.chunk_length) <= plan.chunk_size:
                usual = max(usual, need)
        if largest > max_memory:
            raise SettingsError(
                f"--max-memory is {format_size(max_memory)}, but one chunk of this model needs "
                f"{format_size(largest)}. Give it at least {math.ceil(largest / MIB)}MiB."
            )
        # Buffers of one size are reused best. Only very long rows get larger ones.
        self._buffer_size = max(usual, min(everything, plan.chunk_size, max_memory))
        self.total = sum(root.nbytes for root in self._leaves)

    def chunk_length(self, tensor: Tensor) -> int:
        """Return the number of values in each of a tensor's chunks but the last."""
        return max(tensor.position(tensor.root.chunk_length), 1)

    def pieces(self, done: Container[tuple[Tensor, int]] = ()) -> Iterator[Piece]:
        """Yield, in plan order, the source chunks from which something is still to be made."""
        for root, leaves in self._leaves.items():
            length = root.chunk_length
            for start in range(0, root.size, length):
                if not done or any((leaf, leaf.position(start)) not in done for leaf in leaves):
                    yield Piece(root, start, min(start + length, root.size))

    def pack(self, done: Container[tuple[Tensor, int]]) -> list[tuple[list[Piece], int]]:
        """Return each batch's pieces and the size of its buffer."""
        batches: list[tuple[list[Piece], int]] = []
        room = 0
        for piece in self.pieces(done):
            need = self._need(piece.tensor, piece.stop - piece.start)
            if need > room:
                room = max(need, self._buffer_size)
                batches.append(([], room))
            batches[-1][0].append(piece)
            room -= need
        return batches

    def _need(self, root: Tensor, count: int) -> int:
        """Return the memory for a chunk and all that is made from it.

        Reserving it at once means that no later stage waits for a buffer that the source holds.
        """
        return sum(_memory(tensor, tensor.position(count)) for tensor in self._with_memory[root])


def _memory(tensor: Tensor, count: int) -> int:
    # A direct read from an unaligned offset spills into one more page.
    spare = PAGE if tensor.origin is not None else 0
    return round_up(dtypes.byte_count(tensor.data_type, count), PAGE) + spare


def heir(tensor: Tensor) -> Tensor | None:
    """Return the child that takes over a tensor's memory: the first one of the same type."""
    return next((child for child in tensor.children if not child.is_computed), None)


def _prune(root: Tensor, leaves: list[Tensor]) -> list[Tensor]:
    """Forget descendants that a later stage dropped, and return those that need memory."""
    if not root.children:
        return [root]
    alive = {tensor for leaf in leaves for tensor in leaf.lineage()}
    for tensor in alive:
        tensor.children = tuple(child for child in tensor.children if child in alive)
    return [tensor for tensor in alive if not tensor.parent or heir(tensor.parent) is not tensor]


def _chunk_length(root: Tensor, leaves: list[Tensor], chunk_size: int) -> int:
    target = chunk_size * 8 // dtypes.bits(root.data_type)
    if root.size <= target:
        return max(root.size, 1)
    family = [tensor for leaf in leaves for tensor in leaf.lineage()]
    groups = math.lcm(*(t.multiple for t in family), *(t.part.group for t in family if t.part))
    widths = [tensor.position(groups) * dtypes.bits(tensor.data_type) for tensor in family]
    whole_bytes, whole_pages = (
        groups * math.lcm(*(unit // math.gcd(unit, width) for width in widths))
        for unit in (8, 8 * PAGE)
    )
    # Direct writes need whole pages, but they are not worth chunks far above the target.
    step = whole_pages if whole_pages <= max(target, 8 * PAGE) else whole_bytes
    return max(target // step, 1) * step
