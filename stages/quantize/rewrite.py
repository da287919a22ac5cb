"""Replace products and lookups by operators that read the packed weights."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from onnx import TensorProto

from convert_large.pipeline import Plan
from convert_large.pipeline.graph.editing import Editor
from convert_large.pipeline.graph.operators import MICROSOFT
from convert_large.pipeline.graph.types import TypedGraph
from convert_large.pipeline.graph.walk import Node, Scope, Value
from convert_large.pipeline.numbers import dtypes
from convert_large.stages.quantize.scheme import CODES, Scheme
from convert_large.stages.quantize.selection import Site

_INT8_COMPUTE = 4  # Without this accuracy level, 8-bit MatMulNBits is 60 times slower.


class Rewrite:
    def __init__(self, plan: Plan, graph: TypedGraph) -> None:
        self._plan, self._graph, self._editor = plan, graph, Editor(graph)
        self._stored = cache(self._store)
        self._arranged = cache(self._arrange)

    def apply(self, schemes: dict[Site, Scheme]) -> None:
        sites = {site.node: site for site in schemes}
        replaced = []
        for nodes in self._graph.order.values():
            for node in nodes:
                if site := sites.get(node):
                    replaced.append(node.scope.resolve(node.inputs[0 if site.is_table else 1]))
                    self._replace(site, schemes[site])
                else:
                    self._editor.keep(node)
        self._editor.remove_unread(replaced)
        self._editor.finish()
        if MICROSOFT not in self._graph.opsets and not all(
            s.for_dequantize_linear for s in schemes.values()
        ):
            self._graph.model.opset_import.add(domain=MICROSOFT, version=1)

    def _replace(self, site: Site, scheme: Scheme) -> None:
        key = site.weight, scheme
        if scheme.for_dequantize_linear:
            self._dequantize(site, scheme, self._stored(*key))
        elif site.is_table:
            self._gather(site.node, scheme, self._stored(*key))
        else:
            self._multiply(site, scheme, self._arranged(*key))

    def _store(self, weight: Value, scheme: Scheme) -> list[str]:
        """Add the tensors that the chunk half fills, and return their names."""
        names, whole = [], self._plan.tensor_at(self._graph.constants[weight])
        assert whole
        for role in scheme.roles:
            suffix = f"int{scheme.bits}" if role == CODES else role
            names.append(self._editor.fresh_name(f"{weight[1]}_{suffix}"))
            data_type = scheme.data_type(role)
            proto = TensorProto(name=names[-1], data_type=data_type, dims=scheme.shape(role))
            self._plan.mark_part(proto, whole, scheme.part(role))
            self._editor.add_initializer(weight[0], proto)
        return names

    def _arrange(self, weight: Value, scheme: Scheme) -> list[str]:
        """Return the parts as MatMulNBits takes them. onnxruntime folds these nodes as it loads.

        Stored in the source's row order, a matrix streams, and serves as a table as well.
        """
        scope, names = weight[0], self._stored(weight, scheme)
        if scheme.axis == 0:
            names = [self._add(scope, "Transpose", [name], first=True) for name in names]
        shape = np.array([scheme.outer, scheme.blocks, scheme.block * scheme.bits // 8], np.int64)
        shape_name = self._editor.add_constant(scope, f"{names[0]}_shape", shape)
        return [self._add(scope, "Reshape", [names[0], shape_name], first=True), *names[1:]]

    def _multiply(self, site: Site, scheme: Scheme, parts: list[str]) -> None:
        node, scope = site.node, site.node.scope

        def times(name: str, factor: float) -> tuple[str, list[str], dict[str, Any]]:
            values = np.array(factor, dtypes.numpy_dtype(site.data_type))
            return "Mul", [name, self._editor.add_constant(scope, "factor", values)], {}

        data, alpha, beta = (
            node.inputs[0],
            node.attribute("alpha", 1.0),
            node.attribute("beta", 1.0),
        )
        if node.attribute("transA", 0):
            data = self._add(scope, "Transpose", [data])
        fields = {
            "K": scheme.inner,
            "N": scheme.outer,
            "bits": scheme.bits,
            "block_size": scheme.block,
        }
        fields |= {"accuracy_level": _INT8_COMPUTE} if scheme.bits == 8 else {}
        step: tuple[str, list[str], dict[str, Any]] = (
            "MatMulNBits",
            [data, *parts],
            {"domain": MICROSOFT, **fields},
        )
        if alpha != 1:
            step = times(self._add(scope, step[0], step[1], **step[2]), alpha)
        if (bias := "".join(node.inputs[2:3])) and beta:
            bias = bias if beta == 1 else self._add(scope, *times(bias, beta)[:2])
            step = "Add", [self._add(scope, step[0], step[1], **step[2]), bias], {}
        self._editor.add(scope, step[0], step[1], node.outputs[0], **step[2])

    def _gather(self, node: Node, scheme: Scheme, parts: list[str]) -> None:
        scope, padded = node.scope, scheme.inner % scheme.block
        rows = self._editor.fresh_name(f"{node.outputs[0]}_padded") if padded else node.outputs[0]
        inputs = [parts[0], node.inputs[1], *parts[1:]]
        fields: dict[str, Any] = {
            "bits": scheme.bits,
            "block_size": scheme.block,
            "quantize_axis": 1,
        }
        self._editor.add(scope, "GatherBlockQuantized", inputs, rows, domain=MICROSOFT, **fields)
        if padded:
            columns = self._editor.add_constant(
                scope, "columns", np.arange(scheme.inner, dtype="i8")
            )
            self._editor.add(scope, "Gather", [rows, columns], node.outputs[0], axis=-1)

    def _dequantize(self, site: Site, scheme: Scheme, parts: list[str]) -> None:
        node, scope = site.node, site.node.scope
        if site.is_table and scheme.bits == 8:  # Pick the rows first, and expand only those.
            rows = [self._add(scope, "Gather", [part, node.inputs[1]]) for part in parts]
            self._editor.add(
                scope, "DequantizeLinear", rows, node.outputs[0], axis=-1, block_size=scheme.block
            )
            return
        # Beside the weights: onnxruntime fails to load one that reads them from an outer graph.
        home, fields = site.weight[0], {"axis": scheme.axis, "block_size": scheme.block}
        weight = self._add(home, "DequantizeLinear", parts, first=home is not scope, **fields)
        if not site.is_table and scheme.axis != node.attribute("transB", 0):
            weight = self._add(scope, "Transpose", [weight])
        node.proto.input[0 if site.is_table else 1] = weight
        self._editor.keep(node)

    def _add(self, scope: Scope, op: str, inputs: list[str], **fields: Any) -> str:
        name = self._editor.fresh_name(f"{inputs[0]}_{op.lower()}")
        return self._editor.add(scope, op, inputs, name, **fields)
