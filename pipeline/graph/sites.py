"""The places at which a layer reads a matrix of weights, and in which way."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass

from convert_large.pipeline.graph.anatomy import Anatomy
from convert_large.pipeline.graph.editing import body
from convert_large.pipeline.graph.flow import Flow, Operand, Step, outputs_of
from convert_large.pipeline.graph.walk import Node, Value

EXPERT_SLOTS = (2, 4, 6)


class Kind(enum.Enum):
    PRODUCT = "a MatMul's or a Gemm's matrix"
    TABLE = "rows that Gather or GatherND picks, such as embeddings or experts"
    EXPERTS = "those of a fused MoE"
    OTHER = "any other way from a weight to a product"


@dataclass(frozen=True, eq=False)
class Site:
    """An input that gets a weight's values."""

    kind: Kind
    step: Step
    operand: Operand
    weight: Value
    axis: int
    """0 if a product would sum down its columns, and 1 if along its rows."""
    layers: tuple[Step, ...]
    """Those that compute with it."""

    @property
    def node(self) -> Node:
        return self.step.node


def find_sites(anatomy: Anatomy) -> list[Site]:
    flow = anatomy.flow
    direct = [site for step in anatomy.layers for site in _direct_sites(flow, step)]
    covered = {site.operand for site in direct}
    return direct + [
        Site(Kind.OTHER, step, operand, weight, 1, layers)
        for weight in filter(flow.is_matrix, flow.graph.constants)
        for step in dict.fromkeys(flow.readers.get(weight, ()))
        for operand in step.inputs
        if operand.value == weight and (layers := _layers_behind(anatomy, step, operand, covered))
    ]


def _direct_sites(flow: Flow, step: Step) -> Iterator[Site]:
    for operand in step.inputs if step.outputs else ():
        weight, transposed = _behind_transposes(flow, operand.value)
        if weight not in flow.graph.constants:
            continue
        rank, slot = len(flow.graph.shapes[weight]), operand.slot
        if step.op in ("MatMul", "Gemm") and slot == 1 and rank == 2:
            axis = int(transposed != bool(step.node.attribute("transB", 0)))
            yield Site(Kind.PRODUCT, step, operand, weight, axis, (step,))
        elif slot == 0 and rank > 1 and _picks_rows(step.node, rank):
            yield Site(Kind.TABLE, step, operand, weight, int(not transposed), (step,))
        elif step.op == "MoE" and slot in EXPERT_SLOTS and rank == 3:
            yield Site(Kind.EXPERTS, step, operand, weight, 1, (step,))


def _behind_transposes(flow: Flow, value: Value) -> tuple[Value, bool]:
    transposed = False
    while (step := flow.maker.get(value)) and step.op in ("Transpose", "Identity") and step.inputs:
        behind = flow.constant_behind.get(value)
        if step.op == "Transpose" and not (behind and len(flow.graph.shapes[behind]) == 2):
            break
        orders = [list(a.ints) for a in step.node.proto.attribute if a.name == "perm"]
        transposed ^= step.op == "Transpose" and orders != [[0, 1]]
        value = step.inputs[0].value
    return value, transposed


def _picks_rows(node: Node, rank: int) -> bool:
    if node.op != "GatherND":
        return node.op == "Gather" and node.attribute("axis", 0) in (0, -rank)
    scope, name = node.scope.resolve(node.inputs[1])
    infos = (i for i in (*body(scope).input, *body(scope).value_info) if i.name == name)
    depths = [dim.dim_value for info in infos for dim in info.type.tensor_type.shape.dim[-1:]]
    return bool(depths) and 0 < depths[0] < rank and not node.attribute("batch_dims", 0)


def _layers_behind(
    anatomy: Anatomy, step: Step, operand: Operand, covered: set[Operand]
) -> tuple[Step, ...]:
    """Return the layers that get a weight by this way, or none if anything else does too."""
    flow = anatomy.flow

    def rearranges(step: Step) -> bool:
        return (step.facts.moves or step.op == "Concat") and anatomy.static.issuperset(step.outputs)

    ends = [(step, operand)]
    if rearranges(step):
        values = {*step.outputs, *outputs_of(flow.downstream(step.outputs, rearranges))}
        readers = (reader for reader in flow.readers_of(values) if not rearranges(reader))
        ends = [(r, o) for r in readers for o in r.inputs if o.value in values]
    ends = [(reader, operand) for reader, operand in ends if operand not in covered]
    # On the left of a product, a matrix is more often a graph's edges or a filter than a weight.
    fit = (
        (r.facts.product and o.slot == 1) or r.facts.looks_up or (r.op == "Einsum" and o.slot < 2)
        for r, o in ends
    )
    is_float = all(reader.heavy and not reader.facts.packed for reader, _ in ends)
    return tuple(reader for reader, _ in ends) if is_float and all(fit) else ()
