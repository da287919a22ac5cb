"""Put new constants and nodes in the place of a constant, whichever way that is stored."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from convert_large.pipeline.graph.place import Place
from convert_large.pipeline.graph.walk import Node, Scope, Walk

Replacement = tuple[Sequence[TensorProto], Sequence[NodeProto] | None]
"""The new constants, and the nodes that make the old one's value, or None if that one stays."""


def replace_constants(model: ModelProto, find: Callable[[Place], Replacement | None]) -> None:
    first: dict[Scope, list[NodeProto]] = defaultdict(list)
    gone: dict[Scope, set[object]] = defaultdict(set)
    for place, value in Walk(model).places:
        if value and (found := find(place)):
            (scope, name), (tensors, nodes) = value, found
            if isinstance(scope.body, GraphProto):
                scope.body.initializer.extend(tensors)
                model.ir_version = max(model.ir_version, 4)  # Before, they had to be inputs too.
            else:
                first[scope] += (
                    helper.make_node("Constant", [], [t.name], value=t) for t in tensors
                )
            first[scope] += nodes or ()
            gone[scope].update([] if nodes is None else [name])
    for scope, nodes in first.items():
        body, names = scope.body, gone[scope]
        makers = {id(m.proto) for n in names if isinstance(m := scope.definitions[str(n)], Node)}
        old = {id(node.proto) for node in scope.nodes}
        body.node.extend(nodes)
        # Sorting moves the messages themselves, where a new list would copy every subgraph.
        body.node.sort(key=lambda proto: (id(proto) in old) + (id(proto) in makers))
        del body.node[len(body.node) - len(makers) :]
        for items in (body.initializer, body.input) if isinstance(body, GraphProto) else ():
            items.sort(key=lambda item: item.name in names)
            del items[sum(item.name not in names for item in items) :]
