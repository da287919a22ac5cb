"""Raise a model's opset, one node at a time.

onnx's converter rebuilds the whole model, and drops functions, metadata and unknown fields on the
way. Given a single node it can lose nothing else.
"""

from __future__ import annotations

from contextlib import suppress

from onnx import (
    GraphProto,
    ModelProto,
    TypeProto,
    ValueInfoProto,
    helper,
    shape_inference,
    version_converter,
)

from convert_large.pipeline.errors import SettingsError
from convert_large.pipeline.graph.editing import Editor, anonymous, body
from convert_large.pipeline.graph.signatures import FLOAT, signature
from convert_large.pipeline.graph.types import TypedGraph, to_proto
from convert_large.pipeline.graph.walk import Node, Walk

# Later versions of these only allow more types. They hold tensors or graphs, which must not move.
_COMPATIBLE_FROM = {
    "Constant": 1,
    "ConstantOfShape": 9,
    "If": 1,
    "Loop": 1,
    "Scan": 9,
    "SequenceMap": 17,
}
_NEED_RANK = ("Softmax", "LogSoftmax", "Hardmax")


def raise_opset(model: ModelProto, version: int) -> None:
    """Bring a model to at least `version`, or refuse. Its functions must have been inlined."""
    graph = TypedGraph(model)
    old = graph.opsets.get("", version)
    if old >= version:
        return
    if model.functions or model.training_info:
        raise _refusal(old, version, "it has functions that cannot be inlined, or training graphs")
    editor, cache = Editor(graph), dict[bytes, GraphProto | None]()
    shapes = _shapes(model) if old < 13 else {}
    for nodes in graph.order.values():
        for node in nodes:
            before, after = graph.signatures[node], signature("", node.op, version)
            if (
                not (before and before.schema and not before.domain)
                or old >= _COMPATIBLE_FROM.get(node.op, version)
                or (
                    after
                    and after.schema
                    and after.schema.since_version == before.schema.since_version
                )
            ):
                editor.keep(node)
            else:
                alone = _alone(graph, node, shapes, old)
                if (key := alone.SerializeToString()) not in cache:
                    cache[key] = _converted(alone, node, old, version)
                _splice(editor, node, cache[key])
    editor.finish()
    for opset in model.opset_import:
        if opset.domain in ("", "ai.onnx"):
            opset.version = version
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", version)])
    model.ir_version = max(model.ir_version, needed)


def _shapes(model: ModelProto) -> dict[str, TypeProto]:
    """Return the main graph's shapes. With its input's rank, an old Softmax needs no reshaping."""
    if any(node.op in _NEED_RANK for node in Walk(model).scopes[0].nodes):
        with suppress(shape_inference.InferenceError, ValueError):
            inferred = shape_inference.infer_shapes(model).graph
            return {i.name: i.type for i in (*inferred.input, *inferred.value_info)}
    return {}


def _alone(graph: TypedGraph, node: Node, shapes: dict[str, TypeProto], opset: int) -> ModelProto:
    proto = anonymous(node.proto)
    proto.ClearField("domain")  # It may be spelt "ai.onnx".
    inputs = []
    for name, alias in zip(node.inputs, proto.input, strict=True):
        kind = to_proto(graph.type_of(node.scope, name) or FLOAT)
        known = shapes.get(name) if node.scope is graph.main and node.op in _NEED_RANK else None
        if known and known.tensor_type.HasField("shape"):
            kind = helper.make_tensor_type_proto(FLOAT, [None] * len(known.tensor_type.shape.dim))
        inputs += [helper.make_value_info(alias, kind)] if name else []
    outputs = [ValueInfoProto(name=alias) for alias in proto.output if alias]
    alone = helper.make_graph([proto], "node", inputs, outputs)
    return helper.make_model(alone, opset_imports=[helper.make_opsetid("", opset)])


def _converted(alone: ModelProto, node: Node, old: int, version: int) -> GraphProto | None:
    """Return what the node becomes, or None if it stays as it is."""
    try:
        result = version_converter.convert_version(alone, version).graph
    except (
        RuntimeError,
        ValueError,
        version_converter.ConvertError,
        shape_inference.InferenceError,
    ):
        raise _refusal(old, version, f"onnx cannot convert its {node.op} nodes") from None
    return None if result.node == alone.graph.node else result


def _splice(editor: Editor, node: Node, replacement: GraphProto | None) -> None:
    if replacement is None:
        editor.keep(node)
        return
    scope, names = node.scope, {"": ""}
    names |= {f"in{i}": name for i, name in enumerate(node.inputs)}
    kept = [name for name in node.outputs if name]
    names |= {info.name: name for info, name in zip(replacement.output, kept, strict=True)}
    for tensor in replacement.initializer:
        names[tensor.name] = editor.add(
            scope, "Constant", [], editor.fresh_name(kept[0]), value=tensor
        )
    # The node itself carries on, with its name and metadata, as one of its replacements.
    successor = next((n for n in replacement.node if n.op_type == node.op), replacement.node[-1])
    for new in replacement.node:
        names |= {name: editor.fresh_name(kept[0]) for name in new.output if name not in names}
        proto = node.proto if new is successor else body(scope).node.add()
        inputs, outputs = ([names[name] for name in side] for side in (new.input, new.output))
        proto.op_type, proto.input[:], proto.output[:] = new.op_type, inputs, outputs
        del proto.attribute[:]
        proto.attribute.extend(new.attribute)
        editor.emit(scope, proto)


def _refusal(old: int, version: int, reason: str) -> SettingsError:
    return SettingsError(
        f"this target needs opset {version}, but the model cannot be raised from {old}: {reason}. "
        "Export it with a later opset, or drop `target`."
    )
