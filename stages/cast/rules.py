"""Which steps must stay float32, whatever they lie between. See docs/half.md."""

from __future__ import annotations

from convert_large.pipeline.graph.flow import Step, inputs_of, is_light, outputs_of
from convert_large.pipeline.graph.signatures import FLOAT
from convert_large.pipeline.graph.walk import Value
from convert_large.pipeline.graph.weights import Weights
from convert_large.pipeline.numbers.limits import LARGEST, SMALLEST_NORMAL

_LARGE_BIAS, _SMALL_LAYER = 16, 512 * 512


class Rules:
    def __init__(self, weights: Weights, half: int, narrow_inputs: set[Value]) -> None:
        """The `narrow_inputs` have the half type, and so are known to fit it."""
        self._weights, self._anatomy, self._flow = weights, weights.anatomy, weights.anatomy.flow
        self._half = half
        self.misfits = {value for value in weights.seen if self._is_misfit(value)}
        """The constants that the type would ruin."""
        self.exact: set[Step] = set(weights.exact)
        """The steps that stay float32 with their constants."""
        self._sensitive()
        self._constants()
        self._source_upcasts()
        self.on_stream = self._find_layers_on_stream()
        """In FP16, these compute with headroom."""
        raw = self._anatomy.spread(set(weights.origins) - narrow_inputs, self._passes_raw_on)
        self.wide = {step for step in self._anatomy.heavy if self._may_overflow(step, raw)}
        """These compute in float32 too, but their weights may be stored in the type."""
        self._biased_queries()

    def _passes_raw_on(self, step: Step) -> bool:
        """Small dense networks are often trained on unscaled data, and gain little by halving."""
        is_dense = step.facts.product and not step.facts.packed
        is_small = is_dense and 0 < sum(map(self._flow.count, step.weights)) <= _SMALL_LAYER
        return is_light(step) or is_small or step in self._weights.exact

    def _sensitive(self) -> None:
        """Where errors or values grow, back to the last heavy step."""
        flow, values = self._flow, []
        for step in flow.steps:
            divisors = [o.value for o in flow.variables(step) if o.slot] if step.op == "Div" else []
            exact = [operand.value for operand in step.inputs if operand.slot in step.exact_slots]
            values += (
                inputs_of([step]) if step.facts.sensitive or step.squares else divisors + exact
            )
            grows = (
                step.facts.unbounded or step.squares or divisors or _accumulates_or_shows_mask(step)
            )
            if step.facts.sensitive or grows or 0 in step.exact_slots:
                self.exact.add(step)
        self.exact |= flow.upstream(values, is_light)

    def _constants(self) -> None:
        flow, static = self._flow, self._anatomy.static
        for value, seen in self._weights.seen.items():
            for step in flow.readers[value]:
                # Of a large mask or table, one part says nothing about the rest.
                is_weight = static.issuperset(step.outputs) or (
                    step.heavy
                    and not any(o.slot == step.facts.mask and o.value == value for o in step.inputs)
                )
                if not (is_weight or seen.is_whole) or (value in self.misfits and not step.heavy):
                    self.exact.add(step)
        # Runtimes fuse DequantizeLinear into its reader, unless a Cast comes between.
        values = outputs_of(step for step in flow.steps if step.op == "DequantizeLinear")
        values += outputs_of(flow.downstream(values, lambda step: step.facts.moves))
        self.exact.update(step for step in flow.readers_of(values) if not step.weights)
        self.exact |= flow.upstream(inputs_of(self.exact), lambda s: static.issuperset(s.outputs))

    def _is_misfit(self, value: Value) -> bool:
        """A finite constant never becomes infinite, nor an epsilon or a small weight zero."""
        peak, rms, _ = self._weights.seen[value]
        smallest = SMALLEST_NORMAL[self._half]
        vanishes = rms < smallest / 16 if self._flow.is_matrix(value) else peak < smallest
        return bool(peak > LARGEST[self._half] or (peak and vanishes))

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
        self.exact.update(upcast, flow.downstream(outputs_of(upcast), is_float32))

    def _find_layers_on_stream(self) -> set[Step]:
        """Return those that add to a skip connection, or read the stream with no norm between.

        A convolution counts only if a norm is near. Without one, nothing lets the stream grow.
        """
        flow, anatomy = self._flow, self._anatomy
        skips = anatomy.skip_connections
        writers = {
            s for s in flow.makers_beyond(inputs_of(skips), flow.passes_on) if s.facts.product
        }
        writers |= flow.makers_beyond(inputs_of(anatomy.stream), flow.passes_on)
        writers.update(  # A Gemm can add the stream itself.
            s
            for s in anatomy.layers
            if s.op == "Gemm" and any(o.slot == 2 for o in flow.variables(s))
        )
        readers = flow.readers_of(
            anatomy.spread(outputs_of(anatomy.stream - anatomy.norms), lambda step: True)
        )
        layers = {
            step
            for step in (*writers, *readers)
            if step.weights and (step.facts.product or step.facts.convolution)
        }
        # The product of a gated feed-forward layer is as large as what that makes of it.
        gates = (flow.maker.get(value) for step in layers for value in anatomy.variables(step))
        self.exact.update(gate for gate in gates if gate and gate.op == "Mul")
        return layers

    def _may_overflow(self, step: Step, raw: set[Value]) -> bool:
        flow, anatomy, values = self._flow, self._anatomy, inputs_of([step])
        if not self.misfits.isdisjoint(values) or not (
            step.facts.looks_up or raw.isdisjoint(values)
        ):
            return True
        if (
            step.facts.product
            and len(variables := anatomy.variables(step)) > 1
            and not step.weights
        ):
            # A product of features is as large as their square.
            makers = flow.makers_beyond(variables, flow.passes_on)
            is_tame = step in anatomy.mixers or any(maker.facts.looks_up for maker in makers)
            return step in anatomy.scores or not is_tame
        return False

    def _biased_queries(self) -> None:
        """In half precision, a large bias leaves a query or key too few digits for the rest."""
        flow, seen = self._flow, self._weights.seen
        for step in flow.makers_beyond(inputs_of(self._anatomy.scores), is_light):
            biases = (o.value for o in step.inputs if o.slot > 1 and o.value in seen)
            if step.heavy and any(seen[bias].peak > _LARGE_BIAS for bias in biases):
                self.wide.add(step)


def _accumulates_or_shows_mask(step: Step) -> bool:
    if step.op in ("ScatterND", "ScatterElements"):
        return step.node.attribute("reduction", b"none") != b"none"
    return step.op.endswith("Attention") and any(step.node.outputs[3:])  # The raw scores.
