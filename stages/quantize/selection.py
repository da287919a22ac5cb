"""Find the weights to quantize, and how many bits each deserves, from the graph's structure."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from convert_large.pipeline.graph.anatomy import Anatomy
from convert_large.pipeline.graph.editing import body
from convert_large.pipeline.graph.flow import BRANCH, Flow, Operand, Step, inputs_of, outputs_of
from convert_large.pipeline.graph.walk import Node, Value

_HEAD_OPS = ("Tanh", "Softmax", "LogSoftmax", BRANCH)
EXPERT_SLOTS = (2, 4, 6)


class Kind(enum.Enum):
    PRODUCT = "a MatMul's or a Gemm's matrix"
    TABLE = "rows that Gather or GatherND picks, such as embeddings or experts"
    EXPERTS = "those of a fused MoE"
    OTHER = "any other way from a weight to a product"


@dataclass(frozen=True, eq=False)
class Site:
    """An input that is to get a weight's quantized values."""

    kind: Kind
    step: Step
    operand: Operand
    weight: Value
    axis: int
    """As in its scheme."""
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


def heads(anatomy: Anatomy) -> set[Step]:
    """Return the last layers: no later one averages out their errors."""
    flow = anatomy.flow
    last = flow.makers_beyond(anatomy.outputs, lambda s: flow.passes_on(s) or s.op in _HEAD_OPS)
    later_layers = flow.downstream(outputs_of(anatomy.heavy), lambda step: True)
    feeds_a_layer = flow.makers_beyond(inputs_of(anatomy.heavy), lambda step: not step.heavy)
    return (last & later_layers) - feeds_a_layer


def attention_values(anatomy: Anatomy) -> dict[Step, Fraction]:
    """Return the projections to attention's values. They are small, and pass on every error.

    Each has the share of its outputs that are values: in a fused projection, the last ones.
    """
    flow, shares = anatomy.flow, dict[Value, Fraction]()

    def keeps_width(step: Step) -> bool:
        return step.op == "Concat" or (flow.passes_on(step) and step.op not in ("Split", "Slice"))

    for step in anatomy.heavy:
        slots, node = {operand.slot: operand.value for operand in step.inputs}, step.node
        if (slot := 1 if step in anatomy.mixers else 2 if step.facts.mask else None) in slots:
            shares[slots[slot]] = Fraction(1)
        elif step.op == "GroupQueryAttention" and 0 in slots:
            heads, shared = (
                max(node.attribute(name, 1), 1) for name in ("num_heads", "kv_num_heads")
            )
            shares[slots[0]] = Fraction(shared, heads + 2 * shared)
    found = {m: share for v, share in shares.items() for m in flow.makers_beyond([v], keeps_width)}
    for split in [step for step in found if step.op == "Split" and len(step.outputs) == 3]:
        found |= dict.fromkeys(flow.makers_beyond(inputs_of([split]), keeps_width), Fraction(1, 3))
    return found


def norm_gain(anatomy: Anatomy, value: Value) -> Value | None:
    """Return the gain of the norm that a value comes from, if only a bias has been added since."""
    flow = anatomy.flow
    while step := flow.maker.get(value):
        constants = [o for o in step.inputs if o.value in flow.graph.constants]
        variables = anatomy.variables(step)
        if step.facts.norm:
            gains = (o.value for o in constants if o.slot in step.facts.learned)
            return next(gains, None) if value == step.outputs[0] else None
        if len(variables) != 1 or step.op not in ("Mul", "Add", "Reshape", "Identity"):
            break
        if step.op == "Mul" and constants and flow.maker.get(variables[0]) in anatomy.norms:
            return constants[0].value
        value = variables[0]
    return None
