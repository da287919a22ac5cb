"""Add nodes and constants to a typed graph, under names that nothing else has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy.typing as npt
from onnx import GraphProto, NodeProto, TensorProto, helper

from convert_large.pipeline.graph.place import Place
from convert_large.pipeline.graph.types import TypedGraph
from convert_large.pipeline.graph.walk import Node, Scope, Value
from convert_large.pipeline.numbers import dtypes

USUAL_OPSET = 17


class Editor:
    """Builds each graph's new list of nodes, in the order in which they are emitted."""

    def __init__(self, graph: TypedGraph) -> None:
        self._graph = graph
        self._taken = {name for scope in graph.walk.scopes for name in scope.definitions}
        self._taken.update(node.proto.name for nodes in graph.order.values() for node in nodes)
        self._repeats: Counter[str] = Counter()
        self._emitted: dict[Scope, list[NodeProto]] = {scope: [] for scope in graph.order}
        self._first: dict[Scope, list[NodeProto]] = {scope: [] for scope in graph.order}

    def fresh_name(self, stem: object) -> str:
        name = stem = str(stem)
        while name in self._taken:
            self._repeats[stem] += 1
            name = f"{stem}_{self._repeats[stem]}"
        self._taken.add(name)
        return name

    def keep(self, node: Node) -> None:
        """Emit one of the source's nodes. Those that are never emitted are removed."""
        self.emit(node.scope, node.proto)

    def emit(self, scope: Scope, proto: NodeProto) -> None:
        self._emitted[scope].append(proto)

    def add(
        self,
        scope: Scope,
        op: str,
        inputs: Sequence[str],
        output: str,
        *,
        first: bool = False,
        more: Sequence[str] = (),
        **fields: Any,
    ) -> str:
        """Emit a new node, or with `first` put one that reads only constants before all others.

        `more` holds stems for further outputs.
        """
        name = self.fresh_name(f"{output}/{op}")
        (self._first if first else self._emitted)[scope].append(proto := body(scope).node.add())
        proto.CopyFrom(
            helper.make_node(op, inputs, [output, *map(self.fresh_name, more)], name, **fields)
        )
        return output

    def rename_last(self, scope: Scope, old: str, new: str) -> None:
        """Let the node that was added last make a value that the graph had."""
        outputs = self._emitted[scope][-1].output
        assert outputs[0] == old
        outputs[0] = new

    def add_constant(self, scope: Scope, name: str, values: npt.NDArray[Any]) -> str:
        tensor = dtypes.to_proto(values, self.fresh_name(name))
        return self.add_initializer(scope, tensor).name

    def add_initializer(self, scope: Scope, tensor: TensorProto) -> TensorProto:
        body(scope).initializer.append(tensor)
        # Before IR version 4, every initializer had to be an input as well.
        self._graph.model.ir_version = max(self._graph.model.ir_version, 4)
        return body(scope).initializer[-1]

    def remove_unread(self, values: Iterable[Value]) -> None:
        """Remove those of the values that nothing reads any more, and what only they read."""
        readers: Counter[Value] = Counter()
        for scope in self._emitted:
            for proto in self._first[scope] + self._emitted[scope]:
                readers.update(map(scope.resolve, proto.input))
            readers.update(scope.resolve(info.name) for info in body(scope).output)
        pending, gone = list(values), set[Value]()
        while pending:
            scope, name = value = pending.pop()
            maker = scope.definitions.get(str(name))
            outputs = [(scope, o) for o in maker.outputs] if isinstance(maker, Node) else [value]
            is_input = isinstance(maker, int) and value not in self._graph.constants
            if value in gone or is_input or any(readers[output] for output in outputs):
                continue
            gone.update(outputs)
            if isinstance(maker, Node):
                pending += (read := [scope.resolve(name) for name in maker.proto.input if name])
                readers.subtract(read)
        for scope, emitted in self._emitted.items():
            emitted[:] = [p for p in emitted if not any((scope, o) in gone for o in p.output)]
            graph = body(scope)
            for items in (graph.initializer, graph.input, graph.value_info):
                # Sorting moves the messages themselves, and keeps the order of equals.
                items.sort(key=lambda item: (scope, item.name) in gone)
                del items[sum((scope, item.name) not in gone for item in items) :]

    def copy_constant(self, value: Value, name: str) -> Place:
        """Give a constant a twin, which the plan fills from the same source."""
        scope, place = value[0], self._graph.constants[value]
        graph, maker = body(scope), scope.definitions[str(value[1])]
        if isinstance(maker, Node):
            self._first[scope].append(twin := graph.node.add())
            twin.CopyFrom(maker.proto)
            twin.output[0], twin.name = name, self.fresh_name(f"{name}/Constant")
            attribute = twin.attribute[0]
            if place.floats is not None:
                return Place.of_floats(attribute, name)
            is_sparse = attribute.HasField("sparse_tensor")
            return Place(attribute.sparse_tensor.values if is_sparse else attribute.t, name)
        if place.is_initializer:
            tensor = self.add_initializer(scope, place.proto)
        else:
            sparse = next(s for s in graph.sparse_initializer if s.values is place.proto)
            graph.sparse_initializer.append(sparse)
            tensor = graph.sparse_initializer[-1].values
        tensor.name = name
        return Place(tensor, name)

    def finish(self) -> None:
        if "" not in self._graph.opsets:  # A model of ai.onnx.ml operators alone.
            self._graph.model.opset_import.add(domain="", version=USUAL_OPSET)
        for scope, emitted in self._emitted.items():
            nodes = self._first[scope] + emitted
            keep_in_order(body(scope), nodes)
            names: set[str] = set()
            for proto in nodes:
                if proto.name in names and proto.name:
                    proto.name = self.fresh_name(proto.name)
                names.add(proto.name)


def keep_in_order(graph: GraphProto, nodes: Sequence[NodeProto]) -> None:
    """Leave a graph with just these of its nodes."""
    position = {id(proto): index for index, proto in enumerate(nodes)}
    # Sorting moves the messages themselves, where a new list would copy every subgraph.
    graph.node.sort(key=lambda proto: position.get(id(proto), len(nodes)))
    del graph.node[len(nodes) :]


def body(scope: Scope) -> GraphProto:
    assert isinstance(scope.body, GraphProto)
    return scope.body


def anonymous(proto: NodeProto) -> NodeProto:
    """Return a node with its slots called in0, out0 and so on, so that its like is equal to it."""
    node = NodeProto(op_type=proto.op_type, domain=proto.domain, attribute=proto.attribute)
    node.input.extend(name and f"in{i}" for i, name in enumerate(proto.input))
    node.output.extend(name and f"out{i}" for i, name in enumerate(proto.output))
    return node
