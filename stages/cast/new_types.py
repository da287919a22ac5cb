"""The new type of each value and each use, as the operators' schemas tie them together."""

from __future__ import annotations

from collections.abc import Iterator

from convert_large.pipeline.graph.flow import Flow, Step, Use
from convert_large.pipeline.graph.signatures import FLOAT, FLOATS
from convert_large.pipeline.graph.walk import Node, Value

HEADROOM = 16
"""A layer on the residual stream computes a result this many times too small."""


class NewTypes:
    """Whatever is not listed keeps its own type."""

    def __init__(self, flow: Flow, half: int) -> None:
        self.flow, self.half, self._types = flow, half, flow.graph.types
        self.wanted: dict[Use, int] = {}
        self.made: dict[Value, int] = {}
        """For nodes' outputs and graphs' inputs."""
        self.scaled: dict[Node, list[int]] = {}
        """The nodes that compute with headroom, and their inputs to scale."""
        self.stored_half: set[Value] = set()
        """Constants to store in the half type, although they are wanted in float32."""
        self._known_variables: dict[Step, frozenset[str]] = {}

    def assign(self, step: Step, data_type: int) -> None:
        if step.frozen:
            return
        if not (signature := step.signature):
            self.wanted.update((operand.use, data_type) for operand in step.inputs)
            self.made.update(dict.fromkeys(step.outputs, data_type))
            return
        halved = self.variables(step) if data_type != FLOAT else frozenset()
        new = {
            variable: data_type if variable in halved else FLOAT
            for variable in (signature.input(operand.slot) for operand in step.inputs)
            if signature.allows(variable, FLOAT)
        }
        results = list(self._results(step))
        if step.facts.retypable:
            new.update((variable, FLOAT) for variable, _ in results)
        elif any(variable not in new and self._types[v] != FLOAT for variable, v in results):
            return  # An attribute decides the result's type, as in RandomNormal.
        for operand in step.inputs:
            self.wanted[operand.use] = new.get(signature.input(operand.slot), operand.data_type)
        self.made.update((value, new.get(variable, FLOAT)) for variable, value in results)

    def give_headroom(self, step: Step) -> None:
        if data := [operand.slot for operand in self.flow.variables(step) if operand.slot < 2][:1]:
            bias = None if step.op == "Einsum" else 5 if step.facts.packed else 2
            self.scaled[step.node] = data + [o.slot for o in step.inputs if o.slot == bias]
            self.wanted.update(((step.node, slot), FLOAT) for slot in self.scaled[step.node])
            self.made.update(dict.fromkeys(step.outputs, FLOAT))

    def variables(self, step: Step) -> frozenset[str]:
        """Return the type variables that would change, or none if a result could not follow."""
        if step not in self._known_variables:
            assert step.signature
            fixed = self._fixed_variables(step)
            inputs = {step.signature.input(operand.slot) for operand in step.inputs} - fixed
            outputs = {variable for variable, _ in self._results(step)}
            self._known_variables[step] = frozenset(inputs if outputs <= inputs else ())
        return self._known_variables[step]

    def _fixed_variables(self, step: Step) -> set[str]:
        assert step.signature
        exact, allowed = step.facts.exact, step.signature.allowed
        slots = {operand.slot: step.signature.input(operand.slot) for operand in step.inputs}
        return {
            name for slot, name in slots.items() if slot in exact or len(allowed.get(name, ())) < 2
        }

    def _results(self, step: Step) -> Iterator[tuple[str, Value]]:
        assert step.signature
        for slot, name in enumerate(step.node.outputs):
            if name and self._types.get(value := (step.node.scope, name)) in FLOATS:
                yield step.signature.output(slot), value
