"""Run a model as a GPU or an NPU would: each FP16 or BF16 value is really stored in its type.

onnxruntime's CPU provider drops the casts between half-precision nodes, which hides overflow.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from onnx import helper

from convert_large.pipeline.errors import ConversionError, ModelError
from convert_large.pipeline.events import Advanced, Ended, Started
from convert_large.pipeline.execution.inputs import feeds_for
from convert_large.pipeline.execution.kernels import HALVES, Kernels, element_type, is_half
from convert_large.pipeline.execution.lazy_model import LazyModel
from convert_large.pipeline.execution.loops import LOOPS
from convert_large.pipeline.graph.editing import body
from convert_large.pipeline.graph.order import reads
from convert_large.pipeline.graph.walk import Node, Scope
from convert_large.pipeline.numbers.casts import cast
from convert_large.pipeline.numbers.dtypes import Array, data_type_of, numpy_dtype
from convert_large.pipeline.numbers.limits import LARGEST, within

Observer = Callable[[Node, str, Array, bool], None]
"""Gets each float result: its node, its name, its values, and whether storing them overflowed."""

Values = ChainMap[str, Any]
_FEW = 1024


class Execution:
    def __init__(
        self, model: LazyModel, observe: Observer, on_node: Callable[[Node], None]
    ) -> None:
        self.constant, self._graph = model.constant, model.graph
        self._observe, self._on_node = observe, on_node
        self.kernels = Kernels(self._graph.model, model.read)
        self._last_reads = cache(self._find_last_reads)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        main = self._graph.main
        return dict(zip(main.outputs, self._run_graph(main, ChainMap(dict(feeds))), strict=True))

    def _run_graph(self, scope: Scope, values: Values) -> list[Any]:
        for node in self._graph.order[scope]:
            self._on_node(node)
            if node.outputs and (scope, node.outputs[0]) in self._graph.constants:
                continue
            self.run_node(node, values)
            for name in self._last_reads(scope).get(node, ()):
                values.maps[0].pop(name, None)
        return [self.fetch(scope, name, values) for name in scope.outputs]

    def _find_last_reads(self, scope: Scope) -> dict[Node, list[str]]:
        order = self._graph.order[scope]
        last = {name: node for node in order for name in (*node.outputs, *reads(node))}
        by_node: dict[Node, list[str]] = {}
        for name in last.keys() - set(scope.outputs):
            by_node.setdefault(last[name], []).append(name)
        return by_node

    def fetch(self, scope: Scope, name: str, values: Values) -> Any:
        value = scope.resolve(name)
        is_fed = value[0] is self._graph.main and name in values.maps[-1]
        if value in self._graph.constants and not is_fed:
            return self.constant(value)
        if name and name not in values:
            raise ModelError(f"nothing in the graph makes the value {name!r}.")
        return values.get(name)

    def run_node(self, node: Node, values: Values) -> None:
        scope, names = node.scope, [name for name in node.outputs if name]
        inputs = [self.fetch(scope, name, values) for name in node.inputs]
        types = [self._graph.type_of(scope, name) for name in names]
        with blaming(node):
            if node.subgraphs or node.op in _OPTIONALS:
                results = self._control(node, inputs, values)
                results = [r for name, r in zip(node.outputs, results, strict=False) if name]
            else:
                input_types = [self._graph.type_of(scope, name) for name in node.inputs]
                results = self.kernels.run(node, inputs, input_types, types)
        # An unknown operator's result has the precision of its input.
        lent = next((value.dtype for value in inputs if is_half(value)), None)
        for name, kind, result in zip(names, types, results, strict=True):
            declared = element_type(kind)
            dtype = numpy_dtype(declared) if declared in HALVES else None if declared else lent
            values[name] = self.store(node, name, result, dtype)

    def store(self, node: Node, name: str, value: Any, dtype: np.dtype[Any] | None) -> Any:
        if isinstance(value, list):
            return [self.store(node, name, item, dtype) for item in value]
        if not isinstance(value, np.ndarray) or not (value.dtype.kind == "f" or is_half(value)):
            return value
        overflowed = False
        if dtype is not None and value.dtype == np.float32:
            value, overflowed = _narrowed(value, dtype)
        self._observe(node, name, value, overflowed)
        return value

    def _control(self, node: Node, inputs: list[Any], values: Values) -> list[Any]:
        attributes = {a.name: a for a in node.proto.attribute}
        graphs = {a.name: g for a in attributes.values() for g in node.subgraphs if g.body is a.g}

        def call(name: str, *arguments: Any) -> list[Any]:
            own = {
                info.name: v for info, v in zip(body(graphs[name]).input, arguments, strict=True)
            }
            return self._run_graph(graphs[name], values.new_child(own))

        if node.op in _OPTIONALS:
            return [_OPTIONALS[node.op](inputs[0] if inputs else None)]
        if node.op == "If":
            return call("then_branch" if inputs[0].item() else "else_branch")
        if node.op not in LOOPS or (node.op == "Scan" and self._graph.opsets[""] < 9):
            raise ModelError(f"{describe(node)} has subgraphs that compare cannot step into.")
        settings = {k: helper.get_attribute_value(a) for k, a in attributes.items() if k != "body"}
        results = LOOPS[node.op](lambda *arguments: call("body", *arguments), inputs, **settings)
        return results + [self._empty(node, name) for name in node.outputs[len(results) :]]

    def _empty(self, node: Node, name: str) -> Any:
        """Return what a loop that never ran gives for a scanned output."""
        kind = self._graph.type_of(node.scope, name)
        return np.empty(0, numpy_dtype(kind)) if isinstance(kind, int) else []


def run_model(
    label: str,
    model: LazyModel,
    arrays: Mapping[str, Array],
    observe: Observer,
    emit: Callable[..., None],
) -> dict[str, Any]:
    graph = model.graph

    def on_node(node: Node) -> None:
        # Also a chance to stop, so the nodes of subgraphs report too.
        emit(Advanced(label, int(node.scope is graph.main), node.proto.name, None))

    emit(Started(label, len(graph.order[graph.main]), 0, unit="node"))
    outputs = Execution(model, observe, on_node).run(feeds_for(graph, arrays))
    emit(Ended(label))
    return outputs


def _narrowed(wide: Array, dtype: np.dtype[Any]) -> tuple[Array, bool]:
    """Return the values in a half type, and whether that made any infinite."""
    if wide.size > _FEW and within(
        flat := np.ravel(wide), LARGEST[data_type := data_type_of(dtype)]
    ):
        cast(flat, narrow := np.empty(wide.size, dtype), data_type)  # Far quicker than numpy.
        return narrow.reshape(wide.shape), False
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = wide.astype(dtype)
    return narrow, bool(np.isinf(narrow).sum() > np.isinf(wide).sum())


@contextmanager
def blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except ConversionError:
        raise
    except Exception as error:  # onnxruntime's errors share no other base.
        raise ModelError(f"{describe(node)} cannot be run: {str(error).strip()}") from error


def describe(node: Node) -> str:
    return f"{node.proto.op_type} node {node.proto.name or next(iter(node.outputs), '')!r}"


_OPTIONALS: dict[str, Callable[[Any], Any]] = {
    "Optional": lambda value: value,
    "OptionalGetElement": lambda value: value,
    "OptionalHasElement": lambda value: np.array(value is not None),
}
