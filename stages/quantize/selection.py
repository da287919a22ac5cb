"""Find how many bits each weight deserves, from the graph's structure."""

from __future__ import annotations

from fractions import Fraction

from convert_large.pipeline.graph.anatomy import Anatomy
from convert_large.pipeline.graph.flow import BRANCH, Step, inputs_of, outputs_of
from convert_large.pipeline.graph.walk import Value

_HEAD_OPS = ("Tanh", "Softmax", "LogSoftmax", BRANCH)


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
