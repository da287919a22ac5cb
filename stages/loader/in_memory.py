"""Copy a ModelProto's graph, leaving the weights in the original."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto

from convert_large.pipeline import Chunk, ModelError, Tensor
from convert_large.pipeline.graph import wire
from convert_large.pipeline.graph.markers import Markers
from convert_large.pipeline.graph.place import Place
from convert_large.pipeline.numbers import dtypes
from convert_large.pipeline.plan import wrong_size

_MANY_VALUES = 256
_PLAIN_ATTRIBUTES = {
    AttributeProto.FLOAT, AttributeProto.INT, AttributeProto.STRING,
    AttributeProto.FLOATS, AttributeProto.INTS, AttributeProto.STRINGS,
}  # fmt: skip


class LastTensor:
    """protobuf can only copy out a whole tensor, so the copy is kept until the next is needed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent: dict[int, bytes] = {}

    def raw(self, proto: TensorProto) -> bytes:
        with self._lock:
            if id(proto) not in self._recent:
                self._recent.clear()
                self._recent[id(proto)] = Place(proto, "").read() or b""
            return self._recent[id(proto)]


@dataclass(frozen=True, eq=False)
class InMemory:
    """Values in the caller's ModelProto."""

    proto: TensorProto
    cache: LastTensor
    file = None

    @classmethod
    def read(cls, opened: None, chunks: Iterable[tuple[Self, Chunk]]) -> None:
        for origin, chunk in chunks:
            raw = origin.cache.raw(origin.proto)
            if len(raw) != chunk.tensor.nbytes:
                raise ModelError(f"tensor {chunk.tensor.name!r} changed during the conversion.")
            chunk.data[:] = np.frombuffer(raw, np.uint8, chunk.nbytes, chunk.byte_start)


class MemoryModel:
    def __init__(self, original: ModelProto) -> None:
        self._tensors = Markers[TensorProto]()
        self._cache = LastTensor()
        self.model = ModelProto()
        self._copy(original, self.model)

    def locate(self, tensor: Tensor) -> InMemory | None:
        original = self._tensors.find(tensor.place.proto.raw_data)
        if original is None:
            return None
        if (size := len(self._cache.raw(original))) != tensor.nbytes:
            raise wrong_size(tensor, size)
        return InMemory(original, self._cache)

    def _copy(self, source: Message, target: Message) -> None:
        if not _may_hold_weights(source):
            target.CopyFrom(source)
            return
        target.SetInParent()
        for field in source.DESCRIPTOR.fields:
            if isinstance(source, TensorProto) and field.name in dtypes.DATA_FIELDS:
                continue
            value, copy = getattr(source, field.name), getattr(target, field.name)
            is_repeated = hasattr(value, "extend")  # protobuf has changed how a field says so.
            if is_repeated and field.number in wire.nested_fields(source.DESCRIPTOR):
                for item in value:
                    self._copy(item, copy.add())
            elif is_repeated:
                copy.extend(value)
            elif source.HasField(field.name) and field.message_type:
                self._copy(value, copy)
            elif source.HasField(field.name):
                setattr(target, field.name, value)
        target.MergeFromString(_encode(UnknownFieldSet(source)))
        if isinstance(source, TensorProto):
            target.raw_data = self._tensors.add(source)  # type: ignore[attr-defined]


def _may_hold_weights(message: Message) -> bool:
    if isinstance(message, TensorProto):
        if message.data_type not in dtypes.NUMERIC_TYPES:
            return False
        # `set_external_data` marks a tensor but leaves its values there until the model is saved.
        if message.data_location == TensorProto.EXTERNAL:
            return message.HasField("raw_data") and bool(message.raw_data)
        return math.prod(message.dims) > _MANY_VALUES
    if isinstance(message, NodeProto):
        return any(map(_may_hold_weights, message.attribute))
    if isinstance(message, AttributeProto):
        return message.type not in _PLAIN_ATTRIBUTES
    return bool(wire.nested_fields(message.DESCRIPTOR))


def _encode(unknown: Any) -> bytes:
    return b"".join(wire.encode(f.field_number, f.wire_type, _data(f.data)) for f in unknown)


def _data(data: Any) -> int | bytes:
    return data if isinstance(data, int | bytes) else _encode(data)
