"""Put nodes in an order in which each follows what it reads."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator

from convert_large.pipeline.errors import ModelError
from convert_large.pipeline.graph.walk import Node, Scope


def reads(node: Node) -> Iterator[str]:
    """Yield the names that a node reads: its inputs, and what its subgraphs capture."""
    yield from filter(None, node.inputs)
    for graph in node.subgraphs:
        inner = (name for child in graph.nodes for name in reads(child))
        yield from (name for name in (*inner, *graph.outputs) if name not in graph.definitions)


def in_order(scope: Scope) -> list[Node]:
    """Return the scope's nodes sorted, and otherwise in the order that they had."""
    waiting_for = [0] * len(scope.nodes)
    readers: dict[Node, list[int]] = defaultdict(list)
    for index, node in enumerate(scope.nodes):
        for name in reads(node):
            if isinstance(maker := scope.definitions.get(name), Node):
                readers[maker].append(index)
                waiting_for[index] += 1
    ready = [index for index, count in enumerate(waiting_for) if not count]
    order = []
    while ready:
        order.append(scope.nodes[heapq.heappop(ready)])
        for index in readers.get(order[-1], ()):
            waiting_for[index] -= 1
            if not waiting_for[index]:
                heapq.heappush(ready, index)
    if len(order) < len(scope.nodes):
        stuck = next(node for node, count in zip(scope.nodes, waiting_for, strict=True) if count)
        raise ModelError(
            f"the graph has a cycle, at or before the node that makes {stuck.outputs}."
        )
    return order
