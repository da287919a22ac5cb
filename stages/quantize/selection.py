"""Find the matrices to quantize, and how many bits each deserves, from the graph's structure."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from convert_large.pipeline.graph.flow import BRANCH, Flow, Step, outputs_of
from convert_large.pipeline.graph.walk import Node, Value

_HEAD_OPS = ("Tanh", "Softmax", "LogSoftmax", BRANCH)


@dataclass(frozen=True, eq=False)
class Site:
    """A MatMul, a Gemm or a Gather that reads a constant matrix."""

    node: Node
    weight: Value
    axis: int
    """The stored matrix's axis that a product sums over, or that a table's rows run along."""
    data_type: int
    sensitive: bool
    is_head: bool = False

    @property
    def is_table(self) -> bool:
        return self.node.op == "Gather"


def find_sites(flow: Flow) -> Iterator[Site]:
    heads = _heads(flow)
    sensitive = heads | _attention_values(flow)
    for step in flow.steps:
        slot = {"MatMul": 1, "Gemm": 1, "Gather": 0}.get(step.op)
        operand = next((operand for operand in step.inputs if operand.slot == slot), None)
        found = _matrix_behind(flow, operand.value) if operand and not step.frozen else None
        if not operand or not found or not step.outputs:
            continue
        weight, transposed = found
        if step.op != "Gather":
            axis = int(transposed != bool(step.node.attribute("transB", 0)))
            yield Site(step.node, weight, axis, operand.data_type, step in sensitive, step in heads)
        elif (
            not transposed
            and step.node.attribute("axis", 0) in (0, -2)
            and not _is_rotary(flow, step)
        ):
            yield Site(step.node, weight, 1, operand.data_type, sensitive=True)


def _matrix_behind(flow: Flow, value: Value) -> tuple[Value, bool] | None:
    transposed = False
    while (step := flow.maker.get(value)) and step.op in ("Transpose", "Identity") and step.inputs:
        orders = [list(a.ints) for a in step.node.proto.attribute if a.name == "perm"]
        transposed ^= step.op == "Transpose" and orders != [[0, 1]]
        value = step.inputs[0].value
    place = flow.graph.constants.get(value)
    return (value, transposed) if place and len(place.describe()[1]) == 2 else None


def _heads(flow: Flow) -> set[Step]:
    """Return the last layers: no later one averages out their errors."""
    main = flow.graph.main
    outputs = [flow.source_of((main, name)) for name in main.outputs]
    last = flow.makers_beyond(outputs, lambda step: flow.passes_on(step) or step.op in _HEAD_OPS)
    layers = [step for step in flow.steps if step.heavy]
    later_layers = flow.downstream(outputs_of(layers), lambda step: True)
    layer_inputs = (operand.value for step in layers for operand in step.inputs)
    feeds_a_layer = flow.makers_beyond(layer_inputs, lambda step: not step.heavy)
    return (last & later_layers) - feeds_a_layer


def _attention_values(flow: Flow) -> set[Step]:
    """Return the projections to attention's values. They are small, and pass on every error."""
    softmaxes = outputs_of(step for step in flow.steps if step.op == "Softmax")
    after = flow.downstream(softmaxes, lambda step: step.facts.moves or step.op == "Where")
    weights = {*softmaxes, *outputs_of(after)}
    values = []
    for step in flow.steps:
        slots = {operand.slot: operand.value for operand in step.inputs}
        if step.op == "MatMul" and slots.get(0) in weights and 1 in slots:
            values.append(slots[1])
        elif step.op.endswith("Attention") and not step.weights and 2 in slots:
            values.append(slots[2])

    def keeps_width(step: Step) -> bool:
        # Behind a Split or a Slice lies a fused projection, three times the size.
        return step.op == "Concat" or (flow.passes_on(step) and step.op not in ("Split", "Slice"))

    return flow.makers_beyond(values, keeps_width)


def _is_rotary(flow: Flow, lookup: Step) -> bool:
    """Whether a table's rows multiply features, as cached sines do, rather than being features."""
    moves = flow.downstream(lookup.outputs, lambda step: step.facts.moves)
    rows = outputs_of([lookup, *moves])
    readers = list(flow.readers_of(rows))
    return (
        bool(readers)
        and all(
            step in moves
            or step.op == "RotaryEmbedding"
            or (step.op == "Mul" and len({o.value for o in flow.variables(step)}) == 2)
            for step in readers
        )
        and any(step not in moves for step in readers)
    )
