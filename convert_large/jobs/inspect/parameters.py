"""Count a model's parameters, which quantizing packs but does not change."""

from __future__ import annotations

import re
from collections.abc import Sequence

from onnx import TensorProto

from convert_large.pipeline import Tensor
from convert_large.pipeline.graph.walk import Walk
from convert_large.pipeline.numbers import dtypes

# For each operator: the inputs with codes, those that only help to read them, and its bits.
_PACKED = {
    "MatMulNBits": ((1,), (2, 3, 4), "bits"),
    "GatherBlockQuantized": ((0,), (2, 3), "bits"),
    "QMoE": ((2, 5, 8), (3, 6, 9, 11, 12, 13), "expert_weight_bits"),
    "DequantizeLinear": ((), (1, 2), ""),
    "MatMulInteger": ((), (2, 3), ""),
}
# Standard operators expand some of our own weights, so only their names tell. Each half of 8 bits
# that are stored as two matrices counts for half.
_OUR_PART = re.compile(r"_(int4|int8|low_codes|scales|zeros|low_zeros)(_\d+)?$")
_PER_BYTE = {"int4": 2, "int8": 1, "low_codes": 1}


def count_parameters(tensors: Sequence[Tensor], walk: Walk) -> int:
    per_item: dict[str, int] = {}
    for node in (node for scope in walk.scopes for node in scope.nodes if node.op in _PACKED):
        codes, helpers, bits = _PACKED[node.op]
        for slot, name in enumerate(node.inputs):
            if slot in (*codes, *helpers):
                per_item[name] = 8 // max(node.attribute(bits, 4), 1) * (slot in codes)
    parts = {t.name: match for t in tensors if (match := _OUR_PART.search(t.name))}
    stems = {name[: match.start()] for name, match in parts.items() if match[1] in _PER_BYTE}
    for name, match in parts.items():
        if name[: match.start()] in stems:
            per_item[name] = _PER_BYTE.get(match[1], 0)

    def count(tensor: Tensor) -> int:
        is_narrow = dtypes.bits(tensor.data_type) <= 8 and tensor.data_type != TensorProto.BOOL
        if (each := per_item.get(tensor.name, 1)) and tensor.data_type != TensorProto.UINT8:
            each = 1
        return tensor.size * each * (tensor.is_weight or (is_narrow and tensor.size > 1))

    return sum(map(count, tensors))
