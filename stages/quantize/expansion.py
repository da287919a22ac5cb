"""Standard operators that turn packed weights, or some rows of them, back into floats."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from convert_large.pipeline.graph.signatures import FLOAT
from convert_large.stages.quantize.scheme import CODES, LOW_CODES, LOW_ZEROS, SCALES, ZEROS, Scheme

Add = Callable[..., str]
"""Adds a node, given its operator, inputs and attributes. An input may be an array."""

_HALVES = np.stack([np.arange(256) % 16, np.arange(256) // 16], axis=1).astype(np.float32)


def expand(add: Add, parts: dict[str, str], scheme: Scheme, shape: object) -> str:
    """Return a value with a row for each of the parts' rows, in the given shape."""

    def numbers(role: str, width: int) -> str:
        if scheme.stored_bits == 8:
            values = add("Cast", parts[role], to=FLOAT)
        else:
            values = add("Gather", _HALVES, add("Cast", parts[role], to=TensorProto.INT32))
        if role in (ZEROS, LOW_ZEROS) and scheme.stored_bits == 4 and scheme.blocks % 2:
            values = _first_columns(add, values, scheme.blocks + 1, scheme.blocks)
        return add("Reshape", values, np.array([-1, width], np.int64))

    def steps(codes: str, zeros: str) -> str:
        middle = np.array(2 ** (scheme.stored_bits - 1), np.float32)
        return add(
            "Sub", numbers(codes, scheme.block), numbers(zeros, 1) if zeros in parts else middle
        )

    values = steps(CODES, ZEROS)
    if scheme.in_halves:
        values = add(
            "Add", add("Mul", values, np.array(16, np.float32)), steps(LOW_CODES, LOW_ZEROS)
        )
    is_half = scheme.scale_type != FLOAT
    scales = add("Cast", parts[SCALES], to=FLOAT) if is_half else parts[SCALES]
    values = add("Mul", values, add("Reshape", scales, np.array([-1, 1], np.int64)))
    if scheme.inner % scheme.block:
        values = _first_columns(add, values, scheme.blocks * scheme.block, scheme.inner)
    values = add("Reshape", values, shape)
    return add("Cast", values, to=scheme.scale_type) if is_half else values


def _first_columns(add: Add, values: str, width: int, count: int) -> str:
    rows = add("Reshape", values, np.array([-1, width], np.int64))
    return add("Gather", rows, np.arange(count, dtype=np.int64), axis=1)
