"""How each ONNX element type is stored, as raw bytes and in a tensor's typed fields."""

import math
import re
from functools import cache
from typing import Any, cast

import ml_dtypes
import numpy as np
import numpy.typing as npt
from onnx import TensorProto, helper, numpy_helper

Array = npt.NDArray[Any]
Bytes = npt.NDArray[np.uint8]

FLOAT_TYPES = frozenset(
    {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE}
)
NUMERIC_TYPES = frozenset(helper.get_all_tensor_dtypes()) - {TensorProto.STRING}
VARINT_FIELDS = ("int32_data", "int64_data", "uint64_data")
DATA_FIELDS = ("raw_data", "float_data", "double_data", *VARINT_FIELDS)

# By name, since an older onnx lacks some. Before 1.19 it does not use ml_dtypes either.
_PACKED_BITS = {
    number: int(match[1])
    for label, number in TensorProto.DataType.items()
    if (match := re.fullmatch(r"(?:U?INT|FLOAT)([246])(E\dM\d)?", label))
}


@cache
def numpy_dtype(data_type: int) -> np.dtype[Any]:
    """Return the type of a chunk's array. Types narrower than a byte stay packed in uint8."""
    if data_type in _PACKED_BITS:
        return np.dtype(np.uint8)
    return value_dtype(data_type)


def value_dtype(data_type: int) -> np.dtype[Any]:
    """Return the type of an array with one item for each value."""
    label = re.sub(r"(float\d)e", r"\1_e", name(data_type)).replace("e2m1", "e2m1fn")
    if hasattr(ml_dtypes, label):
        return cast("np.dtype[Any]", np.dtype(getattr(ml_dtypes, label)))
    return helper.tensor_dtype_to_np_dtype(data_type)


def data_type_of(dtype: npt.DTypeLike) -> int:
    """Return ONNX's number for a numpy type."""
    return _by_dtype().get(np.dtype(dtype)) or helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@cache
def _by_dtype() -> dict[np.dtype[Any], int]:
    return {value_dtype(data_type): data_type for data_type in NUMERIC_TYPES}


def to_proto(values: Array, name: str = "") -> TensorProto:
    data_type = data_type_of(values.dtype)
    if data_type not in NUMERIC_TYPES:
        return numpy_helper.from_array(values, name)
    raw = values.tobytes()
    if width := _PACKED_BITS.get(data_type):
        raw = _pack(np.frombuffer(raw, np.uint8), width).tobytes()
    return TensorProto(name=name or None, data_type=data_type, dims=values.shape, raw_data=raw)


@cache
def bits(data_type: int) -> int:
    return _PACKED_BITS.get(data_type) or numpy_dtype(data_type).itemsize * 8


def name(data_type: int) -> str:
    lower = TensorProto.DataType.Name(data_type).lower()
    return {"float": "float32", "double": "float64"}.get(lower, lower)


def unpack(data: Bytes, data_type: int, shape: tuple[int, ...]) -> Array:
    """Return raw bytes as an array with one item for each value, however narrow."""
    if width := _PACKED_BITS.get(data_type):
        each = np.unpackbits(data, count=math.prod(shape) * width, bitorder="little")
        data = np.packbits(each.reshape(-1, width), 1, "little")
    return data.view(value_dtype(data_type)).reshape(shape)


def byte_count(data_type: int, count: int) -> int:
    return -(-count * bits(data_type) // 8)


@cache
def typed_field(data_type: int) -> str:
    """Return the field that holds a tensor's values when `raw_data` does not."""
    return helper.tensor_dtype_to_field(data_type)


def entry_bits(data_type: int) -> int:
    """Return the bits in one entry of a varint field, where 2- and 4-bit values share a byte."""
    width = bits(data_type)
    return width if width == 6 else max(width, 8)


def pack_entries(entries: Array, data_type: int) -> Bytes:
    """Return the raw bytes for entries of a varint field."""
    width = entry_bits(data_type)
    if width == 6:
        return _pack(entries.astype(np.uint8), width)
    return entries.astype(f"<u{width // 8}").view(np.uint8)


def _pack(items: Bytes, width: int) -> Bytes:
    return np.packbits(np.unpackbits(items[:, None], 1, width, "little"), bitorder="little")
