"""Which inputs and outputs of an operator share a type, and which types they may have."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from onnx import ModelProto, TensorProto, defs

from convert_large.pipeline.graph.operators import TABLE, UNKNOWN
from convert_large.pipeline.graph.walk import Node

FLOAT, FLOAT16, BFLOAT16 = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16
FLOATS = (FLOAT, FLOAT16, BFLOAT16)
BROADCASTING_OPSET = 7  # The nodes that we add need it.
BLOCKED_OPSET = 21  # Where DequantizeLinear gained blocks and 4 bits.


@dataclass(frozen=True, eq=False)
class Signature:
    """Each slot has a type variable, or "" if its type is its own affair."""

    domain: str
    op: str
    opset: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    allowed: Mapping[str, frozenset[str]]
    """For each variable, types such as "tensor(float16)"."""
    schema: defs.OpSchema | None = None

    def input(self, slot: int) -> str:
        return self.inputs[slot if slot < len(self.inputs) else -1] if self.inputs else ""

    def output(self, slot: int) -> str:
        return self.outputs[slot if slot < len(self.outputs) else -1] if self.outputs else ""

    def allows(self, variable: str, data_type: int) -> bool:
        return type_name(data_type) in self.allowed.get(variable, ())


@cache
def type_name(data_type: int) -> str:
    return f"tensor({TensorProto.DataType.Name(data_type).lower()})"


def opsets_of(model: ModelProto) -> dict[str, int]:
    return {_domain(opset.domain): opset.version for opset in model.opset_import}


def signature_of(node: Node, opsets: Mapping[str, int]) -> Signature | None:
    domain = _domain(node.proto.domain)
    return signature(domain, node.op, opsets.get(domain, 1)) if node.op else None


@cache
def signature(domain: str, op: str, opset: int) -> Signature | None:
    if 0 < opset < 2**31 and defs.has(op, opset, domain):
        schema = defs.get_schema(op, opset, domain)
        slots = [*schema.inputs, *schema.outputs]
        allowed = {slot.type_str: frozenset(slot.types) for slot in slots}
        inputs, outputs = (
            tuple(slot.type_str if slot.is_homogeneous else "" for slot in side)
            for side in (schema.inputs, schema.outputs)
        )
        return Signature(domain, op, opset, inputs, outputs, allowed, schema)
    if types := TABLE.get((domain, op), UNKNOWN).types.split():
        sides, takes_bf16 = types[:2], "bf16" in types
        inputs, outputs = (tuple(slot.strip("-") for slot in f"{side}-") for side in sides)
        floats = FLOATS if takes_bf16 else (FLOAT, FLOAT16)
        allowed = {"T": frozenset(map(type_name, floats)), "F": frozenset([type_name(FLOAT)])}
        return Signature(domain, op, opset, inputs, outputs, allowed)
    return None


def _domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain
