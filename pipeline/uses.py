"""Tell weights from formula constants and shapes, by the operator and input slot that they feed.

Each rule starts at some input slots and follows the data backwards, through the operators that
it lists and across subgraphs and functions, to the constants that arrive there.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from onnx import FunctionProto, TensorProto

from convert_large.pipeline.operators import makes_integers
from convert_large.pipeline.place import Place
from convert_large.pipeline.walk import Node, Parameter, Scope, Value, Walk

Slots = Mapping[str, Container[int]]

_ALL, _AFTER_FIRST = range(2**31), range(1, 2**31)


def _slots(operators: str, slots: Container[int]) -> Slots:
    return dict.fromkeys(operators.split(), slots)


# What shape inference reads, in onnx and in onnxruntime. It cannot open a data file.
_SHAPES: Slots = {
    **_slots("Range MelWeightMatrix ConstantOfShape HannWindow HammingWindow BlackmanWindow", _ALL),
    **_slots(
        "Reshape Resize Upsample Slice Squeeze Unsqueeze Expand Tile TopK Split SplitToSequence "
        "Col2Im DFT AffineGrid CenterCropPad Unpack ExpandDims "
        "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin "
        "ReduceProd ReduceSum ReduceSumSquare",
        _AFTER_FIRST,
    ),
    **_slots("Pad STFT", (1, 3)),
    **_slots("BeamSearch WhisperBeamSearch GreedySearch Sampling", (1, 2, 3, 4)),
    "If": (0,),
    "OneHot": (0, 1),
    "MatMulFpQ4": (2,),
    "GroupQueryAttention": (6,),
}
_FORMULAS: Slots = {
    **_slots("Pow Mod Reciprocal Sqrt Log Range", _ALL),
    **_slots("Div Resize Upsample", _AFTER_FIRST),
    "BatchNormalization": (4,),  # The variance is a divisor.
    # Quantization scales. These operators take no other float constants.
    **_slots(
        "QLinearConv QLinearMatMul QGemm QLinearAdd QLinearMul QLinearAveragePool QLinearConcat "
        "QLinearGlobalAveragePool QLinearLeakyRelu QLinearReduceMean QLinearSigmoid "
        "QLinearSoftmax QLinearWhere QEmbedLayerNormalization DequantizeLinear",
        _ALL,
    ),
    **_slots("QuantizeLinear QuantizeWithOrder DequantizeWithOrder", (1,)),
    **_slots("MatMulNBits GatherBlockQuantized MatMulIntegerToFloat", (2, 3)),
    **_slots("DynamicQuantizeMatMul MatMulBnb4", (2,)),
    "QAttention": (3, 4),
    "DynamicQuantizeLSTM": (8, 10),
    "GemmFloat8": (3, 4, 5),
    "QMoE": (3, 6, 9),
    "GroupQueryAttention": (12, 13),
}
_SAME_VALUES: Slots = _slots(
    "Identity Cast CastLike Reshape Squeeze Unsqueeze Flatten Transpose Expand Tile", (0,)
)
_PRODUCTS: Slots = {
    **_SAME_VALUES,
    **_slots("Slice Gather Split", (0,)),
    **_slots("Concat Mul", _ALL),
}
_ARITHMETIC: Slots = {**_PRODUCTS, **_slots("Add Sub Div Neg Abs Floor Ceil Round", _ALL)}
_A_FEW = 8


@dataclass(frozen=True)
class _Rule:
    start: Slots
    through: Slots
    max_values: float = math.inf
    inline: bool = False


_RULES = (
    # Runtimes remove Identity nodes and then infer shapes again.
    _Rule(_SHAPES, {"Identity": (0,)}, inline=True),
    _Rule({**_FORMULAS, "Cast": (0,)}, _SAME_VALUES),
    # An embedding table also reaches a norm's Pow through arithmetic; a rotary base is small.
    _Rule({**_FORMULAS, "Cast": (0,)}, _ARITHMETIC, _A_FEW),
    _Rule({"Div": (0,)}, _SAME_VALUES, _A_FEW),
    # Tables of positions and frequencies.
    _Rule(_slots("Sin Cos Tan", (0,)), _PRODUCTS),
)


def mark_uses(walk: Walk) -> None:
    """Set `formula` and `inline` on each of the walk's places."""
    by_operator: dict[str, list[Node]] = {}
    for scope in walk.scopes:
        for node in scope.nodes:
            by_operator.setdefault(node.op, []).append(node)
    by_operator["Cast"] = [node for node in by_operator.get("Cast", ()) if makes_integers(node)]

    for rule in _RULES:
        trace = _Trace(walk, rule.through)
        for operator, slots in rule.start.items():
            for node in by_operator.get(operator, ()):
                for slot, value in _inputs(node, slots):
                    trace.follow(value, f"{operator} input {slot}")
        for place, fed in walk.places:
            if fed in trace.reached and math.prod(place.describe()[1]) <= rule.max_values:
                place.formula = place.formula or trace.reached[fed]
                place.inline |= rule.inline

    trace = _Trace(walk, {})
    for node, parameter in walk.attribute_parameters:
        trace.follow(parameter, node.op)
    for place, fed in walk.places:
        place.inline |= fed in trace.reached
    _keep_lookalikes_inline([place for place, _ in walk.places])


def _keep_lookalikes_inline(places: list[Place]) -> None:
    """onnxruntime merges equal constants of a few values, so a shape may end up as any of them."""
    shape_types: set[int] = {TensorProto.INT32, TensorProto.INT64}
    shape_types |= {place.proto.data_type for place in places if place.inline and place.formula}
    for place in places:
        if place.proto.data_type in shape_types and math.prod(place.describe()[1]) <= _A_FEW:
            place.inline = True


def _inputs(node: Node, slots: Container[int]) -> Iterator[tuple[int, Value]]:
    for slot, name in enumerate(node.inputs):
        if name and slot in slots:
            yield slot, node.scope.resolve(name)


@dataclass
class _Trace:
    """The values from which data flows, through certain operators, to the starting points."""

    walk: Walk
    through: Slots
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
        slots = self.through.get(node.op, ())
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
