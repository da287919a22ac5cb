"""The one walk over a model: every scope in it, and every place that holds a tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    helper,
)

from convert_large.pipeline.graph.operators import UNKNOWN, Operator, operator_of
from convert_large.pipeline.graph.place import Place

T = TypeVar("T")
_INTEGERS = {n for name, n in TensorProto.DataType.items() if name.startswith(("INT", "UINT"))}
_Held = TypeVar("_Held", TensorProto, SparseTensorProto, GraphProto)
_FLOAT_ATTRIBUTES = (AttributeProto.FLOAT, AttributeProto.FLOATS)
_ORT_DOMAINS = frozenset({"", "ai.onnx", "ai.onnx.ml", "com.microsoft"})


@dataclass(frozen=True)
class Parameter:
    """An attribute of a local function, which the body reads much as it reads an input."""

    name: str


@dataclass(eq=False, slots=True)
class Node:
    """The fields of a node that analyses read, fetched from protobuf once."""

    proto: NodeProto
    scope: Scope
    op: str
    """The operator, or "" for a call to a function or to an operator of an unknown domain."""
    facts: Operator
    inputs: list[str]
    outputs: list[str]
    callee: Scope | None
    subgraphs: tuple[Scope, ...] = ()

    @property
    def makes_integers(self) -> bool:
        return self.op == "Cast" and self.attribute("to", 0) in _INTEGERS

    def attribute(self, name: str, default: T) -> T:
        for attribute in self.proto.attribute:
            if attribute.name == name and not attribute.ref_attr_name:
                value = helper.get_attribute_value(attribute)
                return value if isinstance(value, type(default)) else default
        return default

    def passes_on(self, slot: int, *, rows: bool = True) -> bool:
        """Whether the result holds this input's values, or with `rows` some that it looks up."""
        is_cast = self.op in ("Cast", "CastLike") and not self.makes_integers
        is_data = is_cast or self.facts.moves or (rows and self.facts.looks_up)
        return (is_data and slot == 0) or (rows and self.op == "Concat")


@dataclass(eq=False)
class Scope:
    """A graph or a function body: the place where value names have one meaning."""

    body: GraphProto | FunctionProto
    parent: Scope | None = None
    owner: Node | None = None
    """The If, Loop or Scan that this graph belongs to."""
    nodes: list[Node] = field(default_factory=list)
    callers: list[Node] = field(default_factory=list)
    definitions: dict[str, Node | int | None] = field(default_factory=dict)
    """For each name: the node that makes it, its input position, or None for an initializer."""

    @cached_property
    def outputs(self) -> list[str]:
        if isinstance(self.body, FunctionProto):
            return list(self.body.output)
        return [value.name for value in self.body.output]

    @property
    def root(self) -> Scope:
        return self.parent.root if self.parent else self

    def resolve(self, name: str) -> Value:
        """Return the value that a name stands for here, which may be an outer graph's."""
        scope = self
        while name not in scope.definitions and scope.parent:
            scope = scope.parent
        return scope, name


Value = tuple[Scope, str | Parameter]


class Walk:
    """An index of a model, valid until the model's graph is edited."""

    def __init__(self, model: ModelProto) -> None:
        self.scopes: list[Scope] = []
        self.places: list[tuple[Place, Value | None]] = []
        """Each tensor's place in graph order, with the value that it feeds."""
        self.handed_on: dict[Value, list[Value]] = defaultdict(list)
        """For a value or parameter: the function parameters that supply it."""
        self.attribute_parameters: list[tuple[Node, Value]] = []
        """Parameters that operators other than Constant take as an attribute."""
        self.made_twice: set[str] = set()

        self._pending = [main := Scope(model.graph)]
        self._functions = {(f.domain, f.name, f.overload): Scope(f) for f in model.functions}
        self._pending += self._functions.values()
        for training in model.training_info:
            self._pending += [Scope(training.initialization), Scope(training.algorithm, main)]
        self._float_arguments: list[tuple[Place, Value]] = []
        self._constant_parameters: list[Value] = []
        for scope in self._pending:  # Grows as subgraphs turn up.
            self._visit(scope)
        self._add_float_arguments()

    def _visit(self, scope: Scope) -> None:
        self.scopes.append(scope)
        body = scope.body
        if isinstance(body, FunctionProto):
            scope.definitions.update((name, i) for i, name in enumerate(body.input))
            for default in body.attribute_proto:
                self._visit_argument(default, scope, f"{body.name}.{default.name}")
                self._add_subgraphs(default, scope, None)
        else:
            scope.definitions.update((value.name, i) for i, value in enumerate(body.input))
            for tensor in body.initializer:
                scope.definitions.setdefault(name := tensor.name)
                self.places.append(
                    (Place(tensor, name, is_initializer=True, is_operand=True), (scope, name))
                )
            for sparse in body.sparse_initializer:
                scope.definitions.setdefault(name := sparse.values.name)
                self._add_sparse(sparse, name, (scope, name))
        for proto in body.node:
            self._visit_node(proto, scope)

    def _visit_node(self, proto: NodeProto, scope: Scope) -> None:
        domain, op = proto.domain, proto.op_type
        callee = self._functions.get((domain, op, proto.overload)) if self._functions else None
        known = domain in _ORT_DOMAINS and callee is None
        facts = operator_of(domain, op) if known else UNKNOWN
        node = Node(
            proto, scope, op if known else "", facts, proto.input[:], proto.output[:], callee
        )
        scope.nodes.append(node)
        for output in node.outputs:
            if output in scope.definitions and output:
                self.made_twice.add(str(output))
            scope.definitions[output] = node
        if callee:
            callee.callers.append(node)
        for attribute in proto.attribute[:]:  # protobuf slices quicker than it iterates.
            self._visit_attribute(attribute, node)

    def _visit_attribute(self, attribute: AttributeProto, node: Node) -> None:
        is_constant = node.op in ("Constant", "ConstantOfShape") and bool(node.outputs)
        output = (node.scope, node.outputs[0]) if is_constant else None
        if attribute.ref_attr_name:
            parameter = node.scope.root, Parameter(attribute.ref_attr_name)
            if node.callee:
                self.handed_on[node.callee, Parameter(attribute.name)].append(parameter)
            elif output:
                self.handed_on[output].append(parameter)
                self._constant_parameters.append(parameter)
            if node.op not in ("", "Constant"):
                self.attribute_parameters.append((node, parameter))
        elif output:
            name, first = node.outputs[0], len(self.places)
            if attribute.type in _FLOAT_ATTRIBUTES:
                self.places.append((Place.of_floats(attribute, name), output))
            self._add_tensors(attribute, name, output, node)
            for place, _ in self.places[first:][:1]:
                place.is_operand = node.op == "Constant" and not place.is_sparse
        elif attribute.type not in (AttributeProto.INT, AttributeProto.INTS):
            name = f"{node.proto.name or node.proto.op_type}.{attribute.name}"
            if node.callee:
                self._visit_argument(attribute, node.callee, name)
            else:
                self._add_tensors(attribute, name, None, node)
            self._add_subgraphs(attribute, node.scope, node)

    def _visit_argument(self, attribute: AttributeProto, function: Scope, name: str) -> None:
        parameter = function, Parameter(attribute.name)
        if attribute.type in _FLOAT_ATTRIBUTES:
            self._float_arguments.append((Place.of_floats(attribute, name), parameter))
        self._add_tensors(attribute, name, parameter, None)

    def _add_float_arguments(self) -> None:
        """Count a function's float attribute as a tensor if it ends up in a Constant."""
        constants = set(self._constant_parameters)
        for parameter in self._constant_parameters:  # Grows.
            fresh = set(self.handed_on.get(parameter, ())) - constants
            constants |= fresh
            self._constant_parameters += fresh
        self.places += [pair for pair in self._float_arguments if pair[1] in constants]

    def _add_tensors(
        self, attribute: AttributeProto, name: str, value: Value | None, node: Node | None
    ) -> None:
        # Kernels unpack their own attributes and cannot follow a reference to a data file.
        reader = node.op if node and node.op != "Constant" else ""
        if attribute.type not in _FLOAT_ATTRIBUTES:
            for tensor in _one_and_many(attribute, "t", attribute.tensors):
                formula = f"{reader} attribute" if reader and not value else ""
                self.places.append(
                    (Place(tensor, name, inline=bool(reader), formula=formula), value)
                )
        for sparse in _one_and_many(attribute, "sparse_tensor", attribute.sparse_tensors):
            self._add_sparse(sparse, name, value)

    def _add_sparse(self, sparse: SparseTensorProto, name: str, value: Value | None) -> None:
        self.places.append((Place(sparse.values, name, is_sparse=True), value))
        if sparse.HasField("indices"):
            self.places.append((Place(sparse.indices, f"{name}.indices", inline=True), None))

    def _add_subgraphs(self, attribute: AttributeProto, scope: Scope, node: Node | None) -> None:
        graphs = [Scope(g, scope, node) for g in _one_and_many(attribute, "g", attribute.graphs)]
        self._pending += graphs
        if node:
            node.subgraphs += tuple(graphs)


def _one_and_many(attribute: AttributeProto, single: str, many: Iterable[_Held]) -> Iterator[_Held]:
    if attribute.HasField(single):
        yield getattr(attribute, single)
    yield from many
