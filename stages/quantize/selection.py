"""Find the matrices to quantize, and how many bits each deserves, from the graph's structure."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from convert_large.pipeline.graph.anatomy import Anatomy
from convert_large.pipeline.graph.flow import BRANCH, Flow, Step, outputs_of
from convert_large.pipeline.graph.walk import Node, Value

_HEAD_OPS = ("Tanh", "Softmax", "LogSoftmax", BRANCH)


@dataclass(frozen=True, eq=False)
class Site:
    """A MatMul, a Gemm or a Gather that reads a constant matrix."""

    step: Step
    weight: Value
    axis: int
    """The stored matrix's axis that a product sums over, or that a table's rows run along."""
    data_type: int
    sensitive: bool
    is_head: bool = False
    is_normalised: bool = False
    """Whether the values that the matrix multiplies are all on one scale."""

    @property
    def node(self) -> Node:
        return self.step.node

    @property
    def is_table(self) -> bool:
        return self.node.op == "Gather"


def find_sites(anatomy: Anatomy, normalised: set[Value]) -> Iterator[Site]:
    heads = _heads(flow := anatomy.flow)
    sensitive = heads | _attention_values(anatomy)
    for step in flow.steps:
        slot = {"MatMul": 1, "Gemm": 1, "Gather": 0}.get(step.op)
        operand = next((operand for operand in step.inputs if operand.slot == slot), None)
        found = _matrix_behind(flow, operand.value) if operand and not step.frozen else None
        if not operand or not found or not step.outputs:
            continue
        weight, transposed = found
        if step.op != "Gather":
            axis = int(transposed != bool(step.node.attribute("transB", 0)))
            yield Site(
                step,
                weight,
                axis,
                operand.data_type,
                step in sensitive,
                step in heads,
                step.inputs[0].value in normalised,
            )
        elif not transposed and step.node.attribute("axis", 0) in (0, -2):
            yield Site(step, weight, 1, operand.data_type, sensitive=True)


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


def _attention_values(anatomy: Anatomy) -> set[Step]:
    """Return the projections to attention's values. They are small, and pass on every error."""
    flow, values = anatomy.flow, []
    for step in anatomy.heavy:
        is_fused = step.facts.mask is not None and not step.weights
        slot = 1 if step in anatomy.mixers else 2 if is_fused else None
        values += [operand.value for operand in step.inputs if operand.slot == slot]

    def keeps_width(step: Step) -> bool:
        # Behind a Split or a Slice lies a fused projection, three times the size.
        return step.op == "Concat" or (flow.passes_on(step) and step.op not in ("Split", "Slice"))

    return flow.makers_beyond(values, keeps_width)
