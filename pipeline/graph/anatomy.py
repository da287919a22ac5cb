"""The parts of a network, found from its structure and never from names."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property

from onnx import TensorProto

from convert_large.pipeline.graph.editing import body
from convert_large.pipeline.graph.flow import Flow, Step, inputs_of, is_light, outputs_of
from convert_large.pipeline.graph.walk import Value

_SMALL_OR_UNKNOWN = (TensorProto.BOOL, TensorProto.INT8, TensorProto.UINT8, None)
_TOTALS = ("ReduceMean", "ReduceSum", "ReduceSumSquare", "ReduceL2")


class Anatomy:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.heavy = [step for step in flow.steps if step.heavy]
        self.light = [step for step in flow.steps if not step.heavy]
        self.outputs = [flow.source_of((flow.graph.main, name)) for name in flow.graph.main.outputs]
        self.static = self._find_static()
        """The constants, and what is computed from them alone."""
        inputs: list[Value] = [(flow.graph.main, info.name) for info in body(flow.graph.main).input]
        self.float_inputs = [v for v in inputs if flow.is_float(v) and v not in self.static]
        self.layers = [s for s in self.heavy if not self.static.isdisjoint(inputs_of([s]))]
        """The heavy steps that have weights."""
        products = outputs_of(step for step in self.layers if not step.facts.looks_up)
        self.features = {*products, *outputs_of(flow.downstream(products, lambda step: True))}
        """What depends on the result of a layer, other than a table."""
        self.norms = self._find_norms()
        self.skip_connections = self._find_skip_connections()
        self.stream = self._find_stream()
        """The sums of the residual stream. Only norms read it, so nothing keeps it small."""
        softmaxes = [step for step in self.light if step.facts.softmax]
        self.scores = {
            step
            for step in flow.makers_beyond(inputs_of(softmaxes), is_light)
            if step.facts.product and len(self.variables(step)) > 1
        }
        """Attention's products of queries and keys."""
        shares = self.moved(outputs_of(softmaxes))
        self.mixers = {s for s in flow.readers_of(shares) if s.facts.product and not s.weights}
        """The products with which attention takes the mean of its values."""

    def variables(self, step: Step) -> list[Value]:
        return [operand.value for operand in step.inputs if operand.value not in self.static]

    def moved(self, values: list[Value]) -> set[Value]:
        """Return the values, with those that only rearrange, scale or mask them."""
        steps = self.flow.downstream(values, lambda s: self.flow.passes_on(s) or s.op == "Where")
        return {*values, *outputs_of(steps)}

    def raw_inputs(self) -> list[Value]:
        """Return the float inputs and the casts from integers, which may have any range."""
        return self.float_inputs + outputs_of(
            step
            for step in self.light
            if step.op in ("Cast", "CastLike")
            and self.flow.graph.type_of(step.node.scope, step.node.inputs[0])
            not in _SMALL_OR_UNKNOWN
        )

    def spread(self, raw: Iterable[Value], enters: Callable[[Step], bool] = is_light) -> set[Value]:
        """Return the raw values, with those that they reach before something tames them."""
        raw = set(raw)
        reached = self.flow.downstream(raw, lambda step: enters(step) and not self._tames(step))
        return raw.union(outputs_of(reached))

    def normalised(self, raw: Iterable[Value]) -> set[Value]:
        """Return the values inside a network of norms and layers, which no raw value joins.

        A norm of the raw inputs themselves leaves one large feature as dominant as it was.
        """
        flow = self.flow
        after_layers = flow.downstream(outputs_of(self.layers), lambda step: True)
        norms = self.norms & after_layers
        starts = [step.outputs[0] for step in norms if step.outputs]
        inside = {*starts, *outputs_of(flow.downstream(starts, lambda step: True))}

        def passes_raw(step: Step) -> bool:
            is_attention = step in self.mixers or step.facts.mask is not None
            return not is_attention and (
                step not in norms if step in self.norms else not self._tames(step)
            )

        raw = [*raw, *outputs_of(self.stream - norms)]
        return inside.difference(raw, outputs_of(flow.downstream(raw, passes_raw)))

    def _tames(self, step: Step) -> bool:
        return step.facts.bounded or step in self.norms or (step.op == "Mul" and self._masks(step))

    def _masks(self, product: Step) -> bool:
        """Integers that multiply features are masks."""
        factors = set(self.variables(product))
        others = factors - self.features
        return bool(others) and others != factors and self._from_float_inputs.isdisjoint(others)

    @cached_property
    def _from_float_inputs(self) -> set[Value]:
        return {*self.float_inputs, *outputs_of(self.flow.downstream(self.float_inputs, is_light))}

    def _find_static(self) -> set[Value]:
        static = set(self.flow.graph.constants)
        for step in self.light:
            reads = step.node.inputs[:1] if step.frozen else ()
            values = [*inputs_of([step]), *map(step.node.scope.resolve, reads)]
            if values and static.issuperset(values) and not step.node.subgraphs:
                static.update(step.outputs)
        return static

    def _find_norms(self) -> set[Step]:
        """Fused ones, and those that divide by the root of a total."""
        flow = self.flow

        def onward(steps: Iterable[Step]) -> set[Step]:
            values = outputs_of(steps := set(steps))
            return steps | flow.downstream(
                values, lambda s: is_light(s) and len(self.variables(s)) == 1
            )

        totals = onward(step for step in self.light if step.op in _TOTALS)
        roots = onward(step for step in totals if step.op in ("Sqrt", "Pow", "ReduceL2"))
        inverses = onward(step for step in roots if step.op in ("Reciprocal", "Div", "Pow"))
        spelled = {s for s in flow.readers_of(outputs_of(roots)) if s.op == "Div"}
        spelled |= {s for s in flow.readers_of(outputs_of(inverses)) if s.op == "Mul"}
        fused = (step for step in flow.steps if step.facts.norm)
        return {*fused, *(step for step in spelled if len(self.variables(step)) == 2)}

    def _find_stream(self) -> set[Step]:
        """A sum belongs to it if a norm reads its result, or one of its terms."""
        flow = self.flow
        normed = {
            *inputs_of(self.norms),
            *inputs_of(flow.upstream(inputs_of(self.norms), is_light)),
        }
        normed.difference_update(outputs_of(self.norms))
        return {
            step
            for step in self.skip_connections
            if not normed.isdisjoint([*self.variables(step), *step.outputs])
        }

    def _find_skip_connections(self) -> list[Step]:
        flow = self.flow
        # GELU's x + x³ looks like one.
        powers = outputs_of(step for step in self.light if step.op == "Pow")
        polynomials = set(flow.readers_of(outputs_of(flow.downstream(powers, flow.passes_on))))
        sums = (step for step in self.light if step.facts.sums and step not in polynomials)
        return [step for step in sums if len(self.variables(step)) > 1]
