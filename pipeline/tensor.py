"""A tensor as the plan knows it: everything but its values."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from convert_large.pipeline.graph.place import Place
from convert_large.pipeline.numbers import dtypes

if TYPE_CHECKING:
    from convert_large.pipeline.stage import Stage


class Address(NamedTuple):
    """Where a tensor or a chunk lies in the output."""

    file: str
    offset: int


class Part(NamedTuple):
    """How a tensor is made from one of another size, as scales are from a weight."""

    label: str
    """Tells the stage's chunk half what to put there."""
    group: int
    per_group: int
    """It has this many values for each `group` of its parent's, or fewer for the last."""


@dataclass(eq=False, slots=True, repr=False)
class Tensor:
    """One numeric tensor at one place in the graph.

    A stage that edits the graph replaces each tensor by its `children`, so every stage's chunk
    half sees the tensors as its plan half saw them.
    """

    place: Place
    data_type: int
    shape: tuple[int, ...]
    held: bytes | None = None
    """The source's values, if the graph holds them."""
    origin: Hashable = None
    """Where the source finds the values otherwise. Equal origins mean tied weights."""
    address: Address | None = None
    ties: tuple[Tensor, ...] = ()
    """Tensors that share this one's bytes in the output, and so are not streamed."""
    seen_by: tuple[tuple[Stage, str], ...] = ()
    """The stages that process it, each with its treatment."""
    parent: Tensor | None = None
    children: tuple[Tensor, ...] = ()
    made_by: Stage | None = None
    part: Part | None = None
    inherits_findings: bool = True
    """The parts of one tensor are reported as one, so only the first does."""
    multiple: int = 1
    """Chunks hold a multiple of this many values."""
    chunk_length: int = 0
    """For a source tensor: the values in each chunk, once the plan is complete."""
    size: int = field(init=False)
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.size = math.prod(self.shape)
        self.nbytes = dtypes.byte_count(self.data_type, self.size)

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.dtype}, {self.shape})"

    @property
    def name(self) -> str:
        return self.place.name

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtypes.numpy_dtype(self.data_type)

    @property
    def is_weight(self) -> bool:
        """Whether it holds learned floats, rather than a shape, a formula constant or a scalar."""
        if self.data_type not in dtypes.FLOAT_TYPES or self.place.formula:
            return False
        # A lone value is an epsilon, a factor or a mask's filling, unless it is a layer's bias.
        return self.size > 1 or (self.place.is_initializer and len(self.shape) == 1)

    @property
    def is_computed(self) -> bool:
        """Whether the stage that made it must supply its values, rather than pass its parent's."""
        return self.parent is not None and bool(
            self.part or self.parent.data_type != self.data_type
        )

    @property
    def source_name(self) -> str:
        """Its name or, for a part, that of the whole."""
        return next(
            (t.parent.source_name for t in self.lineage() if t.part and t.parent), self.name
        )

    def position(self, root_position: int) -> int:
        """Return how many of its values come from that many of the source tensor's."""
        if self.parent is None:
            return root_position
        position = self.parent.position(root_position)
        if self.part:
            return min(-(-position // self.part.group) * self.part.per_group, self.size)
        return position

    def is_seen_by(self, stage: Stage) -> bool:
        return any(by is stage for by, _ in self.seen_by)

    def lineage(self) -> Iterator[Tensor]:
        """Yield this tensor and its ancestors, back to the source's."""
        tensor: Tensor | None = self
        while tensor:
            yield tensor
            tensor = tensor.parent

    @property
    def root(self) -> Tensor:
        return self.parent.root if self.parent else self

    def recipe(self) -> tuple[tuple[object, ...], ...]:
        """Return all that happens to the values. Equal origins and recipes give equal bytes."""
        return tuple((t.data_type, t.part, *(how for _, how in t.seen_by)) for t in self.lineage())
