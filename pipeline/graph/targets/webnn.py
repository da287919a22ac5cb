"""A browser's WebNN, from `JSON.stringify(context.opSupportLimits())`."""

import json
from typing import Any

from convert_large.pipeline.errors import SettingsError
from convert_large.pipeline.graph.operators import operator_of
from convert_large.pipeline.graph.signatures import Signature
from convert_large.pipeline.graph.targets.base import Target
from convert_large.pipeline.numbers import dtypes
from convert_large.pipeline.numbers.sizes import MIB
from convert_large.pipeline.storage import Location, read_small

_MAX_SIZE = 16 * MIB


class WebNN(Target):
    def __init__(self, path: Location) -> None:
        super().__init__()
        self.name = path.name
        self._limits = _read(path)
        self.max_tensor_bytes = self._limits.get("maxTensorByteLength")

    def takes(self, role: str, data_type: int) -> bool:
        return role not in self._limits or dtypes.name(data_type) in _types(self._limits[role])

    def _runs(self, signature: Signature, variables: frozenset[str], data_type: int) -> bool:
        names = operator_of(signature.domain, op := signature.op).webnn or op[:1].lower() + op[1:]
        for name in names.split():
            operands = self._limits.get(name)
            listed = list(map(_types, operands.values())) if isinstance(operands, dict) else []
            # Indices and conditions list no float, and are not the slots in question.
            slots = [types for types in listed if "float32" in types or "float16" in types]
            if name == "dequantizeLinear" and isinstance(operands, dict):
                slots = [_types(operands.get("input"))]
            if not slots or any(dtypes.name(data_type) not in types for types in slots):
                return False
        return True


def _read(path: Location) -> dict[str, Any]:
    try:
        limits = json.loads(read_small(path, _MAX_SIZE, may_be_pipe=True))
    except OSError as error:
        raise SettingsError(
            f"`target` must be onnx, onnxruntime[:provider] or a JSON file, but {path} cannot be "
            f"read: {error.strerror}."
        ) from None
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"the target {path} is not valid JSON: {error}.") from None
    if not isinstance(limits, dict) or not isinstance(limits.get("constant"), dict):
        raise SettingsError(
            f"the target {path} is not the JSON object that WebNN's opSupportLimits() returns."
        )
    limit = limits.get("maxTensorByteLength")
    if limit is not None and (type(limit) not in (int, float) or not limit > 0):
        raise SettingsError(f"maxTensorByteLength in {path} is {limit!r}, not a number of bytes.")
    return limits


def _types(limits: object) -> list[object]:
    types = limits.get("dataTypes") if isinstance(limits, dict) else None
    return types if isinstance(types, list) else []
