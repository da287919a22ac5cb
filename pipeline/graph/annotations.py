"""Keep `value_info` true after a rewrite."""

from __future__ import annotations

from onnx import shape_inference

from convert_large.pipeline.graph.editing import body
from convert_large.pipeline.graph.types import TypedGraph
from convert_large.pipeline.graph.walk import Node


def mend_value_info(edited: TypedGraph) -> None:
    """Correct the element types. If shapes are stale too, keep only what cannot be inferred."""
    if not any(body(scope).value_info for scope in edited.order):
        return
    graph = TypedGraph(model := edited.model)
    for scope in graph.order:
        infos = body(scope).value_info
        for index in reversed(range(len(infos))):
            kind = graph.type_of(scope, infos[index].name)
            if infos[index].name not in scope.definitions:
                del infos[index]
            elif isinstance(kind, int) and infos[index].type.HasField("tensor_type"):
                infos[index].type.tensor_type.elem_type = kind
    try:
        shape_inference.infer_shapes(model, strict_mode=True)
    except (shape_inference.InferenceError, ValueError):
        for scope in graph.order:
            infos = body(scope).value_info
            needed = [i for i in infos if _is_opaque(graph, scope.definitions[i.name])]
            del infos[:]
            infos.extend(needed)


def _is_opaque(graph: TypedGraph, maker: Node | int | None) -> bool:
    if not isinstance(maker, Node):
        return False
    signature = graph.signatures[maker]
    return signature is None or signature.schema is None
