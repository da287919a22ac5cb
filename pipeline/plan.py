"""The plan: a model's graph without its weights, and what is to become of each tensor."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
from onnx import AttributeProto, ModelProto, TensorProto

from convert_large.pipeline.errors import ModelError, StageError
from convert_large.pipeline.graph.place import Place
from convert_large.pipeline.graph.uses import mark_uses
from convert_large.pipeline.graph.walk import Walk
from convert_large.pipeline.numbers import dtypes
from convert_large.pipeline.numbers.sizes import KIB, MIB
from convert_large.pipeline.report import Finding
from convert_large.pipeline.tensor import Part, Tensor

if TYPE_CHECKING:
    from convert_large.pipeline.stage import Stage

CHUNK_SIZE = 8 * MIB
MAX_READ_SIZE = 64 * KIB
_HANDLE, _PART = "convert_large.handle", "convert_large.part"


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
        self.fetch: Callable[[Tensor], dtypes.Array] | None = None
        self.walk = Walk(self.model)
        """The index from which `tensors` were found. It is dropped once the plan is made."""
        self._before: list[Tensor] = []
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
                tensor.held = _held_values(tensor)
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
        if root.held is not None:
            return np.frombuffer(root.held, root.dtype).copy()
        if self.fetch is None:
            raise StageError(f"tensor {tensor.name!r} has no values, and there is no source.")
        return self.fetch(root)

    def tensor_at(self, place: Place) -> Tensor | None:
        """Return the tensor whose values a place is to get, during an edit of the graph."""
        index = _entry(place, _HANDLE)
        return self._before[int(index)] if index else None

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
        for field in dtypes.DATA_FIELDS:
            proto.ClearField(field)
        proto.data_type = dtypes.data_type_of(dtype)

    def derive(self, proto: TensorProto, whole: Place, part: Part) -> None:
        """Declare that the stage's chunk half fills a new, empty tensor from another's values."""
        proto.external_data.add(key=_HANDLE, value=_entry(whole, _HANDLE))
        proto.external_data.add(key=_PART, value=json.dumps(part))

    @contextmanager
    def edited_by(self, stage: Stage) -> Iterator[None]:
        """Let a stage edit `model` as ordinary ONNX, then find the tensors in it again.

        protobuf copies a message when it moves, so each tensor carries a handle meanwhile. It
        survives moving, renaming and duplicating.
        """
        self._before = list(self.tensors)
        for index, tensor in enumerate(self._before):
            tensor.place.proto.external_data.add(key=_HANDLE, value=str(index))
        yield
        self.tensors = []
        for tensor in self._describe():
            parent = self.tensor_at(tensor.place)
            part = _entry(tensor.place, _PART)
            tensor.part = Part(*json.loads(part)) if part else None
            _remove_handle(tensor.place)
            held = _held_values(tensor)
            unchanged = parent and (held, tensor.data_type) == (parent.root.held, parent.data_type)
            if held is not None and not unchanged:
                tensor.held = held  # The stage supplied the values itself.
            elif parent is None or not _follows(tensor, parent):
                raise StageError(
                    f"stage {stage.name} left tensor {tensor.name!r} without values for its shape."
                )
            else:
                tensor.parent, tensor.made_by = parent, stage
                tensor.inherits_findings = not (
                    tensor.part and any(c.part for c in parent.children)
                )
                parent.children += (tensor,)
            self.tensors.append(tensor)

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


def _held_values(tensor: Tensor) -> bytes | None:
    held = tensor.place.read()
    if held is None:
        return None if tensor.size else b""
    if len(held) != tensor.nbytes:
        raise wrong_size(tensor, len(held))
    return held


def wrong_size(tensor: Tensor, stored: int) -> ModelError:
    return tensor.place.error(
        f"has {stored:,} bytes of data, but its type and shape {list(tensor.shape)} "
        f"need {tensor.nbytes:,}"
    )


def _follows(tensor: Tensor, parent: Tensor) -> bool:
    """Say whether each chunk of the parent gives a chunk of the tensor."""
    if tensor.part is None:
        return tensor.size == parent.size
    groups = -(-parent.size // tensor.part.group)
    return parent.size == parent.root.size and groups == -(-tensor.size // tensor.part.per_group)


def _entry(place: Place, key: str) -> str:
    for entry in place.proto.external_data[:]:  # protobuf slices quicker than it iterates.
        if entry.key == key:
            return entry.value
    return ""


def _remove_handle(place: Place) -> None:
    if place.floats is not None:
        place.floats.ClearField("t")
        place.proto = place.floats.t
    else:
        place.proto.ClearField("external_data")
