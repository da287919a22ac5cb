"""Swap the large tensor payloads in a serialised model, without reading them.

protobuf copies every byte that it parses or writes. So the Loader cuts the weights out before
parsing, and the Writer leaves gaps for them after serialising. Both walk the wire format here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sized
from functools import cache
from typing import Any, BinaryIO, Generic, TypeVar

from onnx import ModelProto, NodeProto, TensorProto

from convert_large.pipeline.numbers.dtypes import DATA_FIELDS

SMALL = 1024
"""Messages and payloads of up to this many bytes are left to protobuf."""
MAX_MESSAGE = 2**31 - 1
MAX_DEPTH = 100  # protobuf's own limit

Descriptor = Any  # protobuf has one class per implementation.
Payload = TypeVar("Payload", bound=Sized)

_VARINT, _LENGTH, _GROUP, _GROUP_END = 0, 2, 3, 4
_FIXED_WIDTHS = {1: 8, 5: 4}
_LONGEST_HEADER, _WINDOW = 20, 8192
_HOLD_TENSORS = {
    "GraphProto", "NodeProto", "AttributeProto", "TensorProto", "SparseTensorProto",
    "FunctionProto", "TrainingInfoProto",
}  # fmt: skip
_DATA_FIELDS = {TensorProto.DESCRIPTOR.fields_by_name[name].number: name for name in DATA_FIELDS}


class WireError(Exception):
    """The bytes are no protobuf message."""


class TooManyPartsError(Exception):
    """Parsing the graph would take memory out of all proportion."""


class TruncatedError(WireError):
    """The bytes end inside a field."""


def header(field: int, length: int) -> bytes:
    """Return the bytes that come before a length-delimited field's payload."""
    return _varint(field << 3 | _LENGTH) + _varint(length)


def encode(field: int, wire_type: int, data: int | bytes) -> bytes:
    """Return a field as protobuf writes it."""
    tag = _varint(field << 3 | wire_type)
    if isinstance(data, int):
        width = _FIXED_WIDTHS.get(wire_type)
        return tag + (data.to_bytes(width, "little") if width else _varint(data))
    if wire_type == _GROUP:
        return tag + data + _varint(field << 3 | _GROUP_END)
    return header(field, len(data)) + data


def swap_payloads(
    file: BinaryIO,
    size: int,
    swap: Callable[[str, range], Payload | None],
    max_parts: float = math.inf,
) -> list[range | bytes | Payload]:
    """Return a model as ranges of `file`, new bytes, and what `swap` made of each payload.

    `swap` gets a field's name and its range, and returns the tensor's new `raw_data` or None.
    """
    whole = range(size)
    return _Swapper(file, size, swap, max_parts).message(ModelProto.DESCRIPTOR, whole, 0) or [whole]


class _Swapper(Generic[Payload]):
    def __init__(
        self,
        file: BinaryIO,
        size: int,
        swap: Callable[[str, range], Payload | None],
        max_parts: float,
    ) -> None:
        self._file, self._size, self._swap = file, size, swap
        self._window, self._base = b"", 0
        self._parts_left = max_parts

    def message(self, kind: Descriptor, span: range, depth: int) -> list[range | bytes | Payload]:
        """Return the message's new pieces, or none if it stays as it is."""
        if depth > MAX_DEPTH:
            raise WireError(f"it nests more than {MAX_DEPTH} messages deep")
        pieces: list[range | bytes | Payload] = []
        copied_to = span.start
        changes = (
            self._payloads(span) if kind.name == "TensorProto" else self._parts(kind, span, depth)
        )
        for field, start, stop, content in changes:
            pieces += range(copied_to, start), header(field, sum(map(len, content))), *content
            copied_to = stop
        return [*pieces, range(copied_to, span.stop)] if pieces else []

    def _parts(
        self, kind: Descriptor, span: range, depth: int
    ) -> Iterator[tuple[int, int, int, list[range | bytes | Payload]]]:
        nested, repeated = nested_fields(kind), _message_lists(kind)
        for field, wire_type, start, payload, stop in self._fields(span):
            self._parts_left -= field in repeated
            if self._parts_left < 0:
                raise TooManyPartsError
            if stop - payload > SMALL and wire_type == _LENGTH and field in nested:
                content = self.message(nested[field], range(payload, stop), depth + 1)
                if content:
                    yield field, start, stop, content

    def _payloads(
        self, span: range
    ) -> Iterator[tuple[int, int, int, list[range | bytes | Payload]]]:
        found = []
        for field, wire_type, start, payload, stop in self._fields(span):
            if field in _DATA_FIELDS and wire_type == _LENGTH:
                found.append((_DATA_FIELDS[field], start, range(payload, stop)))
            elif field in _DATA_FIELDS or field == TensorProto.STRING_DATA_FIELD_NUMBER:
                return  # One field per value: protobuf is quicker at those.
        for name, start, content in found:
            # Runs of a typed field add up, so only a lone run is the whole tensor.
            if len(content) > SMALL and (name == "raw_data" or len(found) == 1):
                new = self._swap(name, content)
                if new is not None:
                    yield TensorProto.RAW_DATA_FIELD_NUMBER, start, content.stop, [new]

    def _fields(self, span: range) -> Iterator[tuple[int, int, int, int, int]]:
        """Yield each field's number, wire type, start, payload start and end."""
        start, end = span.start, span.stop
        while start < end:
            if not self._base <= start <= self._base + len(self._window) - _LONGEST_HEADER:
                self._file.seek(start)
                self._window, self._base = self._file.read(_WINDOW), start
            tag, payload = self._varint_at(start)
            field, wire_type = tag >> 3, tag & 7
            if wire_type == _LENGTH:
                length, payload = self._varint_at(payload)
                stop = payload + length
            elif wire_type == _VARINT:
                stop = self._varint_at(payload)[1]
            elif wire_type in _FIXED_WIDTHS:
                stop = payload + _FIXED_WIDTHS[wire_type]
            elif wire_type == _GROUP:
                return  # ONNX has no groups. protobuf judges the rest.
            else:
                field = 0
            if field == 0:
                raise WireError(f"byte {start:,} starts no field")
            if stop > self._size:
                raise TruncatedError(f"a field needs it to reach byte {stop:,}")
            if stop > end:
                raise WireError(f"the field at byte {start:,} overruns its message")
            yield field, wire_type, start, payload, stop
            start = stop

    def _varint_at(self, position: int) -> tuple[int, int]:
        value = shift = 0
        at = position - self._base
        for byte in self._window[at : at + 10]:
            value |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                return value, position + shift // 7
        if shift < 70:
            raise TruncatedError("it ends inside a number")
        raise WireError(f"byte {position:,} starts no number")


@cache
def nested_fields(kind: Descriptor) -> dict[int, Descriptor]:
    """Return the fields of a message in which tensors can lie, by number."""
    return {
        field.number: field.message_type
        for field in kind.fields
        if field.message_type and field.message_type.name in _HOLD_TENSORS
    }


@cache
def _message_lists(kind: Descriptor) -> frozenset[int]:
    if kind.name == "NodeProto":
        return frozenset([NodeProto.ATTRIBUTE_FIELD_NUMBER])
    return frozenset(field.number for field in kind.fields if field.message_type)


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
