"""The plan: a model's graph without its weights, and what is to become of each tensor."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import numpy.typing as npt
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto

from convert_large.pipeline.errors import ModelError, StageError
from convert_large.pipeline.graph.place import Place
from convert_large.pipeline.graph.replacing import Replacement, replace_constants
from convert_large.pipeline.graph.uses import mark_uses
from convert_large.pipeline.graph.walk import Walk
from convert_large.pipeline.numbers import dtypes
from convert_large.pipeline.numbers.casts import widened
from convert_large.pipeline.numbers.sizes import KIB, MIB
from convert_large.pipeline.report import Finding
from convert_large.pipeline.tensor import Derivation, Part, Tensor

CHUNK_SIZE = 8 * MIB
MAX_READ_SIZE = 64 * KIB
_SAMPLED_AT_ONCE = 2**20  # Values.
_HANDLE = "convert_large.handle"


class Plan:
    """What the stages' plan halves build, in order, before any weight is read."""

    def __init__(self, model: ModelProto | None = None, name: str = "model") -> None:
        self.model = ModelProto()
        self.name = name
        """The stem of the output's file names."""
        self.tensors: list[Tensor] = []
        """The numeric tensors to stream, in graph order."""
        self.chunk_size = CHUNK_SIZE
        self.source_files: dict[Any, int] = {}
        """The size of each file that the source reads, by path or URL."""
        self.shards: dict[str, int] = {}
        """The size of each data file, by name."""
        self.notices: list[str] = []
        """Things that the user should know, which do not stop the conversion."""
        self.findings: list[Finding] = []
        """What planning alone has to report, such as tensors that a stage skips."""
        self.fetch: Callable[[list[tuple[Tensor, range]]], list[dtypes.Array]] | None = None
        self.walk = Walk(self.model)
        """The index from which `tensors` were found. It is dropped once the plan is made."""
        self._handles: list[tuple[Tensor, Part | None, int]] = []
        """During an edit: the parent, the part and its number, of each tensor that has a handle."""
        self._parts: Counter[Tensor] = Counter()
        self._replacements: dict[Tensor, Replacement] = {}
        if model is not None:
            self.load(model, name)

    def load(
        self,
        model: ModelProto,
        name: str = "model",
        locate: Callable[[Tensor], Hashable] = lambda tensor: None,
    ) -> None:
        """Adopt a source's model, which the stages will edit.

        The source must supply the values of each tensor that has none in the graph. `locate` may
        return where they are, and is asked before the graph's own values are looked at.
        """
        self.model, self.name = model, name
        self.tensors = []
        for tensor in self._describe():
            tensor.origin = locate(tensor)
            if tensor.origin is None:
                tensor.origin = _values_in_graph(tensor)
            else:
                tensor.place.clear()
            self.tensors.append(tensor)

    def read(self, tensor: Tensor) -> dtypes.Array:
        """Return the source's values for a small constant or a shape, as a flat array."""
        root = tensor.root
        if root.nbytes > MAX_READ_SIZE and not root.place.inline:
            raise StageError(
                f"tensor {tensor.name!r} is larger than 64 KiB, so it cannot be read for planning."
            )
        return self._read([(root, range(root.size))])[0]

    def sample(self, wanted: Iterable[tuple[Place, range]]) -> Iterator[dtypes.Array]:
        """During an edit: yield runs of some float constants' values in the source, as float32."""
        group, room = [], _SAMPLED_AT_ONCE
        for place, span in wanted:
            tensor = self.tensor_at(place) or Tensor(place, *place.describe(), place.read() or b"")
            root = tensor.root  # A part has another size than its whole.
            group.append(
                (root, span if span.stop <= root.size else range(min(len(span), root.size)))
            )
            if (room := room - len(span) - KIB) < 0:
                yield from map(widened, self._read(group))
                group, room = [], _SAMPLED_AT_ONCE
        yield from map(widened, self._read(group))

    def tensor_at(self, place: Place) -> Tensor | None:
        """Return the tensor whose values a place is to get, during an edit of the graph."""
        return None if (handle := _handle(place)) is None else self._handles[handle][0]

    def retype(self, tensor: Tensor | Place, dtype: npt.DTypeLike) -> None:
        """Give a tensor another type, which the stage's chunk half must then return.

        The nodes that use it are the stage's to adapt.
        """
        place = tensor.place if isinstance(tensor, Tensor) else tensor
        proto, floats = place.proto, place.floats
        if floats is not None:
            if not floats.name.startswith("value_float"):
                raise StageError(
                    f"{tensor.name!r} is a function's float attribute: it has no type."
                )
            proto.dims[:] = place.describe()[1]
            floats.name, floats.type = "value", AttributeProto.TENSOR
            floats.ClearField("f")
            floats.ClearField("floats")
        for field, _ in proto.ListFields():
            if field.name in dtypes.DATA_FIELDS:
                proto.ClearField(field.name)
        proto.data_type = dtypes.data_type_of(dtype)

    def derive(self, tensor: Tensor, name: str, dtype: npt.DTypeLike, shape: Sequence[int]) -> str:
        """Add a constant beside an operand, which the stage's `process` makes from its values."""
        proto = TensorProto(name=name, data_type=dtypes.data_type_of(dtype), dims=shape)
        groups = math.gcd(tensor.size, size := math.prod(shape)) or 1
        self.mark_part(proto, tensor, Part(name, tensor.size // groups or 1, size // groups or 1))
        tensors, nodes = self._replacement(tensor)
        self._replacements[tensor] = [*tensors, proto], nodes
        return name

    def replace(self, tensor: Tensor, *nodes: NodeProto) -> None:
        """Remove an operand, and let nodes that read only constants make the value of its name."""
        self._replacements[tensor] = self._replacement(tensor)[0], nodes

    def mark_part(self, proto: TensorProto, whole: Tensor, part: Part) -> None:
        """Declare that `process` fills an empty tensor, which the caller puts into the graph."""
        proto.external_data.add(key=_HANDLE, value=str(len(self._handles)))
        self._handles.append((whole, part, self._parts[whole]))
        self._parts[whole] += 1

    def merge_ties(self, can_share: Callable[[Tensor], bool]) -> None:
        """Keep only the first of the tensors that come from the same bytes and end as the same."""
        stored: dict[Hashable, list[Tensor]] = {}
        for tensor in filter(can_share, self.tensors):
            stored.setdefault(tensor.stored_at or tensor, []).append(tensor)
        merged = set()
        for tensors in (tensors for tensors in stored.values() if len(tensors) > 1):
            firsts: dict[Hashable, Tensor] = {}
            for tensor in tensors:
                recipe = tuple((t.data_type, t.part, t.treatments) for t in tensor.lineage())
                if (first := firsts.setdefault(recipe, tensor)) is not tensor:
                    first.ties += (tensor,)
                    merged.add(tensor)
        self.tensors = [tensor for tensor in self.tensors if tensor not in merged]

    @contextmanager
    def editing(self, stage: int, computed_from: set[Tensor]) -> Iterator[None]:
        """Let a stage edit `model`, find the tensors again, and note those that it must process.

        protobuf copies a message when it moves, so each tensor carries a handle meanwhile. It
        survives moving, renaming and duplicating.
        """
        self._handles = [(tensor, None, 0) for tensor in self.tensors]
        for index, tensor in enumerate(self.tensors):
            tensor.place.proto.external_data.add(key=_HANDLE, value=str(index))
        made_twice = self.walk.made_twice
        yield
        if found := self._replacements:
            replace_constants(self.model, lambda place: found.get(self.tensor_at(place)))  # type: ignore[arg-type]
        self.tensors = list(self._describe())
        for name in sorted(self.walk.made_twice - made_twice):
            raise StageError(f"the edited graph makes {name!r} twice. See plan.replace.")
        for tensor in self.tensors:
            tensor.origin = origin = self._origin_after_edit(tensor, stage)
            if type(origin) is Derivation and origin.is_computed:
                computed_from.add(origin.parent)
        self._handles, self._parts, self._replacements = [], Counter(), {}

    def end_planning(self) -> None:
        self.fetch, self.walk = None, Walk(ModelProto())
        self.notices[:] = dict.fromkeys(self.notices)  # Stages share options.

    def _read(self, runs: list[tuple[Tensor, range]]) -> list[dtypes.Array]:
        stored = [run for run in runs if type(run[0].origin) is not bytes]
        if stored and self.fetch is None:
            raise StageError(f"tensor {stored[0][0].name!r} has no values, and there is no source.")
        fetched = iter(self.fetch(stored) if stored and self.fetch else ())
        return [
            np.frombuffer(tensor.origin, tensor.dtype)[span.start : span.stop].copy()
            if type(tensor.origin) is bytes
            else next(fetched)
            for tensor, span in runs
        ]

    def _replacement(self, tensor: Tensor) -> Replacement:
        if not tensor.is_operand:
            raise StageError(f"{tensor.name!r} is no operand, so nothing can stand in for it.")
        return self._replacements.get(tensor, ([], None))

    def _origin_after_edit(self, tensor: Tensor, stage: int) -> bytes | Derivation:
        place, handle = tensor.place, _handle(tensor.place)
        parent, part, number = (None, None, 0) if handle is None else self._handles[handle]
        if place.floats is not None:
            place.floats.ClearField("t")
            place.proto = place.floats.t
        else:
            place.proto.ClearField("external_data")
        raw, is_retyped = _values_in_graph(tensor), parent and parent.data_type != tensor.data_type
        if raw is not None and (parent is None or is_retyped or raw != parent.root.origin):
            return raw  # The stage supplied the values itself.
        if parent is None or not _follows(tensor, parent, part):
            raise StageError(f"the edit left tensor {tensor.name!r} without values for its shape.")
        return Derivation(parent, stage, bool(part or is_retyped), part, number)

    def _describe(self) -> Iterator[Tensor]:
        walk = self.walk = Walk(self.model)
        try:
            mark_uses(walk)
        except RecursionError:
            raise ModelError("the model's functions call each other too deeply.") from None
        for place, _ in walk.places:
            data_type, shape = place.describe()
            if data_type != TensorProto.STRING:
                yield Tensor(place, data_type, shape)
            elif place.proto.data_location == TensorProto.EXTERNAL:
                raise place.error("holds strings, which cannot be stored in a data file")


def _values_in_graph(tensor: Tensor) -> bytes | None:
    raw = tensor.place.read()
    if raw is None:
        return None if tensor.size else b""
    if len(raw) != tensor.nbytes:
        raise wrong_size(tensor, len(raw))
    return raw


def wrong_size(tensor: Tensor, stored: int) -> ModelError:
    return tensor.place.error(
        f"has {stored:,} bytes of data, but its type and shape {list(tensor.shape)} "
        f"need {tensor.nbytes:,}"
    )


def _follows(tensor: Tensor, parent: Tensor, part: Part | None) -> bool:
    """Say whether each chunk of the parent gives a chunk of the tensor."""
    if part is None:
        return tensor.size == parent.size
    groups = -(-parent.size // part.group)
    return parent.size == parent.root.size and groups == -(-tensor.size // part.per_group)


def _handle(place: Place) -> int | None:
    entries = place.proto.external_data  # The handle is the last, and indexing is quickest.
    return int(entry.value) if entries and (entry := entries[-1]).key == _HANDLE else None
