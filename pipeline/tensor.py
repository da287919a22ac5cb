"""A tensor as the plan knows it: everything but its values."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from convert_large.pipeline.graph.place import Place
from convert_large.pipeline.numbers import dtypes


class Address(NamedTuple):
    """Where a tensor or a chunk lies in the output."""

    file: str
    offset: int


class Part(NamedTuple):
    """How a tensor is made from one of another size, as scales are from a weight."""

    label: Hashable
    """Tells the stage's `process` what to put there."""
    group: int
    per_group: int
    """It has this many values for each `group` of its parent's, or fewer for the last."""
    lines: int = 1
    """Above 1, it is a matrix of so many rows, and each chunk makes a band of its columns."""


class Derivation(NamedTuple):
    """An edit of the graph replaces every tensor, so each stage sees them as it planned them."""

    parent: Tensor
    stage: int
    """The position in the pipeline of the stage that made the edit."""
    is_computed: bool
    """Whether that stage supplies new values, rather than passing on the parent's."""
    part: Part | None = None
    part_number: int = 0


@dataclass(eq=False, slots=True, repr=False)
class Tensor:
    """One numeric tensor at one place in the graph."""

    place: Place
    data_type: int
    shape: tuple[int, ...]
    origin: bytes | Derivation | Hashable = None
    """Its values, if the graph holds them; another tensor; or a key that only the source reads."""
    treatments: tuple[tuple[int, str], ...] = ()
    """The position of each stage that processes it, and what that does to it."""
    multiple: int = 1
    """Chunks hold a multiple of this many values."""
    address: Address | None = None
    ties: tuple[Tensor, ...] = ()
    """Tensors that share its address, and so are not streamed."""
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
    def is_operand(self) -> bool:
        """Whether nodes read it by its name, as a dense initializer or a Constant."""
        return self.place.is_operand

    @property
    def root(self) -> Tensor:
        return self.origin.parent.root if type(self.origin) is Derivation else self

    @property
    def part(self) -> Part | None:
        return self.origin.part if type(self.origin) is Derivation else None

    @property
    def stored_at(self) -> Hashable:
        """The source's key for its values, if there is one. Tied weights have the same."""
        return None if type(origin := self.root.origin) is bytes else origin

    @property
    def source_name(self) -> str:
        """Its name or, for a part, that of the whole."""
        wholes = [step.parent for step in self.derivations() if step.part]
        return wholes[-1].name if wholes else self.name

    def derivations(self) -> list[Derivation]:
        """Return the steps that lead back to the source's tensor."""
        origin = self.origin
        return [origin, *origin.parent.derivations()] if type(origin) is Derivation else []

    def lineage(self) -> list[Tensor]:
        """Return this tensor and its ancestors, back to the source's."""
        return [self, *self.origin.parent.lineage()] if type(self.origin) is Derivation else [self]

    def position(self, root_position: int) -> int:
        """Return how many of its values come from that many of the source tensor's."""
        if type(self.origin) is not Derivation:
            return root_position
        position = self.origin.parent.position(root_position)
        if part := self.origin.part:
            return min(-(-position // part.group) * part.per_group, self.size)
        return position
