"""Which steps must stay float32, found from the graph's structure alone. See docs/half.md."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from onnx import TensorProto

from convert_large.pipeline.graph.flow import CARRY, Flow, Step, outputs_of
from convert_large.pipeline.graph.signatures import FLOAT
from convert_large.pipeline.graph.uses import A_FEW
from convert_large.pipeline.graph.walk import Value

_SMALL_INTEGERS = (TensorProto.BOOL, TensorProto.INT8, TensorProto.UINT8)

Misfits = Callable[[Value], bool]
"""Says whether a constant has values that the half type would ruin."""


class Rules:
    def __init__(
        self, flow: Flow, misfits: Misfits, features: list[Value], hot: list[Value]
    ) -> None:
        """`features` are the float inputs that stay wide; `hot` values are known to be large."""
        self._flow = flow
        self.float32: set[Step] = set()
        self._exact()
        self._without_features()
        near_sensitive = self._sensitive()
        self.residual_products = self._find_residual_products(near_sensitive)
        """The heavy steps whose results join the residual stream."""
        self._squared_inputs()
        self._quantized()
        self._source_upcasts()
        self._before_first_weights(features)
        self._wide([*hot, *self._wide_values()])
        # Last, so that only the constants that are still in question are read.
        self._wide(list(self._misfit_constants(misfits)))

    def _exact(self) -> None:
        """Rules 2 and 5: angles, positions and coordinates, and all that they are computed from."""
        flow, values = self._flow, []
        for step in flow.steps:
            makes_integers = step.op in ("Cast", "CastLike") and not step.outputs
            slots = (0,) if makes_integers else step.facts.exact
            values += [operand.value for operand in step.inputs if operand.slot in slots]
            if 0 in slots:
                self.float32.add(step)
        # A rotary angle is a MatMul of frequencies and positions, which has no weight matrix.
        self.float32 |= flow.upstream(values, lambda step: not step.weights)

    def _without_features(self) -> None:
        """Rule 2: whatever depends on neither weights nor features, such as masks."""
        flow = self._flow
        sources = [
            value
            for value in flow.readers
            if (
                flow.count(value) > A_FEW
                if value in flow.constant_behind
                else value not in flow.maker
            )
        ]
        sources += outputs_of(step for step in flow.steps if step.frozen or step.weights)
        alive = flow.downstream(sources, lambda step: True)
        self.float32.update(step for step in flow.steps if step not in alive and not step.weights)

    def _sensitive(self) -> set[Step]:
        """Rules 1 and 3: norms, Softmax and divisors, back to the last heavy step."""
        flow, values = self._flow, []
        for step in flow.steps:
            if step.facts.sensitive or self._is_square(step):
                self.float32.add(step)
                values += [operand.value for operand in step.inputs]
            elif self._divides_by_variable(step):
                values.append(step.inputs[-1].value)
        leading = flow.upstream(values, _is_light)
        self.float32 |= leading
        return leading

    def _find_residual_products(self, near_sensitive: set[Step]) -> set[Step]:
        """Rule 4: the weights' products that are added to another variable, as a skip connection's.

        A convolution counts only if a norm follows. Without one, nothing lets the stream grow.
        """
        flow, residual_products = self._flow, set()
        sums = [s for s in flow.steps if s.facts.sums and len(flow.variables(s)) > 1]
        # GELU's x + x³ looks like a skip connection.
        cubes = outputs_of(step for step in flow.steps if step.op == "Pow")
        polynomials = set(flow.readers_of(outputs_of(flow.downstream(cubes, flow.passes_on))))
        sums = [step for step in sums if step not in polynomials]
        normed = [s for s in sums if s in near_sensitive or s.facts.sensitive]
        for steps, kind in ((sums, "product"), (normed, "convolution")):
            terms = [operand.value for step in steps for operand in step.inputs]
            makers = flow.makers_beyond(terms, flow.passes_on)
            residual_products |= {
                maker for maker in makers if getattr(maker.facts, kind) and maker.weights
            }
        for step in flow.steps:  # A Gemm can add the stream itself.
            if (
                step.op == "Gemm"
                and step.weights
                and any(o.slot == 2 for o in flow.variables(step))
            ):
                residual_products.add(step)
        # The product of a gated feed-forward layer is as large as what that makes of it.
        gates = (
            flow.maker.get(o.value) for step in residual_products for o in flow.variables(step)
        )
        self.float32.update(gate for gate in gates if gate and gate.op == "Mul")
        return residual_products

    def _squared_inputs(self) -> None:
        """A product with sums of squares, as from a power spectrum to mel bands, overflows."""
        flow = self._flow
        squares = outputs_of(
            step
            for step in flow.steps
            if step.op in ("Pow", "ReduceSumSquare") or self._is_square(step)
            if step.inputs and not self._is_bounded(step.inputs[0].value)
            if not self._made_by(step.inputs[0].value, ("Add", "ReduceSum"))  # That is a root.
        )
        summed = flow.downstream(squares, lambda s: s.op in ("Add", "ReduceSum") or s.facts.moves)
        for step in flow.readers_of([*squares, *outputs_of(summed)]):
            if step.heavy and step not in self.residual_products:
                self.float32.add(step)

    def _source_upcasts(self) -> None:
        """Where the source casts up to float32, its author meant it."""
        flow, types = self._flow, self._flow.graph.types

        def is_float32(step: Step) -> bool:
            return not step.heavy and all(operand.data_type == FLOAT for operand in step.inputs)

        upcast = [
            step
            for step in filter(is_float32, flow.steps)
            if any(types[operand.value] != FLOAT for operand in flow.variables(step))
        ]
        self.float32.update(upcast, flow.downstream(outputs_of(upcast), is_float32))

    def _before_first_weights(self, features: list[Value]) -> None:
        """Raw inputs may have any range until the model has normalised them."""
        flow = self._flow
        heavy_inputs = (o.value for step in flow.steps if step.heavy for o in step.inputs)
        leading = flow.upstream(heavy_inputs, _is_light)
        self.float32 |= flow.downstream(features, leading.__contains__, _is_unbounded)

    def _wide_values(self) -> Iterator[Value]:
        """Yield the values that may not fit, and hold the steps that make them in float32."""
        flow = self._flow
        for step in flow.steps:
            node = step.node
            from_integers = (
                step.op in ("Cast", "CastLike")
                and flow.graph.type_of(node.scope, node.inputs[0]) not in _SMALL_INTEGERS
            )
            if step in self.residual_products:
                yield from step.outputs
            elif (
                step.frozen
                or from_integers
                or step.op == CARRY
                or step.facts.unbounded
                or _accumulates_or_shows_mask(step)
                or self._is_square(step)
                or self._divides_by_variable(step)
                or (step.heavy and step in self.float32)
            ):
                self.float32.add(step)
                yield from step.outputs

    def _misfit_constants(self, misfits: Misfits) -> Iterator[Value]:
        """Rule 3: a finite constant never becomes infinite, nor an epsilon zero."""
        flow = self._flow
        for step in flow.steps:
            if step.op == "ConstantOfShape":
                yield from filter(misfits, step.outputs)
        weights = {value for step in flow.steps for value in step.weights}
        for value in flow.graph.constants:
            readers = [step for step in flow.readers.get(value, ()) if not step.weights]
            is_mask = readers and flow.count(value) <= A_FEW
            in_question = is_mask or any(step not in self.float32 for step in readers)
            if in_question and value not in weights and misfits(value):
                yield value

    def _wide(self, values: list[Value]) -> None:
        """Keep values in float32 until a step bounds them, or a heavy one needs them."""
        flow = self._flow
        reached = flow.downstream(values, _is_light, _is_unbounded)
        self.float32 |= reached
        wide = {*values, *outputs_of(filter(_is_unbounded, reached))}
        # Fused attention adds its mask inside.
        self.float32.update(
            step
            for step in flow.readers_of(wide)
            if any(o.value in wide and o.slot == step.facts.mask for o in step.inputs)
        )

    def _quantized(self) -> None:
        """Runtimes fuse DequantizeLinear into its reader, unless a Cast comes between."""
        flow = self._flow
        values = outputs_of(step for step in flow.steps if step.op == "DequantizeLinear")
        values += outputs_of(flow.downstream(values, lambda step: step.facts.moves))
        self.float32.update(step for step in flow.readers_of(values) if not step.weights)

    def _is_square(self, step: Step) -> bool:
        return (
            step.op == "Mul"
            and len(step.inputs) == 2
            and step.inputs[0].value == step.inputs[1].value
        )

    def _divides_by_variable(self, step: Step) -> bool:
        return step.op == "Div" and any(operand.slot == 1 for operand in self._flow.variables(step))

    def _is_bounded(self, value: Value) -> bool:
        return value in self._flow.maker and self._flow.maker[value].facts.bounded

    def _made_by(self, value: Value, ops: Iterable[str]) -> bool:
        return value in self._flow.maker and self._flow.maker[value].op in ops


def _accumulates_or_shows_mask(step: Step) -> bool:
    if step.op in ("ScatterND", "ScatterElements"):
        return step.node.attribute("reduction", b"none") != b"none"
    return step.op.endswith("Attention") and any(step.node.outputs[3:])  # The raw scores.


def _is_light(step: Step) -> bool:
    return not step.heavy


def _is_unbounded(step: Step) -> bool:
    return not step.facts.bounded
