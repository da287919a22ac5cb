"""DropQDQ: let operators that only move or select values work on the integers themselves."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import numpy as np
from onnx import TensorProto

from convert_large.pipeline import Plan, Stage
from convert_large.pipeline.graph.annotations import mend_value_info
from convert_large.pipeline.graph.editing import Editor
from convert_large.pipeline.graph.inlining import inlined
from convert_large.pipeline.graph.patterns import Keep
from convert_large.pipeline.graph.targets import TargetSpec, load_target, target_name
from convert_large.pipeline.graph.types import TypedGraph
from convert_large.pipeline.graph.walk import Node, Value
from convert_large.pipeline.numbers import dtypes
from convert_large.pipeline.numbers.dtypes import Array

_INTEGERS = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16)


class DropQDQ(Stage):
    """Remove DequantizeLinear and QuantizeLinear around such an operator, if they cancel out."""

    def __init__(
        self,
        *,
        keep: str | Iterable[str] = (),
        keep_op: str | Iterable[str] = (),
        target: TargetSpec = "onnx",
    ) -> None:
        self._keep, self._target = Keep(keep, keep_op), target
        self.identity = {"target": target_name(target), **self._keep.identity}

    def plan(self, plan: Plan) -> None:
        graph = TypedGraph(inlined(plan.model, self._keep.ops), plan.walk)
        pairs = _Pairs(plan, graph, self._target, self._keep)
        found = {
            quantize: chain
            for nodes in graph.order.values()
            for quantize in nodes
            if quantize.op == "QuantizeLinear" and (chain := pairs.chain_before(quantize))
        }
        plan.notices.append(f"`drop_qdq` removed {len(found):,} of the QuantizeLinear nodes.")
        if not found:
            return
        editor, freed = Editor(graph), []
        for quantize, (dequantize, first, *rest) in found.items():
            freed += [
                quantize.scope.resolve(name)
                for name in [*quantize.inputs[1:], first.inputs[0]]
                if name
            ]
            first.proto.input[0] = dequantize.inputs[0]
            (first, *rest)[-1].proto.output[0] = quantize.outputs[0]
        for nodes in graph.order.values():
            for node in nodes:
                if node not in found:
                    editor.keep(node)
        editor.remove_unread(freed)
        editor.finish()
        plan.model = graph.model
        mend_value_info(graph)


class _Pairs:
    def __init__(self, plan: Plan, graph: TypedGraph, target: TargetSpec, keep: Keep) -> None:
        self._plan, self._graph, self._target, self._keep = plan, graph, load_target(target), keep
        self._readers: Counter[Value] = Counter()
        for scope in graph.walk.scopes:
            names = [*scope.outputs, *(name for node in scope.nodes for name in node.inputs)]
            self._readers.update(map(scope.resolve, names))

    def chain_before(self, quantize: Node) -> list[Node] | None:
        """Return the DequantizeLinear and the operators that lead from it, if the pair can go."""
        chain, node = list[Node](), self._maker(quantize)
        while node and node.facts.integer_bits:
            # What something else reads must stay a float.
            if node.scope is not quantize.scope or self._readers[node.scope, node.outputs[0]] > 1:
                return None
            chain.insert(0, node)
            node = self._maker(node)
        if not chain or not node or node.op != "DequantizeLinear":
            return None
        data_type = self._graph.type_of(node.scope, node.inputs[0])
        if data_type not in _INTEGERS or data_type != self._graph.type_of(
            quantize.scope, quantize.outputs[0]
        ):
            return None
        assert isinstance(data_type, int)
        parameters = self._parameters(node)
        if not parameters or parameters != self._parameters(quantize):
            return None
        scale_type, scale, zero = parameters
        if not _round_trips(data_type, np.array(scale, dtypes.numpy_dtype(scale_type)), zero):
            return None
        return [node, *chain] if all(self._takes(op, data_type, scale) for op in chain) else None

    def _maker(self, node: Node) -> Node | None:
        scope, name = node.scope.resolve("".join(node.inputs[:1]))
        maker = scope.definitions.get(str(name))
        return (
            maker if isinstance(maker, Node) and maker.inputs and maker.outputs[0] == name else None
        )

    def _parameters(self, node: Node) -> tuple[int, float, int] | None:
        """Return the scale's type, the scale and the zero point, if they are single constants."""
        arrays = [self._single(node, name) for name in node.inputs[1:3] if name]
        if (
            not self._graph.signatures[node]
            or not arrays
            or node.attribute("precision", 0)
            or any(a is None for a in arrays)
        ):
            return None
        scale_type = self._graph.type_of(node.scope, node.inputs[1])
        floats = node.outputs[0] if node.op == "DequantizeLinear" else node.inputs[0]
        if not isinstance(scale_type, int) or scale_type != self._graph.type_of(node.scope, floats):
            return None
        scale, zero, *_ = [*(array.item() for array in arrays if array is not None), 0]
        return scale_type, scale, zero

    def _single(self, node: Node, name: str) -> Array | None:
        scope, _ = value = node.scope.resolve(name)
        place = self._graph.constants.get(value)
        # From IR version 4 on, an initializer that is also an input can be overridden.
        if isinstance(scope.definitions.get(name), int) and self._graph.model.ir_version >= 4:
            return None
        tensor = self._plan.tensor_at(place) if place and not place.is_sparse else None
        return self._plan.read(tensor) if tensor and tensor.size == 1 else None

    def _takes(self, node: Node, data_type: int, scale: float) -> bool:
        signature = self._graph.signatures[node]
        interpolates = node.op == "Resize" and (
            node.attribute("mode", b"nearest") != b"nearest"
            or node.attribute("coordinate_transformation_mode", b"") == b"tf_crop_and_resize"
        )
        return (
            signature is not None
            and dtypes.bits(data_type) <= node.facts.integer_bits
            and not interpolates
            # A negative scale would reverse the order.
            and not (node.facts.selects and (scale < 0 or any(node.outputs[1:])))
            and not self._keep.holds(node)
            and self._target.supports(signature, frozenset([signature.input(0)]), data_type)
        )


def _round_trips(data_type: int, scale: Array, zero: int) -> bool:
    """Say whether every integer comes back as itself. A tiny or coarse scale can prevent that."""
    limits = np.iinfo(dtypes.numpy_dtype(data_type))
    steps = np.arange(limits.min, limits.max + 1) - zero
    with np.errstate(all="ignore"):
        floats = steps.astype(scale.dtype) * scale
        return bool((np.abs((floats / scale).astype(np.float64) - steps) < 0.25).all())
