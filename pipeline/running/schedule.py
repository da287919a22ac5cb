"""Cut the plan's tensors into chunks, and pack the chunks into groups that fill a buffer."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from convert_large.pipeline.chunk import Chunk
from convert_large.pipeline.errors import SettingsError
from convert_large.pipeline.numbers import dtypes
from convert_large.pipeline.numbers.sizes import MIB, PAGE, format_size, round_up
from convert_large.pipeline.plan import Plan
from convert_large.pipeline.tensor import Derivation, Tensor

ChunkKey = tuple[Tensor, int]
"""One of the plan's tensors, and the start of a chunk of it."""


class ChunkRange(NamedTuple):
    """A chunk of a source tensor that has no memory yet."""

    tensor: Tensor
    start: int
    stop: int
    nbytes: int
    is_joined: bool = False
    """Whether it is not read, but put together from the bands that a stage made."""


@dataclass(eq=False)
class ChunkGroup:
    """What moves through the queues: one large chunk or many small ones, in one buffer."""

    ranges: list[ChunkRange]
    buffer_size: int
    number: int
    buffer: dtypes.Bytes = field(init=False)
    ready_at: float = 0
    """When the previous stage let go of it."""
    chunks: list[Chunk] = field(default_factory=list)
    used: int = 0

    def allocate(self, tensor: Tensor, start: int, stop: int) -> Chunk:
        begin = self.used
        self.used += _memory(tensor, stop - start)
        return Chunk(tensor, start, stop, self.buffer[begin : self.used])

    def release(self) -> dtypes.Bytes:
        """Give up the buffer and every view of it, so that the pool can free it."""
        buffer = self.buffer
        del self.buffer, self.chunks
        return buffer


class Schedule:
    """Chunk boundaries depend on the plan alone; the memory budget only affects the packing."""

    def __init__(self, plan: Plan, max_memory: int, lengths: Mapping[Tensor, int]) -> None:
        """A share of a larger plan gets that plan's `lengths`."""
        self.lengths = dict(lengths)
        """For each source tensor, the values in each of its chunks but the last."""
        self.children: dict[Tensor, list[tuple[Tensor, Derivation]]] = {}
        """The tensors that an edit of the graph put in each one's place."""
        self.banded: dict[Tensor, int] = {}
        """The tensors that are made in several bands, each with the position of its stage."""
        self._joined_lengths: dict[Tensor, int] = {}
        self._leaves: dict[Tensor, list[Tensor]] = defaultdict(list)
        self._with_memory: dict[Tensor, list[Tensor]] = {}
        self._trace_families(plan.tensors)
        largest = usual = everything = 0
        for root, leaves in self._leaves.items():
            length = self.lengths.get(root) or _chunk_length(root, leaves, plan.chunk_size)
            self.lengths[root], need = length, self._need(root, min(root.size, length))
            for tensor in self._with_memory[root] if length < root.size else ():
                if type(step := tensor.origin) is Derivation and step.part and step.part.lines > 1:
                    self.banded[tensor] = step.stage
                    largest = max(largest, self._cut_joined(tensor, plan.chunk_size))
            largest, everything = max(largest, need), everything + need
            if need > usual and dtypes.byte_count(root.data_type, length) <= plan.chunk_size:
                usual = need
        if largest > max_memory:
            raise SettingsError(
                f"`max_memory` is {format_size(max_memory)}, but one chunk of this model needs "
                f"{format_size(largest)}. Give it at least {math.ceil(largest / MIB)}MiB."
            )
        # Buffers of one size are reused best. Only very long rows get larger ones.
        self._buffer_size = max(usual, min(everything, plan.chunk_size, max_memory))
        self.total = sum(root.nbytes for root in self._leaves)

    def chunk_length(self, tensor: Tensor) -> int:
        return self._joined_lengths.get(tensor) or max(
            tensor.position(self.lengths[tensor.root]), 1
        )

    def ranges(self, done: Container[ChunkKey]) -> Iterator[ChunkRange]:
        """Yield, in plan order, the source chunks from which something is still to be made."""
        for root, leaves in self._leaves.items():
            length, banded = self.lengths[root], self._banded_of(root)
            joined = [chunk for tensor in banded for chunk in self._joined_ranges(tensor, done)]
            plain = (
                [leaf for leaf in leaves if leaf not in self._joined_lengths] if banded else leaves
            )
            for start in range(0, root.size, length):
                # Each joined chunk needs every band.
                if joined or not done or any((t, t.position(start)) not in done for t in plain):
                    count = min(length, root.size - start)
                    nbytes = dtypes.byte_count(root.data_type, count)
                    yield ChunkRange(root, start, start + count, nbytes)
            yield from joined

    def pack(self, done: Container[ChunkKey]) -> list[ChunkGroup]:
        groups: list[ChunkGroup] = []
        room = 0
        for chunk in self.ranges(done):
            need = self._need(chunk.tensor, chunk.stop - chunk.start, chunk.is_joined)
            if need > room:
                room = max(need, self._buffer_size)
                groups.append(ChunkGroup([], room, len(groups)))
            groups[-1].ranges.append(chunk)
            room -= need
        return groups

    def _trace_families(self, leaves: list[Tensor]) -> None:
        """The first child that is not computed takes over its parent's memory."""
        linked: set[Tensor] = set()
        for leaf in leaves:
            self._leaves[root := leaf.root].append(leaf)
            with_memory, tensor = self._with_memory.setdefault(root, [root]), leaf
            while type(step := tensor.origin) is Derivation and tensor not in linked:
                linked.add(tensor)
                siblings = self.children.setdefault(step.parent, [])
                if step.is_computed or not all(other.is_computed for _, other in siblings):
                    with_memory.append(tensor)
                siblings.append((tensor, step))
                if step.part:
                    siblings.sort(key=lambda child: child[1].part_number)
                tensor = step.parent

    def _banded_of(self, root: Tensor) -> list[Tensor]:
        return (
            list(filter(self.banded.__contains__, self._with_memory[root])) if self.banded else []
        )

    def _made_from(self, tensor: Tensor, among: list[Tensor]) -> list[Tensor]:
        return [other for other in among if tensor in other.lineage()]

    def _cut_joined(self, tensor: Tensor, chunk_size: int) -> int:
        """Give its chunks whole pages, whatever its bands have. Return the memory for one."""
        leaves = self._made_from(tensor, self._leaves[tensor.root])
        family = {t for leaf in leaves for t in self._made_from(tensor, leaf.lineage())}
        if any(t.part for t in family - {tensor}):
            raise SettingsError(f"{tensor.source_name!r} cannot be taken apart after it is turned.")
        step = math.lcm(PAGE, *(t.multiple for t in family))
        length = max(chunk_size // 2 // tensor.dtype.itemsize // step, 1) * step
        self._joined_lengths |= dict.fromkeys(family, length)
        return self._need(tensor, min(length, tensor.size), is_joined=True)

    def _joined_ranges(self, tensor: Tensor, done: Container[ChunkKey]) -> Iterator[ChunkRange]:
        leaves, length = (
            self._made_from(tensor, self._leaves[tensor.root]),
            self.chunk_length(tensor),
        )
        for start in range(0, tensor.size, length):
            if any((leaf, start) not in done for leaf in leaves):
                yield ChunkRange(tensor, start, min(start + length, tensor.size), 0, is_joined=True)

    def _need(self, root: Tensor, count: int, is_joined: bool = False) -> int:
        """Return the memory for a chunk and all that is made from it.

        Reserving it at once means that no later stage waits for a buffer that the source holds.
        """
        if is_joined:
            return sum(
                _memory(t, count) for t in self._made_from(root, self._with_memory[root.root])
            )
        return sum([_memory(tensor, tensor.position(count)) for tensor in self._with_memory[root]])


def _memory(tensor: Tensor, count: int) -> int:
    # A direct read from an unaligned offset spills into one more page.
    spare = 0 if tensor.origin is None or type(tensor.origin) in (bytes, Derivation) else PAGE
    return round_up(dtypes.byte_count(tensor.data_type, count), PAGE) + spare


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
