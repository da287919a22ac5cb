"""How each ONNX element type is stored, as raw bytes and in a tensor's typed fields."""

from functools import cache
from typing import Any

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

_PACKED_BITS: dict[int, int] = {
    **dict.fromkeys((TensorProto.INT2, TensorProto.UINT2), 2),
    **dict.fromkeys((TensorProto.INT4, TensorProto.UINT4, TensorProto.FLOAT4E2M1), 4),
    **dict.fromkeys((TensorProto.FLOAT6E2M3, TensorProto.FLOAT6E3M2), 6),
}


@cache
def numpy_dtype(data_type: int) -> np.dtype[Any]:
    """Return the type of a chunk's array. Types narrower than a byte stay packed in uint8."""
    if data_type in _PACKED_BITS:
        return np.dtype(np.uint8)
    return helper.tensor_dtype_to_np_dtype(data_type)


@cache
def bits(data_type: int) -> int:
    return _PACKED_BITS.get(data_type) or numpy_dtype(data_type).itemsize * 8


def name(data_type: int) -> str:
    lower = TensorProto.DataType.Name(data_type).lower()
    return {"float": "float32", "double": "float64"}.get(lower, lower)


def unpack(data: Bytes, data_type: int, shape: tuple[int, ...]) -> Array:
    """Return raw bytes as an array with one item for each value, however narrow."""
    if data_type in _PACKED_BITS:
        packed = TensorProto(data_type=data_type, dims=shape, raw_data=data.tobytes())
        return numpy_helper.to_array(packed)
    return data.view(numpy_dtype(data_type)).reshape(shape)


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
        low_bits = np.unpackbits(entries.astype(np.uint8)[:, None], 1, 6, "little")
        return np.packbits(low_bits, bitorder="little")
    return entries.astype(f"<u{width // 8}").view(np.uint8)
