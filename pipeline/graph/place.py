"""A place in a model that holds a tensor, and bit-exact access to the values stored there."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from onnx import AttributeProto, TensorProto

from convert_large.pipeline.errors import ModelError
from convert_large.pipeline.numbers import dtypes

_MAX_VALUES = 2**63 - 1
# The wire tags of AttributeProto's `f` and `floats`: a field number and "four bytes follow".
_F_TAG, _FLOATS_TAG = 2 << 3 | 5, 7 << 3 | 5


@dataclass(frozen=True, slots=True)
class Role:
    """What a constant is for, as far as that says which of its values may change."""

    use: str
    """The use that allows the least, in words."""
    is_weight: bool = False
    mask_below: float = -math.inf
    mask_above: float = math.inf
    """From these bounds on, its values only stand for infinity."""

    def masks(self, values: dtypes.Array) -> dtypes.Array:
        return (values <= self.mask_below) | (values >= self.mask_above)

    def __and__(self, other: Role) -> Role:
        """Return the role of a constant that has both."""
        stricter = min(self, other, key=lambda r: (r.is_weight, r.mask_below, -r.mask_above))
        return Role(
            stricter.use,
            self.is_weight and other.is_weight,
            min(self.mask_below, other.mask_below),
            max(self.mask_above, other.mask_above),
        )


@dataclass(eq=False, slots=True)
class Place:
    """Tensors are identified by place, since their names repeat or are empty."""

    proto: TensorProto
    name: str
    """The name by which nodes refer to it."""
    is_initializer: bool = False
    is_operand: bool = False
    is_sparse: bool = False
    """Whether it holds only the stored values of a sparse tensor."""
    inline: bool = False
    """Whether runtimes need the values inside the .onnx file."""
    formula: str = ""
    """The use that makes it part of a formula or a shape, such as "Pow input 0"."""
    floats: AttributeProto | None = None
    """A Constant's `value_float(s)`, which holds the values; `proto` then stays empty."""
    role: Role | None = None
    """Set by the stages that go by it."""

    def __post_init__(self) -> None:
        # protobuf hands out bytes for a string field that is not valid UTF-8.
        if isinstance(name := self.name, bytes):
            self.name = name.decode(errors="backslashreplace")

    @classmethod
    def of_floats(cls, attribute: AttributeProto, name: str) -> Place:
        return cls(attribute.t, name, inline=True, floats=attribute)

    def describe(self) -> tuple[int, tuple[int, ...]]:
        """Return the element type and the shape, refusing impossible ones."""
        if self.floats is not None:
            scalar = self.floats.type == AttributeProto.FLOAT
            return TensorProto.FLOAT, () if scalar else (len(self.floats.floats),)
        data_type, shape = self.proto.data_type, tuple(self.proto.dims[:])
        if data_type not in dtypes.NUMERIC_TYPES and data_type != TensorProto.STRING:
            raise self.error(f"has the unknown element type {data_type}; a newer onnx may know it")
        if len(shape) > 64 or min((0, *shape)) < 0 or math.prod(shape) > _MAX_VALUES:
            raise self.error(f"has the impossible shape {list(shape[:65])}")
        if self.proto.HasField("segment"):
            raise self.error("is stored in segments, which no runtime reads")
        return data_type, shape

    def read(self) -> bytes | None:
        """Return the raw bytes of the values that the graph itself holds, if it holds any."""
        if self.floats is not None:
            if self.floats.type == AttributeProto.FLOAT:
                return _encoding(self.floats, "f")[1:] or bytes(4)
            records = np.frombuffer(_encoding(self.floats, "floats"), np.uint8)
            return records.reshape(-1, 5)[:, 1:].tobytes()
        if raw := self.proto.raw_data:
            return raw
        field = dtypes.typed_field(self.proto.data_type)
        if not (entries := getattr(self.proto, field)):
            return None
        if field in dtypes.VARINT_FIELDS:
            array = np.array(entries, field.removesuffix("_data"))
            return dtypes.pack_entries(array, self.proto.data_type).tobytes()
        return _encoding(self.proto, field)[-len(entries) * (4 if field == "float_data" else 8) :]

    def write(self, raw: bytes) -> None:
        """Store values in the graph itself."""
        if self.floats is None:
            self.clear()
            self.proto.raw_data = raw
            return
        scalar = self.floats.type == AttributeProto.FLOAT
        records = np.full((len(raw) // 4, 5), _F_TAG if scalar else _FLOATS_TAG, np.uint8)
        records[:, 1:] = np.frombuffer(raw, np.uint8).reshape(-1, 4)
        self.floats.ClearField("floats")
        self.floats.MergeFromString(records.tobytes())

    def keeps_size_when_written(self, current: bytes) -> bool:
        """Say whether `write` leaves the graph as long as it is. There are many ways to spell."""
        message = self.proto if self.floats is None else self.floats
        (copy := type(message)()).CopyFrom(message)  # type: ignore[arg-type]
        trial = Place(copy, "") if isinstance(copy, TensorProto) else Place.of_floats(copy, "")
        trial.write(current)
        return copy.ByteSize() == message.ByteSize()

    def refer_to(self, location: str, offset: int, length: int) -> None:
        """Make the graph point to values in a data file."""
        self.clear()
        self.proto.data_location = TensorProto.EXTERNAL
        add = self.proto.external_data.add
        add(key="location", value=location)
        add(key="offset", value=str(offset))
        add(key="length", value=str(length))

    def clear(self) -> None:
        """Remove the values, and any reference to them, from the graph."""
        for field in (*dtypes.DATA_FIELDS, "external_data", "data_location"):
            self.proto.ClearField(field)

    def error(self, problem: str) -> ModelError:
        return ModelError(f"tensor {self.name!r} {problem}.")


def _encoding(message: TensorProto | AttributeProto, field: str) -> bytes:
    """Return one field's wire bytes. Going through Python floats would alter signalling NaNs."""
    alone = type(message)()
    alone.CopyFrom(message)  # type: ignore[arg-type]
    alone.DiscardUnknownFields()
    for descriptor, _ in alone.ListFields():
        if descriptor.name != field:
            alone.ClearField(descriptor.name)
    return alone.SerializeToString()
