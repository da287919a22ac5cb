"""Decide each step's type: the rules, then the user's settings, then what the target can run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from convert_large.pipeline import SettingsError
from convert_large.pipeline.graph.editing import USUAL_OPSET, body
from convert_large.pipeline.graph.flow import BRANCH, CARRY, Step, inputs_of, outputs_of
from convert_large.pipeline.graph.patterns import Keep, Patterns
from convert_large.pipeline.graph.signatures import FLOAT, FLOAT16, signature
from convert_large.pipeline.graph.targets import Target
from convert_large.pipeline.graph.uses import A_FEW
from convert_large.pipeline.graph.walk import Value
from convert_large.pipeline.graph.weights import Weights
from convert_large.pipeline.numbers.limits import LARGEST
from convert_large.stages.cast.new_types import HEADROOM, NewTypes
from convert_large.stages.cast.rules import Rules

NEAR_LIMIT = 0.5


@dataclass(frozen=True)
class CastSettings:
    half: int
    weights_only: bool
    convert_io: Patterns
    keep: Keep
    peaks: Mapping[str, float]


class Policy:
    """Half precision pays in the heavy steps, so a light one gets it only between two of them."""

    def __init__(self, weights: Weights, settings: CastSettings, target: Target) -> None:
        self._anatomy = anatomy = weights.anatomy
        self._flow = flow = anatomy.flow
        self._settings, self._target = settings, target
        self._half, self._types = settings.half, flow.graph.types
        self.typing = NewTypes(flow, self._half)
        self._type_boundary()
        peaks, limit = settings.peaks, float(LARGEST[self._half]) * NEAR_LIMIT
        self._hot = {v for v in self._types if peaks.get(str(v[1]), 0) > limit} if peaks else set()
        caches = self._find_caches()
        self._half_inputs = set(filter(self._is_half, anatomy.float_inputs))
        narrow_inputs = self._half_inputs | {past for pairs in caches.values() for past, _ in pairs}
        rules = Rules(weights, self._half, narrow_inputs)
        self._on_stream = rules.on_stream if self._half == FLOAT16 else set()

        self._kept_constants = self._find_kept_constants() | weights.overridable
        willing = [s for s in flow.steps if s not in rules.exact and self._may_halve(s, limit)]
        able = set(filter(self._is_supported, willing))
        self.refused = [step for step in willing if step.weights and step not in able]
        for step in flow.steps:
            # A weight that is rearranged in float32 would be narrowed at run time, unsaturated.
            makers = (flow.maker.get(o.value) for o in step.inputs if flow.count(o.value) > A_FEW)
            if any(maker and maker not in able for maker in makers):
                able.discard(step)
        if self.refused and not any(step.weights for step in able):
            raise self._nothing_convertible()
        heavy = [s for s in anatomy.heavy if s in able and not settings.weights_only]
        heavy = [step for step in heavy if step not in rules.wide]
        self.caches = [pair for step in heavy for pair in caches.get(step, ())]
        """The inputs and the outputs' positions of the caches that take the type."""
        for past, present in self.caches:
            self.typing.made[past] = self.typing.wanted[flow.graph.main, present] = self._half
        halved = {*heavy, *([] if settings.weights_only else self._between(heavy, able))}
        self.typing.stored_half = self._weights_read_only_by(able) - rules.misfits
        self.spared = {
            weight: weights.exact.get(step, "values that the type cannot hold")
            for step in anatomy.layers
            for weight in step.weights
            if self._types[weight] == FLOAT and (step in weights.exact or weight in rules.misfits)
        }
        """The matrices that stay float32 for their own sake, each with the reason."""
        for step in flow.steps:
            self.typing.assign(step, self._half if step in halved else FLOAT)
            if step in halved and step in self._on_stream and not self._has_headroom(step):
                self.typing.give_headroom(step)

    def _between(self, heavy: list[Step], able: set[Step]) -> set[Step]:
        """Return the light steps that read only narrow values, and lead to a narrow reader."""
        flow, anatomy, main = self._flow, self._anatomy, self._flow.graph.main
        operands = (flow.operand((main, index)) for index in range(len(main.outputs)))
        outputs = [
            operand.value
            for operand in operands
            if operand and self.typing.wanted.get(operand.use, operand.data_type) == self._half
        ]
        # What only moves values into a narrow output rounds nothing more, and spares a cache casts.
        movers = flow.upstream(
            outputs, lambda s: s in able and (s.facts.moves or s.op in (BRANCH, "Concat"))
        )
        plain = [step for step in heavy if step not in self._on_stream]
        narrow = {*outputs_of([*plain, *movers]), *self._half_inputs, *flow.graph.constants}
        fed = set(movers)
        for step in anatomy.light:
            if step in able and narrow.issuperset(inputs_of([step])):
                fed.add(step)
                narrow.update(step.outputs)
        read = [*inputs_of(plain), *anatomy.static.intersection(inputs_of(heavy)), *outputs]
        return movers | flow.upstream(read, fed.__contains__)

    def _find_caches(self) -> dict[Step, list[tuple[Value, int]]]:
        """Return the caches that fused attention updates: a Cast would copy them for each token."""
        flow, main, found = self._flow, self._flow.graph.main, {}
        positions = {value: index for index, value in enumerate(self._anatomy.outputs)}

        def may_change(past: Value, present: Value) -> bool:
            return (
                past[0] is main
                and not (past in flow.maker or past in flow.graph.constants)
                and present in positions
                and not self._settings.keep.names.match(
                    str(past[1]), main.outputs[positions[present]]
                )
                and all(self._target.takes(role, self._half) for role in ("input", "output"))
            )

        for step in self._anatomy.heavy:
            pasts, results = {o.slot: o.value for o in step.inputs}, step.node.outputs
            pairs = [
                (pasts[past], (step.node.scope, results[present]))
                for past, present in step.facts.caches
                if past in pasts and present < len(results)
            ]
            if pairs and all(may_change(*pair) for pair in pairs):
                found[step] = [(past, positions[present]) for past, present in pairs]
        return found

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
        room = limit * HEADROOM if step in self._on_stream else limit
        if any(v in self._hot and settings.peaks[str(v[1])] > room for v in touched):
            return False
        return bool(self.typing.variables(step))

    def _is_supported(self, step: Step) -> bool:
        if not step.signature:
            return True
        return self._can_store and (
            self._settings.weights_only
            or self._target.supports(step.signature, self.typing.variables(step), self._half)
        )

    @cached_property
    def _can_store(self) -> bool:
        cast = signature("", "Cast", self._flow.graph.opsets.get("", USUAL_OPSET))
        return (
            cast is not None
            and self._target.supports(cast, frozenset(["T1", "T2"]), self._half)
            and self._target.takes("constant", self._half)
        )

    def _weights_read_only_by(self, steps: set[Step]) -> set[Value]:
        """Return the matrices that only these heavy steps read, perhaps after rearranging them."""
        flow, static = self._flow, self._anatomy.static
        others = (
            s for s in flow.steps if s not in steps or not (s.heavy or static.issuperset(s.outputs))
        )
        read = inputs_of(others)
        read += inputs_of(flow.upstream(read, lambda step: static.issuperset(step.outputs)))
        weights = {value for step in steps for value in step.weights if flow.count(value) > A_FEW}
        return weights.difference(read)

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
