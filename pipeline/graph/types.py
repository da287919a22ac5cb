"""The type of every value, worked out from the schemas without shapes or weights.

onnx's own inference gives up behind an unknown operator and trusts stale `value_info`.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from itertools import chain

from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    checker,
    helper,
    shape_inference,
)

from convert_large.pipeline.errors import ModelError
from convert_large.pipeline.graph.order import in_order
from convert_large.pipeline.graph.place import Place
from convert_large.pipeline.graph.signatures import (
    FLOATS,
    Signature,
    opsets_of,
    signature_of,
    type_name,
)
from convert_large.pipeline.graph.walk import Node, Scope, Value, Walk

Type = int | bytes
"""A tensor's element type, or the serialised TypeProto of a sequence, a map or an optional."""

_BY_NAME = {type_name(number): number for number in TensorProto.DataType.values()}
_CONSTANT_TYPES = {"value_int": TensorProto.INT64, "value_ints": TensorProto.INT64}


class TypedGraph:
    """A model's main graph and its subgraphs, sorted and typed. Functions are not looked into."""

    def __init__(self, model: ModelProto, walk: Walk | None = None) -> None:
        """A `walk` of this very model, if there is one, saves the time of another."""
        self.model, self.opsets = model, opsets_of(model)
        self.walk = walk if walk and walk.scopes[0].body is model.graph else Walk(model)
        _check_text(self.walk, self.opsets)
        self.main = self.walk.scopes[0]
        self.order: dict[Scope, list[Node]] = {}
        """Each graph's nodes, sorted. A graph comes before its subgraphs."""
        self.types: dict[Value, Type] = {}
        self.signatures: dict[Node, Signature | None] = {}
        self.constants: dict[Value, Place] = {}
        self.places: dict[Value, Place] = {}
        """The constants, and what each ConstantOfShape fills its result with."""
        self.shapes: dict[Value, tuple[int, ...]] = {}
        """Of those places."""
        for place, value in self.walk.places:
            if value and isinstance(value[1], str):
                maker = value[0].definitions[value[1]]
                self.types[value], self.shapes[value] = place.describe()
                self.places[value] = place
                if not isinstance(maker, Node) or maker.op == "Constant":
                    self.constants[value] = place
        self._inferred: dict[object, list[Type | None]] = {}
        self._visit(self.main, [])

    def type_of(self, scope: Scope, name: str) -> Type | None:
        return self.types.get(scope.resolve(name))

    def trained(self) -> set[Value]:
        """Return the values that training graphs read or update, and so must stay as they are."""
        names: set[str] = set()
        for training in self.model.training_info:
            bindings = (*training.initialization_binding, *training.update_binding)
            names.update(binding.key for binding in bindings)
            names.update(name for node in training.algorithm.node for name in node.input)
        return {(self.main, name) for name in names}

    def _visit(self, scope: Scope, arguments: list[Type | None]) -> None:
        graph = scope.body
        assert isinstance(graph, GraphProto)
        for index, info in enumerate(graph.input):
            kind = from_proto(info.type) or (arguments[index] if index < len(arguments) else None)
            if kind:
                self.types.setdefault((scope, info.name), kind)
        declared = _by_name([*graph.value_info, *graph.output])
        self.order[scope] = in_order(scope)
        for node in self.order[scope]:
            for name, kind in zip(node.outputs, self._outputs(node), strict=True):
                kind = kind or (from_proto(declared[name].type) if name in declared else None)
                if name and kind:
                    self.types.setdefault((scope, name), kind)

    def _outputs(self, node: Node) -> list[Type | None]:
        signature = self.signatures[node] = signature_of(node, self.opsets)
        values = [node.scope.resolve(name) for name in node.inputs]
        inputs = [self.types.get(value) for value in values]
        unknown: list[Type | None] = [None] * len(node.outputs)
        if node.subgraphs:
            return (self._through_subgraphs(node, inputs) + unknown)[: len(unknown)]
        if node.op == "Constant" or not signature:
            kinds = [_CONSTANT_TYPES.get(a.name) for a in node.proto.attribute if signature]
            return [*kinds, *unknown][: len(unknown)]
        bound = {signature.input(slot): kind for slot, kind in enumerate(inputs) if kind}
        if not signature.schema:
            floats = (slot for slot, kind in enumerate(inputs) if kind in FLOATS)
            bound = {signature.input(slot): inputs[slot] or 0 for slot in floats}
        bound.pop("", None)
        for slot, value in enumerate(values):
            # An unknown operator's result has the type of what it is combined with.
            if value[1] and not inputs[slot] and signature.input(slot) in bound:
                self.types[value] = inputs[slot] = bound[signature.input(slot)]
        outputs = [_resolve(signature, signature.output(i), bound) for i in range(len(unknown))]
        for past, present in node.facts.caches:  # It may be quantized.
            if present < len(outputs) and past < len(inputs):
                outputs[present] = inputs[past] or outputs[present]
        if all(outputs):
            return outputs
        asked = self._ask_onnx(node, signature, inputs)
        return [ours or theirs for ours, theirs in zip(outputs, asked, strict=True)]

    def _through_subgraphs(self, node: Node, inputs: list[Type | None]) -> list[Type | None]:
        if node.op == "Loop":
            inputs = [TensorProto.INT64, TensorProto.BOOL, *inputs[2:]]
        for graph in node.subgraphs:
            self._visit(graph, inputs if node.op in ("Loop", "Scan") else [])
        graph = node.subgraphs[0]
        results = [self.type_of(graph, name) for name in graph.outputs]
        if node.op == "SequenceMap":
            return [_sequence_of(kind) for kind in results]
        return {"If": results, "Scan": results, "Loop": results[1:]}.get(node.op, [])

    def _ask_onnx(
        self, node: Node, signature: Signature, inputs: list[Type | None]
    ) -> list[Type | None]:
        """Types that attributes decide, such as Cast's, and those of sequences."""
        attributes = [(a.name, a.type, a.i, a.t.data_type) for a in node.proto.attribute]
        has_type = any(kind == AttributeProto.TYPE_PROTO for _, kind, _, _ in attributes)
        key = node if has_type else (signature, *inputs, *attributes, *map(bool, node.outputs))
        if key not in self._inferred:
            known = {name: to_proto(kind) for name, kind in zip(node.inputs, inputs, strict=True)}
            results: dict[str, TypeProto] = {}
            with suppress(shape_inference.InferenceError, checker.ValidationError, ValueError):
                if signature.schema:
                    imports = list(self.model.opset_import)
                    results = shape_inference.infer_node_outputs(
                        signature.schema, node.proto, known, opset_imports=imports
                    )
            if node.op == "Cast":  # Its input may be of an unknown type.
                results = dict.fromkeys(node.outputs, to_proto(node.attribute("to", 0)))
            self._inferred[key] = [from_proto(results.get(n, TypeProto())) for n in node.outputs]
        return self._inferred[key]


def _check_text(walk: Walk, domains: Iterable[str]) -> None:
    """protobuf reads a name that is not UTF-8 as bytes, and cannot write it into a new node."""
    names = chain(
        domains,
        (name for scope in walk.scopes for name in chain(scope.definitions, scope.outputs)),
        (name for scope in walk.scopes for node in scope.nodes for name in (node.op, *node.inputs)),
    )
    if bad := next((name for name in names if not isinstance(name, str)), None):
        raise ModelError(f"the name {bad!r} is not UTF-8, so the graph cannot be rewritten.")


def from_proto(proto: TypeProto) -> Type | None:
    if proto.HasField("tensor_type"):
        return proto.tensor_type.elem_type or None
    return proto.SerializeToString() if proto.WhichOneof("value") else None


def to_proto(kind: Type | None) -> TypeProto:
    if isinstance(kind, bytes):
        return TypeProto.FromString(kind)
    return helper.make_tensor_type_proto(kind, None) if kind else TypeProto()


def _sequence_of(kind: Type | None) -> Type | None:
    return from_proto(helper.make_sequence_type_proto(to_proto(kind))) if kind else None


def _resolve(signature: Signature, variable: str, bound: dict[str, Type]) -> Type | None:
    if variable in bound:
        return bound[variable]
    allowed = signature.allowed.get(variable, frozenset())
    return _BY_NAME.get(min(allowed)) if len(allowed) == 1 else None


def _by_name(infos: Iterable[ValueInfoProto]) -> dict[str, ValueInfoProto]:
    return {info.name: info for info in infos}
