"""Casts between float32, FP16 and BF16: to nearest even, with finite values staying finite."""

from typing import Any

import numkong
import numpy as np
from onnx import TensorProto

from convert_large.pipeline import Chunk
from convert_large.pipeline.dtypes import Array
from convert_large.stages.limits import LARGEST, Float32Array, beyond, largest

_BLOCK = 2**17  # Small enough to be in the core's cache for both the cast and the range check.
_NAMES: dict[int, Any] = {
    TensorProto.FLOAT: "float32",
    TensorProto.FLOAT16: "float16",
    TensorProto.BFLOAT16: "bfloat16",
}


def cast_chunk(source: Chunk, target: Chunk) -> None:
    values, out, data_type = source.values, target.values, target.tensor.data_type
    for start in range(0, values.size, _BLOCK):
        wide, narrow = widened(values[start : start + _BLOCK]), out[start : start + _BLOCK]
        cast_into(wide, narrow, data_type)
        for where in beyond(wide, LARGEST[data_type]):
            narrow[where] = np.copysign(LARGEST[data_type], wide[where])
            target.report("saturated", where.size, largest(wide[where]))


def cast_into(values: Float32Array, out: Array, data_type: int) -> None:
    numkong.astype(values, _NAMES[data_type], out=out)


def widened(values: Array) -> Float32Array:
    if values.dtype == np.float32:
        return values
    if values.dtype == np.float16:
        numkong.astype(values, "float32", out=(wide := np.empty(values.shape, np.float32)))
        return wide
    return values.astype(np.float32)
