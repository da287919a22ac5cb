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
from convert_large.pipeline.graph.walk import Scope, Value
from convert_large.pipeline.numbers import dtypes
from convert_large.stages.quantize.scheme import CODES, LOW_CODES, LOW_ZEROS, SCALES, ZEROS, Scheme
from convert_large.stages.quantize.selection import Site

_INT8_COMPUTE = 4  # The accuracy level at which MatMulNBits rounds its input.

Call = tuple[str, list[str], dict[str, Any]]
"""A node that is yet to get its output's name: the operator, inputs and attributes."""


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
        if scheme.for_dequantize_linear:
            self._dequantize(site, scheme, self._stored(site.weight, scheme)[0])
        elif site.is_table:
            self._gather(site, scheme)
        else:
            self._multiply(site, scheme)

    def _store(self, weight: Value, scheme: Scheme) -> list[list[str]]:
        """Add the tensors that the chunk half fills. Name each matrix's codes, scales and zeros."""
        names, whole = {}, self._plan.tensor_at(self._graph.constants[weight])
        assert whole
        for role in scheme.roles:
            suffix = f"int{scheme.bits}" if role == CODES else role
            names[role] = self._editor.fresh_name(f"{weight[1]}_{suffix}")
            data_type = scheme.data_type(role)
            proto = TensorProto(name=names[role], data_type=data_type, dims=scheme.shape(role))
            self._plan.mark_part(proto, whole, scheme.part(role))
            self._editor.add_initializer(weight[0], proto)
        matrices = [(CODES, SCALES, ZEROS), (LOW_CODES, SCALES, LOW_ZEROS)][: 1 + scheme.in_halves]
        return [[names[role] for role in roles if role in names] for roles in matrices]

    def _arrange(self, weight: Value, scheme: Scheme) -> list[list[str]]:
        """Return the parts as MatMulNBits takes them. onnxruntime folds these nodes as it loads.

        Stored in the source's row order, a matrix streams, and serves as a table as well.
        """
        scope, matrices = weight[0], self._stored(weight, scheme)
        turned = cache(
            lambda n: n if scheme.axis else self._add(scope, "Transpose", [n], first=True)
        )
        dims = [scheme.outer, scheme.blocks, scheme.block * scheme.stored_bits // 8]
        shape = self._editor.add_constant(scope, f"{matrices[0][0]}_shape", np.array(dims, "i8"))
        return [
            [self._add(scope, "Reshape", [turned(codes), shape], first=True), *map(turned, rest)]
            for codes, *rest in matrices
        ]

    def _multiply(self, site: Site, scheme: Scheme) -> None:
        node, scope = site.node, site.node.scope
        data, alpha, beta = (
            node.inputs[0],
            node.attribute("alpha", 1.0),
            node.attribute("beta", 1.0),
        )
        if node.attribute("transA", 0):
            data = self._add(scope, "Transpose", [data])
        fields = {"K": scheme.inner, "N": scheme.outer, **_packing(scheme)}
        fields |= {"accuracy_level": _INT8_COMPUTE} if site.is_normalised else {}
        matrices = self._arranged(site.weight, scheme)
        call = self._joined(site, [("MatMulNBits", [data, *parts], fields) for parts in matrices])
        if alpha != 1:
            call = self._times(site, self._call(scope, call), alpha)
        if (bias := "".join(node.inputs[2:3])) and beta:
            bias = bias if beta == 1 else self._call(scope, self._times(site, bias, beta))
            call = "Add", [self._call(scope, call), bias], {}
        self._editor.add(scope, call[0], call[1], node.outputs[0], **call[2])

    def _gather(self, site: Site, scheme: Scheme) -> None:
        node, scope, fields = site.node, site.node.scope, {"quantize_axis": 1, **_packing(scheme)}
        lookups: list[Call] = [
            ("GatherBlockQuantized", [codes, node.inputs[1], *rest], fields)
            for codes, *rest in self._stored(site.weight, scheme)
        ]
        call = self._joined(site, lookups)
        if scheme.inner % scheme.block:  # Drop the padding.
            columns = self._editor.add_constant(
                scope, "columns", np.arange(scheme.inner, dtype="i8")
            )
            call = "Gather", [self._call(scope, call), columns], {"axis": -1}
        self._editor.add(scope, call[0], call[1], node.outputs[0], **call[2])

    def _joined(self, site: Site, calls: list[Call]) -> Call:
        """Return the one call, or the sum of those for the high and the low four bits."""
        if len(calls) == 1:
            return calls[0]
        high, low = (self._call(site.node.scope, call) for call in calls)
        return "Add", [self._call(site.node.scope, self._times(site, high, 16)), low], {}

    def _times(self, site: Site, name: str, factor: float) -> Call:
        values = np.array(factor, dtypes.numpy_dtype(site.data_type))
        return "Mul", [name, self._editor.add_constant(site.node.scope, "factor", values)], {}

    def _call(self, scope: Scope, call: Call) -> str:
        return self._add(scope, call[0], call[1], **call[2])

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
        if not (site.is_table or site.is_normalised):
            # onnxruntime would fuse the two into a product that rounds its input.
            weight = self._add(scope, "Max", [weight])
        node.proto.input[0 if site.is_table else 1] = weight
        self._editor.keep(node)

    def _add(self, scope: Scope, op: str, inputs: list[str], **fields: Any) -> str:
        name = self._editor.fresh_name(f"{inputs[0]}_{op.lower()}")
        return self._editor.add(scope, op, inputs, name, **fields)


def _packing(scheme: Scheme) -> dict[str, Any]:
    return {"domain": MICROSOFT, "bits": scheme.stored_bits, "block_size": scheme.block}
