"""Replace calls to local functions by their bodies, whose right types depend on the caller."""

from __future__ import annotations

from collections.abc import Container

from onnx import FunctionProto, ModelProto, inliner

from convert_large.pipeline.errors import ModelError
from convert_large.pipeline.graph.walk import Scope, Walk

MAX_NODES = 5_000_000


def inlined(model: ModelProto, keep: Container[str] = ()) -> ModelProto:
    """Return a copy without calls, but for those named in `keep`; or the model, if it has none."""
    if not model.functions:
        return model
    model, original = ModelProto(), model
    model.CopyFrom(original)
    tried: set[tuple[str, str]] = set()
    while outermost := _prepare(Walk(model), keep, tried):
        try:
            model = inliner.inline_selected_functions(model, sorted(outermost))
        except (RuntimeError, TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise ModelError(f"the model's functions cannot be inlined: {cause}") from None
        tried |= outermost
    return model


def _prepare(walk: Walk, keep: Container[str], tried: set[tuple[str, str]]) -> set[tuple[str, str]]:
    """Return the functions that no other calls, with their default attributes passed explicitly.

    onnx's inliner ignores defaults, and they can only be known from the outside in.
    """
    outermost, nested, growth = set(), set(), 0
    for scope in walk.scopes:
        function = scope.body
        if not isinstance(function, FunctionProto) or function.name in keep:
            continue
        if any(isinstance(call.scope.root.body, FunctionProto) for call in scope.callers):
            nested.add((function.domain, function.name))
            continue
        outermost.add((function.domain, function.name))
        growth += len(scope.callers) * _size(scope)
        for call in scope.callers:
            given = {attribute.name for attribute in call.proto.attribute}
            call.proto.attribute.extend(a for a in function.attribute_proto if a.name not in given)
    if growth > MAX_NODES:
        raise ModelError(f"the model's functions expand to more than {MAX_NODES:,} nodes.")
    return outermost - nested - tried


def _size(scope: Scope) -> int:
    return sum(1 + sum(map(_size, node.subgraphs)) for node in scope.nodes)
