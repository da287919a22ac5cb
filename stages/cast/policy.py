"""Decide each step's type: the rules, then the user's settings, then what the target can run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from convert_large.pipeline import SettingsError
from convert_large.pipeline.graph.editing import USUAL_OPSET, body
from convert_large.pipeline.graph.flow import BRANCH, CARRY, FLOATS, Flow, Step, Use
from convert_large.pipeline.graph.patterns import Keep, Patterns
from convert_large.pipeline.graph.signatures import FLOAT, FLOAT16, signature
from convert_large.pipeline.graph.targets import Target
from convert_large.pipeline.graph.uses import A_FEW
from convert_large.pipeline.graph.walk import Node, Value
from convert_large.pipeline.numbers.limits import LARGEST
from convert_large.stages.cast.rules import Misfits, Rules

HEADROOM = 16
"""A product that joins the residual stream computes a result this many times too small."""
NEAR_LIMIT = 0.5


@dataclass(frozen=True)
class CastSettings:
    half: int
    weights_only: bool
    convert_io: Patterns
    keep: Keep
    peaks: Mapping[str, float]


@dataclass
class NewTypes:
    """The new types. Whatever is not listed keeps its own."""

    wanted: dict[Use, int] = field(default_factory=dict)
    made: dict[Value, int] = field(default_factory=dict)
    """For nodes' outputs and graphs' inputs."""
    scaled: dict[Node, list[int]] = field(default_factory=dict)
    """The nodes that compute with headroom, and their inputs to scale."""
    stored_half: set[Value] = field(default_factory=set)
    """Constants to store in the half type, although they are wanted in float32."""


class Policy:
    def __init__(
        self, flow: Flow, settings: CastSettings, target: Target, misfits: Misfits
    ) -> None:
        self._flow, self._settings, self._target = flow, settings, target
        self._half, self._types = settings.half, flow.graph.types
        self.typing = NewTypes()
        self._known_variables: dict[Step, frozenset[str]] = {}
        self._type_boundary()
        main = flow.graph.main
        features: list[Value] = [(main, info.name) for info in body(main).input]
        features = [v for v in features if v not in flow.constant_behind and not self._is_half(v)]
        peaks = settings.peaks
        limit = float(LARGEST[self._half]) * NEAR_LIMIT
        self._hot = {v for v in self._types if peaks.get(str(v[1]), 0) > limit} if peaks else set()
        rules = Rules(flow, misfits, features, list(self._hot))
        self._residual_products = rules.residual_products if self._half == FLOAT16 else set()

        self._kept_constants = self._find_kept_constants()
        willing = [s for s in flow.steps if s not in rules.float32 and self._may_halve(s, limit)]
        able = set(filter(self._is_supported, willing))
        self.refused = [step for step in willing if step.weights and step not in able]
        for step in flow.steps:
            # A weight that is rearranged in float32 would be narrowed at run time, unsaturated.
            makers = (flow.maker.get(o.value) for o in step.inputs if flow.count(o.value) > A_FEW)
            if any(maker and maker not in able for maker in makers):
                able.discard(step)
        halved = flow.connected(filter(self._gains, able), able, cut=self._residual_products)
        if self.refused and not any(step.weights for step in halved):
            raise self._nothing_convertible()
        if settings.weights_only:
            self.typing.stored_half = self._weights_read_only_by(halved)
            halved = set()
        for step in flow.steps:
            if not step.frozen:
                self._assign(step, self._half if step in halved else FLOAT)

    def _type_boundary(self) -> None:
        """Apply `convert_io`."""
        flow, settings, main = self._flow, self._settings, self._flow.graph.main

        def converts(role: str, name: str) -> bool:
            chosen = settings.convert_io.match(name) and not settings.keep.names.match(name)
            if chosen and not (self._target.takes(role, self._half) and self._can_store):
                raise SettingsError(
                    f"the target {self._target.name} cannot take this type for {name!r}."
                )
            return chosen

        for info in body(main).input:
            value = main, info.name
            if (
                flow.is_float(value)
                and value not in flow.constant_behind
                and converts("input", info.name)
            ):
                self.typing.made[value] = self._half
        for index, name in enumerate(main.outputs):
            if flow.is_float((main, name)) and converts("output", name):
                self.typing.wanted[main, index] = self._half

    def _is_half(self, value: Value) -> bool:
        return self.typing.made.get(value, self._types.get(value)) == self._half

    def _find_kept_constants(self) -> set[Value]:
        graph, keep = self._flow.graph, self._settings.keep.names
        return graph.trained() | {
            v for v, place in graph.constants.items() if keep.match_place(place)
        }

    def _may_halve(self, step: Step, limit: float) -> bool:
        flow, settings, node = self._flow, self._settings, step.node
        if step.frozen or step.op == CARRY or not step.inputs or not step.outputs:
            return False
        if step.op == BRANCH:
            return True
        # Indices and comparisons jump where values are rounded. Dropout's mask does not.
        if len(step.outputs) < sum(map(bool, node.outputs)) and not step.facts.safe_extras:
            return False
        if settings.keep.holds(node):
            return False
        if any(flow.constant_behind.get(o.value) in self._kept_constants for o in step.inputs):
            return False
        touched = [*step.outputs, *(operand.value for operand in flow.variables(step))]
        room = limit * HEADROOM if step in self._residual_products else limit
        if any(v in self._hot and settings.peaks[str(v[1])] > room for v in touched):
            return False
        return bool(self._variables(step))

    def _variables(self, step: Step) -> frozenset[str]:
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

    def _is_supported(self, step: Step) -> bool:
        if not step.signature:
            return True
        return self._can_store and (
            self._settings.weights_only
            or self._target.supports(step.signature, self._variables(step), self._half)
        )

    @cached_property
    def _can_store(self) -> bool:
        cast = signature("", "Cast", self._flow.graph.opsets.get("", USUAL_OPSET))
        return (
            cast is not None
            and self._target.supports(cast, frozenset(["T1", "T2"]), self._half)
            and self._target.takes("constant", self._half)
        )

    def _gains(self, step: Step) -> bool:
        """Whether a step is a reason for half precision. A region without one only adds casts."""
        flow = self._flow
        if step.heavy or any(flow.count(operand.value) > A_FEW for operand in step.inputs):
            return True
        if any(o.value not in flow.maker and self._is_half(o.value) for o in flow.variables(step)):
            return True
        return not self._half_outputs.isdisjoint(step.outputs)

    @cached_property
    def _half_outputs(self) -> set[Value]:
        main = self._flow.graph.main
        operands = (self._flow.operand((main, index)) for index in range(len(main.outputs)))
        return {
            operand.value
            for operand in operands
            if operand and self.typing.wanted.get(operand.use, operand.data_type) == self._half
        }

    def _weights_read_only_by(self, steps: set[Step]) -> set[Value]:
        flow = self._flow
        return {
            value
            for value in flow.graph.constants
            if flow.count(value) > A_FEW and value in flow.readers
            if steps.issuperset(flow.readers[value])
        }

    def _assign(self, step: Step, data_type: int) -> None:
        typing, signature = self.typing, step.signature
        if not signature:
            typing.wanted.update((operand.use, data_type) for operand in step.inputs)
            typing.made.update(dict.fromkeys(step.outputs, data_type))
            return
        halved = self._variables(step) if data_type != FLOAT else frozenset()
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
            typing.wanted[operand.use] = new.get(signature.input(operand.slot), operand.data_type)
        typing.made.update((value, new.get(variable, FLOAT)) for variable, value in results)
        if halved and step in self._residual_products and not self._has_headroom(step):
            variables = self._flow.variables(step)
            if data := [operand.slot for operand in variables if operand.slot < 2][:1]:
                biases = [o.slot for o in step.inputs if o.slot == 2 and step.op != "Einsum"]
                typing.scaled[step.node] = data + biases
                typing.wanted.update(((step.node, slot), FLOAT) for slot in data + biases)
                typing.made.update(dict.fromkeys(step.outputs, FLOAT))

    def _has_headroom(self, step: Step) -> bool:
        """Whether an earlier conversion scaled this step: only a float32 Mul reads it."""
        flow, (result, *_) = self._flow, step.outputs
        readers = flow.readers[result]
        return (
            self._types[result] == FLOAT16
            and len(readers) == 1
            and readers[0].op == "Mul"
            and all(operand.data_type == FLOAT for operand in readers[0].inputs)
            and any(flow.count(operand.value) == 1 for operand in readers[0].inputs)
        )

    def _nothing_convertible(self) -> SettingsError:
        ops = ", ".join(sorted({step.op for step in self.refused})) if self._can_store else "Cast"
        advice = ", or `weights_only=True`" if self._can_store else ", or export with a later opset"
        return SettingsError(
            f"the target {self._target.name} leaves no weight convertible: it cannot run {ops} "
            f"in this type at opset {self._flow.graph.opsets.get('')}. "
            f"Try another `dtype` or `target`{advice}."
        )
