"""A browser's WebNN, from `JSON.stringify(context.opSupportLimits())`."""

import json
from typing import Any

from convert_large.pipeline import SettingsError, dtypes
from convert_large.pipeline.sizes import MIB
from convert_large.stages.graph.signatures import Signature
from convert_large.stages.storage import Location, read_small
from convert_large.stages.targets.base import Target

_MAX_SIZE = 16 * MIB
_ATTENTION = "add concat div matmul reshape softmax transpose"
# What onnxruntime-web builds for an operator, where that is not its own name in camelCase.
_OPERATORS = {
    "AveragePool": "averagePool2d", "GlobalAveragePool": "averagePool2d",
    "MaxPool": "maxPool2d", "GlobalMaxPool": "maxPool2d",
    "LpPool": "l2Pool2d", "GlobalLpPool": "l2Pool2d",
    "Clip": "clamp", "Conv": "conv2d", "ConvTranspose": "convTranspose2d",
    "CumSum": "cumulativeSum", "Dropout": "identity", "Resize": "resample2d",
    "Flatten": "reshape", "Squeeze": "reshape", "Unsqueeze": "reshape",
    "DepthToSpace": "reshape transpose", "SpaceToDepth": "reshape transpose",
    "GRU": "gru", "LSTM": "lstm", "MatMul": "matmul", "PRelu": "prelu", "Trilu": "triangular",
    "Einsum": "matmul mul reduceSum reshape transpose",
    "LRN": "add averagePool2d div mul pad pow transpose",
    "RotaryEmbedding": "add concat gather mul reshape slice split",
    "MultiHeadAttention": _ATTENTION,
    "GroupQueryAttention": f"{_ATTENTION} expand scatterND where",
}  # fmt: skip


class WebNN(Target):
    def __init__(self, path: Location) -> None:
        super().__init__()
        self.name = path.name
        self._limits = _read(path)
        self.max_tensor_bytes = self._limits.get("maxTensorByteLength")

    def takes(self, role: str, data_type: int) -> bool:
        return role not in self._limits or dtypes.name(data_type) in _types(self._limits[role])

    def _runs(self, signature: Signature, variables: frozenset[str], data_type: int) -> bool:
        names = _OPERATORS.get(signature.op, signature.op[:1].lower() + signature.op[1:])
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
            f"--target must be onnx, onnxruntime[:provider] or a JSON file, but {path} cannot be "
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
