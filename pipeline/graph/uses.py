"""Tell weights from formula constants and shapes, by the operator and input slot that they feed.

Each rule starts at some input slots and follows the data backwards, through the operators that
it lists and across subgraphs and functions, to the constants that arrive there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx import FunctionProto, TensorProto

from convert_large.pipeline.graph.place import Place
from convert_large.pipeline.graph.walk import Node, Parameter, Scope, Value, Walk

Takes = Callable[[Node, int], bool]
"""Says whether a rule applies to one input of a node."""

A_FEW = 8
"""A constant of more values than this is taken for a weight or a table."""


class _Rule(NamedTuple):
    start: Callable[[Node], Container[int]]
    through: Takes
    max_values: float = math.inf
    inline: bool = False


def _formula(node: Node) -> Container[int]:
    return [0] if node.makes_integers else node.facts.formula


def _same_values(node: Node, slot: int) -> bool:
    return node.passes_on(slot, rows=False)


_RULES = (
    # Runtimes remove Identity nodes and then infer shapes again.
    _Rule(lambda n: n.facts.shapes, lambda n, _: n.op == "Identity", inline=True),
    _Rule(_formula, _same_values),
    # An embedding table also reaches a norm's Pow through arithmetic; a rotary base is small.
    _Rule(_formula, lambda n, slot: n.facts.arithmetic or n.passes_on(slot), A_FEW),
    _Rule(lambda n: [0] if n.op == "Div" else (), _same_values, A_FEW),
    # Tables of positions and frequencies.
    _Rule(lambda n: [0] if n.facts.periodic else (), lambda n, i: n.op == "Mul" or n.passes_on(i)),
)


def mark_uses(walk: Walk) -> None:
    """Set `formula` and `inline` on each of the walk's places."""
    nodes = [
        node
        for scope in walk.scopes
        for node in scope.nodes
        if node.facts.shapes or node.facts.formula or node.facts.periodic or node.op == "Cast"
    ]
    for rule in _RULES:
        trace = _Trace(walk, rule.through)
        for node in nodes:
            for slot, value in _inputs(node, slots) if (slots := rule.start(node)) else ():
                trace.follow(value, f"{node.op} input {slot}")
        for place, fed in walk.places if trace.reached else ():
            if fed in trace.reached and math.prod(place.describe()[1]) <= rule.max_values:
                place.formula = place.formula or trace.reached[fed]
                place.inline |= rule.inline

    trace = _Trace(walk, lambda node, slot: False)
    for node, parameter in walk.attribute_parameters:
        trace.follow(parameter, node.op)
    for place, fed in walk.places if trace.reached else ():
        place.inline |= fed in trace.reached
    _keep_lookalikes_inline([place for place, _ in walk.places])


def _keep_lookalikes_inline(places: list[Place]) -> None:
    """onnxruntime merges equal constants of a few values, so a shape may end up as any of them."""
    shape_types: set[int] = {TensorProto.INT32, TensorProto.INT64}
    shape_types |= {place.proto.data_type for place in places if place.inline and place.formula}
    for place in places:
        if place.proto.data_type in shape_types and math.prod(place.describe()[1]) <= A_FEW:
            place.inline = True


def _inputs(node: Node, slots: Container[int]) -> Iterator[tuple[int, Value]]:
    for slot, name in enumerate(node.inputs):
        if name and slot in slots:
            yield slot, node.scope.resolve(name)


@dataclass
class _Trace:
    """The values from which data flows, through certain operators, to the starting points."""

    walk: Walk
    through: Takes
    reached: dict[Value | None, str] = field(default_factory=dict)
    _followed: set[Value] = field(default_factory=set)
    _summaries: dict[Value, set[int]] = field(default_factory=dict)

    def follow(self, start: Value, reason: str) -> None:
        pending = [start]
        while pending:
            for function, slot in self._search(pending.pop(), reason, self._followed):
                pending += [
                    value for call in function.callers for _, value in _inputs(call, [slot])
                ]

    def _search(self, start: Value, reason: str, seen: set[Value]) -> list[tuple[Scope, int]]:
        """Mark what flows into a value, and return the function inputs at which the flow ends."""
        function_inputs, pending = [], [start]
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            self.reached.setdefault(value, reason)
            pending += self.walk.handed_on.get(value, ())
            scope, name = value
            if isinstance(name, Parameter):
                continue
            definition = scope.definitions.get(name)
            if isinstance(definition, Node):
                pending += self._sources(definition, name, reason)
            elif definition is not None and isinstance(scope.body, FunctionProto):
                function_inputs.append((scope, definition))
            elif definition is not None and scope.owner and scope.owner.op in ("Loop", "Scan"):
                pending += [value for _, value in _inputs(scope.owner, [definition])]
        return function_inputs

    def _sources(self, node: Node, output: str, reason: str) -> Iterable[Value]:
        slots: Collection[int] = [i for i in range(len(node.inputs)) if self.through(node, i)]
        if node.callee:
            slots = self._summary(node.callee, node.outputs.index(output), reason)
        elif node.op == "If":
            index = node.outputs.index(output)
            return [g.resolve(name) for g in node.subgraphs for name in g.outputs[index:][:1]]
        return [value for _, value in _inputs(node, slots)]

    def _summary(self, function: Scope, index: int, reason: str) -> Collection[int]:
        """Return the inputs that flow into a function's output.

        Exporters share one `Mul` function between a mask and a divisor, so a trace that enters
        through one call must leave through the same call.
        """
        if index >= len(function.outputs):
            return ()
        output = function.resolve(function.outputs[index])
        if output not in self._summaries:
            self._summaries[output] = set()  # Ends recursion.
            self._summaries[output] = {slot for _, slot in self._search(output, reason, set())}
        return self._summaries[output]
