"""The flow of float values through a model, with its existing float casts seen through."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from convert_large.pipeline.graph.operators import Operator, Slots
from convert_large.pipeline.graph.signatures import FLOATS, Signature
from convert_large.pipeline.graph.types import TypedGraph
from convert_large.pipeline.graph.walk import Node, Scope, Value

BRANCH, CARRY = "<branch>", "<carry>"

Use = tuple[Node | Scope, int]
"""An input of a node, or an output of a graph."""


@dataclass(eq=False, slots=True)
class Operand:
    value: Value
    """The value before any float casts."""
    use: Use
    data_type: int
    """The type that this use has in the source."""

    @property
    def slot(self) -> int:
        return self.use[1]


@dataclass(eq=False, slots=True)
class Step:
    """A node's float inputs and outputs, or a link across the boundary of a subgraph."""

    op: str
    facts: Operator
    node: Node
    inputs: list[Operand]
    outputs: list[Value]
    signature: Signature | None = None
    frozen: bool = False
    """Whether its types must stay: it is unknown, quantizes, or handles sequences."""
    heavy: bool = False
    weights: list[Value] = field(default_factory=list)
    """The constant matrices that a heavy step reads or, if those are packed, their scales."""

    @property
    def squares(self) -> bool:
        is_product = self.op == "Mul" and len(self.inputs) == 2
        return self.inputs[0].value == self.inputs[1].value if is_product else self.op == "Pow"

    @property
    def exact_slots(self) -> Slots:
        makes_integers = self.op in ("Cast", "CastLike") and not self.outputs
        return (0,) if makes_integers else self.facts.exact


class Flow:
    def __init__(self, graph: TypedGraph) -> None:
        self.graph = graph
        self.steps: list[Step] = []
        self.aliases: dict[Value, Value] = {}
        self.constant_behind: dict[Value, Value] = {value: value for value in graph.constants}
        """For constants, and for values that only rearrange one."""
        self.maker: dict[Value, Step] = {}
        self.readers: dict[Value, list[Step]] = defaultdict(list)
        self._containers = {v for v, kind in graph.types.items() if isinstance(kind, bytes)}
        self._visit(graph.main)

    def source_of(self, value: Value) -> Value:
        return self.aliases.get(value, value)

    def is_float(self, value: Value) -> bool:
        return self.graph.types.get(value) in FLOATS

    def count(self, value: Value) -> int:
        """Return how many values the constant behind a value holds, or 0."""
        behind = self.constant_behind.get(value)
        return math.prod(self.graph.shapes[behind]) if behind else 0

    def variables(self, step: Step) -> list[Operand]:
        return [operand for operand in step.inputs if operand.value not in self.constant_behind]

    def passes_on(self, step: Step) -> bool:
        """Whether a step only moves its one variable, or adds or multiplies a constant."""
        affine = step.op in ("Add", "Mul", "Div") or step.facts.moves
        return affine and len(self.variables(step)) == 1

    def upstream(self, values: Iterable[Value], crosses: Callable[[Step], bool]) -> set[Step]:
        """Return the steps that lead to the values, as far back as `crosses` allows."""
        return _flood(
            (self.maker[value] for value in values if value in self.maker),
            crosses,
            lambda step: (self.maker[o.value] for o in step.inputs if o.value in self.maker),
        )

    def makers_beyond(self, values: Iterable[Value], crosses: Callable[[Step], bool]) -> set[Step]:
        """Return the steps upstream of the values, and the first ones that are not crossed."""
        values = list(values)
        values += [o.value for step in self.upstream(values, crosses) for o in step.inputs]
        return {self.maker[value] for value in values if value in self.maker}

    def downstream(
        self,
        values: Iterable[Value],
        enters: Callable[[Step], bool],
        leaves: Callable[[Step], bool] = lambda step: True,
    ) -> set[Step]:
        """Return the steps that the values reach."""
        return _flood(
            self.readers_of(values),
            enters,
            lambda step: self.readers_of(step.outputs) if leaves(step) else (),
        )

    def readers_of(self, values: Iterable[Value]) -> Iterator[Step]:
        return (step for value in values for step in self.readers.get(value, ()))

    def _visit(self, scope: Scope) -> None:
        for node in self.graph.order[scope]:
            for subgraph in node.subgraphs:
                self._visit(subgraph)
            if node.op == "If" or (
                node.op in ("Loop", "Scan") and self.graph.opsets.get("", 9) > 8
            ):
                self._link(node)
            elif node.op != "Constant" and 0 not in node.facts.ignored:
                self._add_node(node)

    def _add_node(self, node: Node) -> None:
        signature = self.graph.signatures[node]
        is_cast = node.op in ("Cast", "CastLike") and bool(signature and node.inputs)
        uses = [(node, slot) for slot in range(len(node.inputs))]
        made = [(node.scope, name) for name in node.outputs if name]
        step = self._step(node.op, node, uses[:1] if is_cast else uses, made)
        if is_cast and step.inputs and step.outputs:
            self.aliases[step.outputs[0]] = step.inputs[0].value
            return
        touched = chain(made, map(node.scope.resolve, filter(None, node.inputs)))
        step.signature = signature
        step.frozen = (
            signature is None
            or bool(node.subgraphs)
            or node.facts.keeps_types
            or (is_cast and self.graph.type_of(node.scope, node.inputs[0]) is None)
            or (bool(self._containers) and not self._containers.isdisjoint(touched))
        )
        self._classify(step)
        self._add(step)

    def _classify(self, step: Step) -> None:
        if step.frozen:
            return
        first = step.inputs[0].value if step.inputs and step.inputs[0].slot == 0 else None
        reads_table = step.facts.looks_up and first in self.constant_behind
        step.heavy = step.facts.heavy or reads_table
        if step.heavy:
            constants = (self.constant_behind.get(operand.value) for operand in step.inputs)
            step.weights = [v for v in constants if v and (step.facts.packed or self.is_matrix(v))]
        elif first and first in self.constant_behind and step.facts.moves:
            self.constant_behind.update(dict.fromkeys(step.outputs, self.constant_behind[first]))

    def is_matrix(self, value: Value) -> bool:
        return sum(size > 1 for size in self.graph.shapes[value]) > 1

    def _link(self, node: Node) -> None:
        def link(op: str, uses: list[Use], made: list[Value]) -> None:
            self._add(self._step(op, node, uses, made))

        results = [(node.scope, name) for name in node.outputs]
        if node.op == "If":
            for index, result in enumerate(results):
                link(BRANCH, [(graph, index) for graph in node.subgraphs], [result])
            return
        for graph in node.subgraphs[:1]:
            inside: list[Value] = [(graph, info.name) for info in graph.body.input]  # type: ignore[union-attr]
            scanned = node.attribute("num_scan_inputs", 0)
            # A Loop's inputs begin with a count and a condition, its body's outputs with one.
            first_in, first_out = (2, 1) if node.op == "Loop" else (0, 0)
            states = len(node.inputs) - first_in - scanned
            for i in range(states):
                uses: list[Use] = [(node, first_in + i), (graph, first_out + i)]
                link(CARRY, uses, inside[first_in + i :][:1] + results[i:][:1])
            for slot in range(first_in + states, len(node.inputs)):
                link(CARRY, [(node, slot)], inside[slot:][:1])
            for i in range(max(states, 0), len(results)):
                link(CARRY, [(graph, first_out + i)], [results[i]])

    def _step(self, op: str, node: Node, uses: Iterable[Use], made: Iterable[Value]) -> Step:
        operands = [operand for use in uses if (operand := self.operand(use))]
        return Step(
            op,
            node.facts if op == node.op else Operator(),
            node,
            operands,
            list(filter(self.is_float, made)),
        )

    def operand(self, use: Use) -> Operand | None:
        """Return what a use reads, if that is a float tensor."""
        user, slot = use
        scope, names = (user.scope, user.inputs) if isinstance(user, Node) else (user, user.outputs)
        if not 0 <= slot < len(names) or not names[slot]:
            return None
        data_type = self.graph.types.get(value := scope.resolve(names[slot]))
        if isinstance(data_type, int) and data_type in FLOATS:
            return Operand(self.source_of(value), use, data_type)
        return None

    def _add(self, step: Step) -> None:
        if step.inputs or step.outputs:
            self.steps.append(step)
            self.maker.update(dict.fromkeys(step.outputs, step))
            for operand in step.inputs:
                self.readers[operand.value].append(step)


def is_light(step: Step) -> bool:
    return not step.heavy


def inputs_of(steps: Iterable[Step]) -> list[Value]:
    return [operand.value for step in steps for operand in step.inputs]


def outputs_of(steps: Iterable[Step]) -> list[Value]:
    return [value for step in steps for value in step.outputs]


def _flood(
    start: Iterable[Step], enters: Callable[[Step], bool], onward: Callable[[Step], Iterable[Step]]
) -> set[Step]:
    reached: set[Step] = set()
    pending = list(start)
    while pending:
        step = pending.pop()
        if step not in reached and enters(step):
            reached.add(step)
            pending += onward(step)
    return reached
