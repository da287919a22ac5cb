"""Which constants are learned weights, the only ones that may lose precision. See docs/half.md."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from onnx import TensorProto

from convert_large.pipeline.graph.anatomy import Anatomy
from convert_large.pipeline.graph.editing import body
from convert_large.pipeline.graph.flow import Flow, Operand, Step, inputs_of, is_light
from convert_large.pipeline.graph.place import Place
from convert_large.pipeline.graph.walk import Node, Value
from convert_large.pipeline.numbers import traits
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.pipeline.numbers.limits import SMALLEST_NORMAL

Sampler = Callable[[Iterable[tuple[Place, range]]], Iterator[Array]]
"""Reads runs of constants' values, as float32."""

_WHOLE, _WHOLE_AT_THE_EDGE, _SAMPLE, _MORE_SAMPLES = 2**14, 2**18, 2**11, 16
_LARGEST_FORMULA = 2**23  # In values. No router or filter bank is larger.
_WIDEST_FEATURES = 256
_LARGE = 1000
"""A constant that scales or shifts values by more than this takes them near the limit of FP16."""
_LARGE_FACTOR = 100  # Factors multiply up, so less is allowed for each.
_TINY = float(SMALLEST_NORMAL[TensorProto.FLOAT16]) / 16
_BOUNDS = ("Clip", "Min", "Max")


class Seen(NamedTuple):
    peak: float
    rms: float
    is_whole: bool


class Weights:
    def __init__(self, flow: Flow, sample: Sampler) -> None:
        self._flow, self._sample = flow, sample
        self.anatomy = anatomy = Anatomy(flow)
        self.seen = self._survey()
        """What a sample of each float constant showed."""
        self.exact: dict[Step, str] = {}
        """The layers whose constants must stay as they are, each with the reason."""
        self.overridable = self._find_overridable()
        self._judge_products()
        self.origins = [*anatomy.raw_inputs(), *self._out_of_scale(), *self._judge_tables()]
        """Where values of unknown range come from."""
        self._judge_edges()

    def _find_overridable(self) -> set[Value]:
        """Return the defaults of inputs, unless the exporter simply listed every weight."""
        graph = self._flow.graph
        listed = {(graph.main, info.name) for info in body(graph.main).input} & self.seen.keys()
        weights = {value for step in self.anatomy.layers for value in step.weights}
        own = {v for v in weights if v[0] is graph.main and graph.places[v].is_initializer}
        return set() if graph.model.ir_version < 4 or own <= listed else {*listed}

    def _survey(self) -> dict[Value, Seen]:
        flow, graph = self._flow, self._flow.graph
        sizes = {
            value: math.prod(graph.shapes[value]) for value in graph.places if value in flow.readers
        }
        seen = {
            value: Seen(*traits.magnitudes(values), sizes[value] <= _WHOLE)
            for value, values in zip(sizes, self._read(sizes, _WHOLE), strict=True)
        }
        # Single rows may be empty or untrained, so look further before taking all for tiny.
        unclear = [value for value in seen if seen[value].rms < _TINY and not seen[value].is_whole]
        starts = ((v, sizes[v] // _MORE_SAMPLES * i) for v in unclear for i in range(_MORE_SAMPLES))
        samples = self._sample((graph.places[v], range(at, at + 256)) for v, at in starts)
        for value in unclear:
            found = [traits.magnitudes(next(samples)) for _ in range(_MORE_SAMPLES)]
            seen[value] = max(seen[value], Seen(*max(found), is_whole=False))
        return seen

    def _read(self, values: Iterable[Value], whole: int, count: int = _SAMPLE) -> Iterator[Array]:
        """Yield each small constant whole, and `count` values from the middle of the others."""
        graph = self._flow.graph

        def span(size: int) -> range:
            return range(size) if size <= whole else range(size // 2, min(size // 2 + count, size))

        return self._sample((graph.places[v], span(math.prod(graph.shapes[v]))) for v in values)

    def _out_of_scale(self) -> Iterator[Value]:
        """Yield the results that a constant makes very large or very small."""
        flow = self._flow
        for value, (peak, rms, _) in self.seen.items():
            if flow.is_matrix(value):  # A product adds up about this many terms.
                peak = max(peak / 16, rms * math.prod(flow.graph.shapes[value]) ** 0.25)
            if peak > _LARGE or (0 < rms < _TINY and flow.is_matrix(value)):
                for step in flow.readers[value]:
                    is_plain_table = (
                        step.facts.looks_up and rms > _TINY and self.seen[value].peak < _LARGE
                    )
                    if not (step.op in _BOUNDS or step in self.anatomy.norms or is_plain_table):
                        yield from step.outputs
                        if step.heavy and not step.facts.looks_up:
                            yield value
        for step in (s for s in self.anatomy.light if s.op in ("Mul", "Div")):
            for operand in (o for o in step.inputs if o.value in self.seen):
                peak = self.seen[operand.value].peak or 1
                factor = 1 / peak if step.op == "Div" and operand.slot else peak
                if not 1 / _LARGE_FACTOR**2 < factor < _LARGE_FACTOR:
                    yield from step.outputs

    def _judge_products(self) -> None:
        """A learned layer makes features. Those of a formula go only where small errors grow."""
        flow, anatomy = self._flow, self.anatomy
        useful, pending = set(), [*anatomy.outputs]
        for step in flow.steps:
            if not self._carries(step):
                pending += (o.value for o in step.inputs if not self._is_fragile(step, o))
        while pending:
            if (value := pending.pop()) not in useful:
                useful.add(value)
                if (maker := flow.maker.get(value)) and self._carries(maker):
                    pending += (o.value for o in maker.inputs if not self._is_fragile(maker, o))
        choices = [o.value for s in self._choosers() for o in s.inputs if o.slot in s.facts.ranks]
        within = anatomy.stream | anatomy.norms
        routers = flow.makers_beyond(choices, lambda step: is_light(step) and step not in within)
        for step in anatomy.layers:
            if step.facts.looks_up or sum(map(flow.count, step.weights)) > _LARGEST_FORMULA:
                continue
            if step in routers:
                self.exact[step] = "being a router"
            elif useful.isdisjoint(step.outputs) and any(flow.readers_of(step.outputs)):
                self.exact[step] = "being part of a formula"

    def _carries(self, step: Step) -> bool:
        """Whether a step is plain arithmetic, as opposed to a layer or an activation."""
        facts = step.facts
        plain = (
            facts.moves or facts.arithmetic or facts.sums or step.op in (*_BOUNDS, "Concat", "Pow")
        )
        return plain and not facts.norm and not step.frozen

    def _is_fragile(self, step: Step, operand: Operand) -> bool:
        """Whether a small error there can give a large one: in a logarithm, a divisor or an id."""
        facts, makers = step.facts, self._flow.maker
        if facts.sums and len(step.inputs) == 2 and not facts.norm:  # A power spectrum.
            return all(v in makers and makers[v].squares for v in inputs_of([step]))
        in_formula = operand.slot in facts.formula and step.op != "Pow" and is_light(step)
        return in_formula or operand.slot in step.exact_slots or facts.compares

    def _choosers(self) -> list[Step]:
        """Return the steps that rank values to choose some, other than one final answer."""
        flow = self._flow
        ranking = [step for step in flow.steps if step.facts.ranks]
        later: set[Node] = set()
        pending = [step.node for step in self.anatomy.heavy] if ranking else []
        while pending:  # Through integers too, which the flow leaves out.
            if (node := pending.pop()) not in later:
                later.add(node)
                sources = map(node.scope.resolve, node.inputs)
                makers = (scope.definitions.get(str(name)) for scope, name in sources)
                pending += (maker for maker in makers if isinstance(maker, Node))
        return [step for step in ranking if step.node in later or step.op == "TopK"]

    def _judge_tables(self) -> Iterator[Value]:
        """Only a table whose rows become features is learned. Yield the rows that are raw."""
        flow, anatomy = self._flow, self.anatomy

        def leading_to(values: Iterable[Value]) -> set[Step]:
            return flow.makers_beyond(values, lambda s: is_light(s) and not s.facts.sensitive)

        readers = (step for step in [*anatomy.heavy, *anatomy.norms] if not step.facts.looks_up)
        to_layers = leading_to(o.value for s in readers for o in s.inputs if o.slot != s.facts.mask)
        to_outputs = leading_to(anatomy.outputs)
        lookups = [step for step in anatomy.layers if step.facts.looks_up]
        self.exact.update((step, "being a list of values") for step in lookups if not step.weights)
        tables = [step for step in lookups if step.weights]
        samples = self._read((step.weights[0] for step in tables), 2 * _WHOLE, 2 * _WHOLE)
        for step, values in zip(tables, samples, strict=True):
            rows = anatomy.moved(step.outputs)
            uses = [s for s in flow.readers_of(rows) if rows.isdisjoint(s.outputs)]
            is_fragile = any(
                self._is_fragile(s, o) for s in uses for o in s.inputs if o.value in rows
            )
            width = flow.graph.shapes[step.weights[0]][-1]
            if uses and all(self._scales_features(use, rows) for use in uses):
                self.exact[step] = "being a table of factors"
            elif step.facts.packed:
                continue
            elif is_fragile or not (
                step in to_layers or (step in to_outputs and traits.are_noise(values))
            ):
                self.exact[step] = "being a table of values"
                yield from step.outputs
            elif width <= _WIDEST_FEATURES and traits.are_uneven(
                values[: values.size // width * width].reshape(-1, width)
            ):
                self.exact[step] = "its uneven scales"
                yield from step.outputs

    def _scales_features(self, step: Step, rows: set[Value]) -> bool:
        """As cached sines and cosines do."""
        others = set(self.anatomy.variables(step)) - rows
        return step.op in ("Mul", "RotaryEmbedding") and bool(others & self.anatomy.features)

    def _judge_edges(self) -> None:
        """Fixed transforms lie at a model's two ends, and look like layers but for their values."""
        flow, anatomy = self._flow, self.anatomy
        within = anatomy.stream | anatomy.norms
        last = flow.makers_beyond(anatomy.outputs, lambda s: is_light(s) and s not in within)
        last -= flow.makers_beyond(inputs_of(anatomy.heavy), is_light)
        raw, judged, origins = set[Value](), set[Step](), self.origins
        while origins or last:  # What a fixed transform makes of raw values is raw still.
            fresh = anatomy.spread(origins, lambda step: is_light(step) or step in self.exact)
            raw |= fresh
            edge = [
                step
                for step in {*last, *flow.readers_of(fresh)} - judged
                if step.weights and (step.facts.product or step.facts.convolution)
                if not (step.facts.packed or step in self.exact)
            ]
            judged.update(edge)
            origins, last = [], set()
            samples = self._read((step.weights[0] for step in edge), _WHOLE_AT_THE_EDGE, _WHOLE)
            for step, values in zip(edge, samples, strict=True):
                if traits.are_computed(values):
                    self.exact[step] = "being a fixed transform"
                    origins += [] if raw.isdisjoint(inputs_of([step])) else step.outputs
                elif self._is_uneven(step, values):
                    self.exact[step] = "its uneven scales"

    def _is_uneven(self, step: Step, values: Array) -> bool:
        shape = [size for size in self._flow.graph.shapes[step.weights[0]] if size > 1]
        if values.size != math.prod(shape):
            return False
        grid = values.reshape(shape)
        # A convolution's dead filters are no sign of anything.
        axes = [1] if step.facts.convolution else [0, 1]
        return any(traits.are_uneven(grid.swapaxes(a, -1).reshape(-1, shape[a])) for a in axes)
