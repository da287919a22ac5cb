"""The header of a safetensors file: where each tensor lies in it."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from onnx import TensorProto

from convert_large.pipeline import ModelError
from convert_large.pipeline.numbers.sizes import format_size
from convert_large.pipeline.storage.extents import SourceFile
from convert_large.stages.loader.checkpoint.views import Stored
from convert_large.stages.loader.wrong_formats import refuse_lfs_pointer

LARGEST_HEADER = 100_000_000  # As in the format's own reader.
_MOST_AXES = 32
_FLOATS = {
    "F64": TensorProto.DOUBLE,
    "F32": TensorProto.FLOAT,
    "F16": TensorProto.FLOAT16,
    "BF16": TensorProto.BFLOAT16,
}
_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "BOOL": 8, "BF16": 16, "C64": 64}
_BITS |= {f"{kind}{bits}": bits for kind in "FIU" for bits in (16, 32, 64)} | {"I8": 8, "U8": 8}
_BITS |= dict.fromkeys(["F8_E5M2", "F8_E4M3", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"], 8)


def read_header(file: SourceFile) -> dict[str, Stored]:
    refuse_lfs_pointer(file)
    path, size = file.path, file.stamp.size
    length = int.from_bytes(file.read(0, 8), "little") if size >= 8 else 0
    if not 2 <= length <= min(LARGEST_HEADER, size - 8):
        raise ModelError(f"{path} is truncated, or is not a safetensors file.")
    entries = json_object(file.read(8, length), f"the header of {path}", _without_repeats)
    entries.pop("__metadata__", None)
    tensors = {name: _stored(file, 8 + length, name, entry) for name, entry in entries.items()}
    in_order = sorted((t for t in tensors.values() if t.length), key=lambda tensor: tensor.offset)
    for first, second in pairwise(in_order):
        if first.offset + first.length > second.offset:
            raise ModelError(f"{path} is damaged: {first.name!r} and {second.name!r} overlap.")
    return tensors


def json_object(content: bytes, what: object, make: Callable[[Any], Any] = dict) -> dict[str, Any]:
    try:
        document = json.loads(content, object_pairs_hook=make)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{what} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise ModelError(f"{what} is not a JSON object.")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f"it has {Counter(key for key, _ in pairs).most_common()[0][0]!r} twice")
    return fields


def _stored(file: SourceFile, start: int, name: str, entry: object) -> Stored:
    match entry:
        case {"dtype": str(kind), "shape": list(shape), "data_offsets": [begin, end]} if len(
            shape
        ) <= _MOST_AXES and all(type(n) is int and 0 <= n < 2**63 for n in (*shape, begin, end)):
            pass
        case _:
            raise ModelError(
                f"{file.path} is damaged: {name!r} has no valid type, shape and range."
            )
    if kind not in _BITS:
        raise ModelError(f"{file.path} holds {name!r} in the unknown type {kind[:40]!r}.")
    if math.prod(shape) * _BITS[kind] != 8 * (end - begin):
        raise ModelError(f"{file.path} is damaged: the range of {name!r} does not fit its shape.")
    if start + end > file.stamp.size:
        raise ModelError(
            f"{file.path} ends at {format_size(file.stamp.size)}, before the end of {name!r}. "
            "The copy or download is probably incomplete."
        )
    return Stored(name, file, start + begin, end - begin, kind, _FLOATS.get(kind, 0), tuple(shape))
