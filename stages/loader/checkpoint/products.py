"""Let each product read its matrix as the checkpoint stores it, with a row for each output.

Until every stage has planned, that is a MatMul behind a Transpose, which their rules know. Those
that are still floats then become a Gemm, which reads that order itself. So no weight is turned
around, and a table and its head can be one tensor.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container

from onnx import GraphProto, NodeProto, helper

from convert_large.pipeline.graph.editing import keep_in_order


def read_as_stored(graph: GraphProto, transposes: Container[str]) -> None:
    """`transposes` names the nodes that turn a matrix of the checkpoint."""
    readers: dict[str, list[NodeProto]] = defaultdict(list)
    for node in (nodes := list(graph.node)):
        for name in node.input:
            readers[name].append(node)
    stored = {
        node.output[0]: node.input[0]
        for node in nodes
        if node.name in transposes
        and all(
            r.op_type == "MatMul" and r.input[0] != node.output[0] for r in readers[node.output[0]]
        )
    }
    order: list[NodeProto] = []
    made: set[str] = set()

    def add(op: str, inputs: list[str], output: str, **fields: object) -> str:
        if output not in made:
            made.add(output)
            order.append(graph.node.add())
            order[-1].CopyFrom(helper.make_node(op, inputs, [output], output, **fields))  # type: ignore[arg-type]
        return output

    for node in nodes:
        if node.op_type == "MatMul" and node.input[1] in stored:
            (data, matrix), result = node.input, node.output[0]
            rows = add("Flatten", [data], f"{data}/rows", axis=-1)
            rest = add("Constant", [], "/rest", value_ints=[-1])
            outer = add("Shape", [data], f"{data}/outer", end=-1)
            shape = add("Concat", [outer, rest], f"{data}/shape", axis=0)
            node.op_type, node.input[:], node.output[:] = (
                "Gemm",
                [rows, stored[matrix]],
                [f"{result}/product"],
            )
            node.attribute.append(helper.make_attribute("transB", 1))
            order.append(node)
            add("Reshape", [node.output[0], shape], result)
        elif stored.keys().isdisjoint(node.output):
            order.append(node)
    keep_in_order(graph, order)
    graph.value_info.sort(key=lambda info: info.name in stored)
    del graph.value_info[sum(info.name not in stored for info in graph.value_info) :]
