"""Replace the uses of weights by operators that read the packed ones."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from convert_large.pipeline import Plan
from convert_large.pipeline.graph.editing import Editor
from convert_large.pipeline.graph.operators import MICROSOFT
from convert_large.pipeline.graph.sites import EXPERT_SLOTS, Kind, Site
from convert_large.pipeline.graph.walk import Node, Scope, Value
from convert_large.pipeline.numbers import dtypes
from convert_large.stages.quantize.choice import Choice
from convert_large.stages.quantize.expansion import expand
from convert_large.stages.quantize.scheme import (
    CODES,
    LOW_CODES,
    LOW_ZEROS,
    SCALES,
    ZEROS,
    Layout,
    Scheme,
)

_ROUNDED_INPUT, _NORMALISE = {"accuracy_level": 4}, "normalize_routing_weights"


class Rewrite:
    def __init__(self, plan: Plan, choice: Choice, factors: Mapping[Site, dtypes.Array]) -> None:
        """`factors` are what a product's input is to be multiplied by."""
        self._factors = factors
        self._scaled: dict[object, str] = {}
        self._plan, self._choice, self._graph = plan, choice, choice.graph
        self._editor = Editor(self._graph)
        self._stored, self._expanded = cache(self._store), cache(self._expand)
        self._constants: dict[object, str] = {}

    def apply(self) -> None:
        choice, sites, replaced = self._choice, dict[Node, list[Site]](), []
        for site in choice.schemes:
            sites.setdefault(site.node, []).append(site)
            replaced.append(site.node.scope.resolve(site.node.inputs[site.operand.slot]))
        for node in (node for nodes in self._graph.order.values() for node in nodes):
            if node in sites:
                self._replace(node, sites[node])
            else:
                self._editor.keep(node)
        self._editor.remove_unread(replaced)
        self._editor.finish()
        if MICROSOFT not in self._graph.opsets and not choice.fused.isdisjoint(choice.schemes):
            self._graph.model.opset_import.add(domain=MICROSOFT, version=1)

    def _replace(self, node: Node, sites: list[Site]) -> None:
        site, scheme = sites[0], self._choice.schemes[sites[0]]
        if site in self._factors:
            node.proto.input[0] = self._scale_input(site, scheme)
        if site.kind is Kind.TABLE:
            self._editor.rename_last(node.scope, self._look_up(site, scheme), node.outputs[0])
        elif site.kind is Kind.PRODUCT and site in self._choice.fused:
            self._editor.rename_last(node.scope, self._multiply(site, scheme), node.outputs[0])
        elif site in self._choice.fused:
            self._fuse_experts(node, sites)
        else:
            for site in sites:
                node.proto.input[site.operand.slot] = self._floats(site)
            self._editor.keep(node)

    def _store(self, weight: Value, scheme: Scheme) -> dict[str, str]:
        """Add the tensors that the chunk half fills, and return their names by role."""
        names, whole = {}, self._plan.tensor_at(self._graph.constants[weight])
        assert whole
        for role in scheme.roles:
            suffix = f"int{scheme.bits}" if role == CODES else role
            names[role] = self._editor.fresh_name(f"{weight[1]}_{suffix}")
            data_type = scheme.data_type(role)
            proto = TensorProto(name=names[role], data_type=data_type, dims=scheme.shape(role))
            self._plan.mark_part(proto, whole, scheme.part(role))
            self._editor.add_initializer(weight[0], proto)
        return names

    def _scale_input(self, site: Site, scheme: Scheme) -> str:
        # The stand-ins of a plan without its files must not merge, so no constant is shared.
        scope, name, factors = site.node.scope, site.node.inputs[0], self._factors[site]
        if (key := (scope, name, id(factors))) not in self._scaled:
            values = factors.astype(dtypes.numpy_dtype(scheme.scale_type))
            constant = self._editor.add_constant(scope, f"{name}_factors", values)
            self._scaled[key] = self._add(scope, name, "Mul", name, constant)
        return self._scaled[key]

    def _multiply(self, site: Site, scheme: Scheme) -> str:
        node = site.node
        add = partial(self._add, node.scope, node.outputs[0])
        data = node.proto.input[0]
        data = add("Transpose", data) if node.attribute("transA", 0) else data

        def times(name: str, factor: float) -> str:
            values = np.array(factor, dtypes.numpy_dtype(scheme.scale_type))
            return name if factor == 1 else add("Mul", name, values)

        def product(scheme: Scheme) -> str:
            parts = self._stored(site.weight, scheme)
            fields = {"K": scheme.inner, "N": scheme.outer[0], "bits": scheme.stored_bits}
            fields |= _ROUNDED_INPUT if site in self._choice.rounding else {}
            call = partial(
                add, "MatMulNBits", data, domain=MICROSOFT, block_size=scheme.block, **fields
            )
            high = call(*(parts[role] for role in (CODES, SCALES, ZEROS) if role in parts))
            if not scheme.in_halves:
                return high
            return add(
                "Add", times(high, 16), call(parts[LOW_CODES], parts[SCALES], parts[LOW_ZEROS])
            )

        result = product(scheme)
        if values := self._choice.values.get(site):
            result = add("Concat", result, product(values), axis=-1)
        result = times(result, node.attribute("alpha", 1.0))
        if (bias := "".join(node.inputs[2:3])) and (beta := node.attribute("beta", 1.0)):
            result = add("Add", result, times(bias, beta))
        return result

    def _look_up(self, site: Site, scheme: Scheme) -> str:
        """Pick the rows first, and expand only those."""
        node, add = site.node, partial(self._add, site.node.scope, site.node.outputs[0])
        stored = self._stored(site.weight, scheme)
        rows = {role: add(node.op, name, node.inputs[1]) for role, name in stored.items()}
        shape, ends = add("Shape", rows[SCALES]), (np.array([0], "i8"), np.array([-1], "i8"))
        is_old = self._graph.opsets[""] < 10
        outer = add("Slice", shape, starts=[0], ends=[-1]) if is_old else add("Slice", shape, *ends)
        return expand(
            add, rows, scheme, add("Concat", outer, np.array([scheme.inner], "i8"), axis=0)
        )

    def _floats(self, site: Site) -> str:
        """Return the weight as its node wants it."""
        scheme, node = self._choice.schemes[site], site.node
        add = partial(self._add, node.scope, site.weight[1])
        weight, is_standard = self._expanded(site.weight, scheme), scheme.layout is Layout.STANDARD
        if site.kind is Kind.PRODUCT and (scheme.axis or not is_standard) != node.attribute(
            "transB", 0
        ):
            weight = add("Transpose", weight)
        if is_standard and site not in self._choice.rounding:
            weight = add("Max", weight)  # Or onnxruntime fuses a product that rounds its input.
        return weight

    def _expand(self, weight: Value, scheme: Scheme) -> str:
        # Beside the weights: onnxruntime fails to load a node that reads them from an outer graph.
        add, parts = partial(self._add, *weight, first=True), self._stored(weight, scheme)
        if scheme.layout is Layout.STANDARD:
            return add(
                "DequantizeLinear", *parts.values(), axis=scheme.axis, block_size=scheme.block
            )
        return expand(add, parts, scheme, np.array([*scheme.outer, scheme.inner], np.int64))

    def _fuse_experts(self, node: Node, sites: list[Site]) -> None:
        """QMoE takes codes, scales and a bias for each layer, and then the zero points."""
        inputs = [*node.inputs[:2], *[""] * 12]
        sites.sort(key=lambda site: site.operand.slot)
        for site in sites:
            scheme, number = self._choice.schemes[site], EXPERT_SLOTS.index(site.operand.slot)
            parts, bias = (
                self._stored(site.weight, scheme),
                node.inputs[site.operand.slot + 1 :][:1],
            )
            inputs[2 + 3 * number : 5 + 3 * number] = parts[CODES], parts[SCALES], "".join(bias)
            inputs[11 + number] = parts.get(ZEROS, "")
        fields = {
            "expert_weight_bits": scheme.bits,
            "block_size": scheme.block,
            "weights_prepacked": 0,
        }
        fields |= _ROUNDED_INPUT if site in self._choice.rounding else {}
        normalises, own = node.attribute(_NORMALISE, 0), node.proto.attribute
        fields |= {a.name: helper.get_attribute_value(a) for a in own} | {_NORMALISE: 1}
        add = partial(self._add, node.scope, node.outputs[0])
        result = add("QMoE", *inputs, domain=MICROSOFT, **fields)
        if not normalises:  # On a CPU, QMoE makes the chosen shares add up to 1 in any case.
            k, dtype = node.attribute("k", 1), dtypes.numpy_dtype(scheme.scale_type)
            chosen = self._editor.fresh_name(f"{result}_shares")
            shares = add("Softmax", node.inputs[1], axis=1)
            top = [shares, self._constant(node.scope, np.array([k], "i8"))]
            self._editor.add(node.scope, "TopK", top, chosen, more=[f"{chosen}_indices"])
            rows = add(
                "Reshape", result, np.array([-1, self._choice.schemes[sites[0]].inner], "i8")
            )
            rows = add("Mul", rows, add("MatMul", chosen, np.ones((k, 1), dtype)))
            result = add("Reshape", rows, add("Shape", result))
        self._editor.rename_last(node.scope, result, node.outputs[0])

    def _add(self, scope: Scope, stem: object, op: str, *inputs: Any, **fields: Any) -> str:
        names = [name if isinstance(name, str) else self._constant(scope, name) for name in inputs]
        return self._editor.add(
            scope, op, names, self._editor.fresh_name(f"{stem}_{op.lower()}"), **fields
        )

    def _constant(self, scope: Scope, values: dtypes.Array) -> str:
        if (key := (scope, values.dtype, values.shape, values.tobytes())) not in self._constants:
            self._constants[key] = self._editor.add_constant(scope, "constant", values)
        return self._constants[key]
