"""Give each site its scheme, or a reason to stay as it is."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Protocol

import numpy as np
from onnx import TensorProto

from convert_large.pipeline import Finding, Tensor
from convert_large.pipeline.graph.flow import Flow, Step
from convert_large.pipeline.graph.operators import MICROSOFT
from convert_large.pipeline.graph.patterns import Keep
from convert_large.pipeline.graph.place import Place
from convert_large.pipeline.graph.signatures import BLOCKED_OPSET, BROADCASTING_OPSET, signature
from convert_large.pipeline.graph.sites import EXPERT_SLOTS, Kind, Site, find_sites
from convert_large.pipeline.graph.targets import Target
from convert_large.pipeline.graph.types import TypedGraph
from convert_large.pipeline.graph.walk import Value
from convert_large.pipeline.graph.weights import Weights
from convert_large.pipeline.numbers import dtypes
from convert_large.stages.quantize import selection
from convert_large.stages.quantize.scheme import CODES, Layout, Scheme

BLOCK_SIZES = (16, 32, 64, 128, 256)  # What onnxruntime's kernels take.


@dataclass(frozen=True)
class QuantizeSettings:
    bits: int
    block: int
    symmetric: bool
    uniform_bits: bool
    round_activations: bool
    keep: Keep


class Constants(Protocol):
    """A plan, or a model that is being run."""

    def tensor_at(self, place: Place) -> Tensor | None: ...

    def sample(self, wanted: Iterable[tuple[Place, range]]) -> Iterator[dtypes.Array]: ...


class Choice:
    def __init__(
        self,
        plan: Constants,
        graph: TypedGraph,
        settings: QuantizeSettings,
        target: Target | None,
        bearing: Mapping[str, bool],
    ) -> None:
        """`bearing` says which matrices bore a rounded input in calibration, by name."""
        self._plan, self.graph, self._settings, self.target = plan, graph, settings, target
        self._weights = weights = Weights(Flow(graph), plan.sample)
        self.anatomy = anatomy = weights.anatomy
        self._trained = graph.trained()
        self.sites = sites = find_sites(anatomy)
        tensors = {site: plan.tensor_at(graph.constants[site.weight]) for site in sites}
        normalised = anatomy.normalised(weights.origins) if settings.round_activations else set()
        self._normalised = {site for site in sites if site.step.inputs[0].value in normalised}
        seen = bearing if settings.round_activations else {}
        self.rounding = {
            site
            for site, tensor in tensors.items()
            if seen.get(tensor.root.name if tensor else "", site in self._normalised)
        }
        """Those whose kernel may round its input to 8 bits, where one large feature would wipe out
        its neighbours."""
        self.fused = {site for site in sites if self._has_kernel(site)}
        """Those that one of onnxruntime's operators computes with."""

        heads = set() if settings.uniform_bits else selection.heads(anatomy)
        shares = {} if settings.uniform_bits else selection.attention_values(anatomy)
        sensitive = heads | {step for step, share in shares.items() if share == 1}
        # A tied table and head are stored once, so they must get one scheme.
        stored: dict[Hashable, list[Site]] = {}
        for site, tensor in tensors.items():
            stored.setdefault((tensor and tensor.stored_at) or site.weight, []).append(site)
        self.ties = list(stored.values())
        self.schemes: dict[Site, Scheme] = {}
        self._reasons: dict[Value, str] = {}
        for tied in stored.values():
            for site in tied:
                scheme = self._scheme(site, tied, sensitive, heads)
                if reason := self._reason_to_leave(site, scheme):
                    self._reasons[site.weight] = reason
                else:
                    self.schemes[site] = scheme
        self._fuse_experts()
        self._weigh_inputs()
        self.values: dict[Site, Scheme] = {}
        """For a fused projection: the scheme of its last columns, which make attention's values."""
        for site in (tied[0] for tied in stored.values() if len(tied) == 1):
            self._set_values_apart(site, shares.get(site.step, 0))
        self._explain_the_rest({layer for site in sites for layer in site.layers})

    @property
    def fixed(self) -> set[Value]:
        """The constants that must keep their values."""
        graph, readers, keep = self.graph, self.anatomy.flow.readers, self._settings.keep
        kept = (
            v
            for v, place in graph.constants.items()
            if any(keep.holds(s.node, place) for s in readers.get(v, ()))
        )
        return {*self._trained, *self._weights.overridable, *kept}

    def schemes_of(self, site: Site) -> list[Scheme]:
        return [schemes[site] for schemes in (self.schemes, self.values) if site in schemes]

    @property
    def skipped(self) -> list[Finding]:
        graph = self.graph
        return [
            Finding(
                graph.constants[w].name, "not quantized", math.prod(graph.shapes[w]), 0.0, reason
            )
            for w, reason in self._reasons.items()
        ]

    def _scheme(
        self, site: Site, tied: list[Site], sensitive: set[Step], heads: set[Step]
    ) -> Scheme:
        settings, shape = self._settings, self.graph.shapes[site.weight]
        products = [other for other in tied if other.kind is Kind.PRODUCT]
        is_table = len(shape) == 2 and any(other.kind is Kind.TABLE for other in tied)
        is_sensitive = any(sensitive.issuperset(other.layers) for other in tied)
        bits = 8 if is_sensitive or (is_table and not settings.uniform_bits) else settings.bits
        rounds = self.rounding.issuperset(products)
        # Even a normalised head's input has outliers, and it is rounded by the same blocks.
        is_fine = (
            settings.bits == 8
            and self._normalised.issuperset(products)
            and any(other.step in heads for other in products)
        )
        is_fused = any(other in self.fused for other in products)
        is_standard = bits == 4 and site in products and not (is_fused or is_table)
        return Scheme(
            shape,
            site.axis,
            bits,
            BLOCK_SIZES[0] if is_fine else settings.block,
            settings.symmetric,
            Layout.STANDARD if is_standard and self._can_dequantize() else Layout.PACKED,
            site.operand.data_type,
            in_halves=bits == 8 and is_fused and not rounds,
        )

    def _reason_to_leave(self, site: Site, scheme: Scheme) -> str:
        graph, target, exact = self.graph, self.target, self._weights.exact
        place, size = graph.constants[site.weight], math.prod(scheme.source)
        if site.weight in self._trained:
            return "a training graph"
        if any(self._settings.keep.holds(step.node, place) for step in (site.step, *site.layers)):
            return "`keep`"
        if site.kind is Kind.TABLE and (site.node.inputs[1], scheme.source[0]) in self._coded_rows:
            return "being the scales of a quantized table"
        if site.weight in self._weights.overridable:
            return "being an input's default"
        if reason := next((exact[step] for step in site.layers if step in exact), ""):
            return reason
        if scheme.nbytes >= dtypes.byte_count(place.describe()[0], size):
            return "being too small to gain"
        if graph.opsets.get("", BROADCASTING_OPSET) < BROADCASTING_OPSET:
            return f"an opset below {BROADCASTING_OPSET}"
        if target and not target.takes("constant", scheme.data_type(CODES)):
            return f"the target {target.name}"
        return ""

    @cached_property
    def _coded_rows(self) -> set[tuple[str, int]]:
        """The indices with which tables of bytes are read, each with the table's length."""
        graph = self.graph
        nodes = (node for nodes in graph.order.values() for node in nodes if node.facts.looks_up)
        tables = ((node, node.scope.resolve(node.inputs[0])) for node in nodes if node.inputs[1:])
        return {
            (node.inputs[1], graph.shapes[table][0])
            for node, table in tables
            if table in graph.constants
            and len(graph.shapes[table]) > 1
            and graph.types[table] in (TensorProto.UINT8, TensorProto.INT8)
        }

    def _has_kernel(self, site: Site) -> bool:
        op = {Kind.PRODUCT: "MatMulNBits", Kind.EXPERTS: "QMoE"}.get(site.kind)
        target, data_type = self.target, site.operand.data_type
        return op is not None and (target is None or target.has_kernel(MICROSOFT, op, data_type))

    def _can_dequantize(self) -> bool:
        dequantize, target = signature("", "DequantizeLinear", BLOCKED_OPSET), self.target
        codes = TensorProto.INT4 if self._settings.symmetric else TensorProto.UINT4
        return bool(
            target
            and dequantize
            and target.takes("constant", codes)
            and target.supports(dequantize, frozenset(["T1"]), codes)
        )

    def _fuse_experts(self) -> None:
        """QMoE takes all of a node's weights, in whole blocks, and with 8 bits always rounds."""
        nodes: dict[Step, list[Site]] = {}
        for site in (site for site in self.fused if site.kind is Kind.EXPERTS):
            nodes.setdefault(site.step, []).append(site)
        for step, sites in nodes.items():
            count = sum(operand.slot in EXPERT_SLOTS for operand in step.inputs)
            schemes = [self.schemes[site] for site in sites if site in self.schemes]
            bits = {scheme.bits for scheme in schemes}
            if (
                len(schemes) == count
                and self.graph.opsets.get("", 0) >= 10  # For TopK.
                and not step.node.attribute("use_sparse_mixer", 0)
                and not any(scheme.inner % scheme.block for scheme in schemes)
                and (bits == {4} or (bits == {8} and sites[0] in self.rounding))
            ):
                self.schemes |= {s: replace(self.schemes[s], layout=Layout.EXPERTS) for s in sites}
            else:
                self.fused.difference_update(sites)

    def _set_values_apart(self, site: Site, share: Fraction | int) -> None:
        scheme = self.schemes.get(site)
        if not scheme or scheme.bits != 4 or site.axis or site not in self.fused:
            return
        if self.graph.opsets.get("", 0) < 11:  # Concat counts axes from the end only since then.
            return
        if 0 < (first := int(scheme.columns * (1 - share))) < scheme.columns:
            self.schemes[site] = replace(scheme, only=range(first))
            in_halves, rest = site not in self.rounding, range(first, scheme.columns)
            self.values[site] = replace(scheme, only=rest, bits=8, in_halves=in_halves)

    def _weigh_inputs(self) -> None:
        """A norm's gain says how large each of a product's inputs will be, with no data."""
        graph, gains = self.graph, {}
        for site, scheme in self.schemes.items():
            if scheme.bits == 4 and site.kind is Kind.PRODUCT:
                gain = selection.norm_gain(self.anatomy, site.step.inputs[0].value)
                readers = self.anatomy.flow.readers[site.weight]
                if gain and math.prod(graph.shapes[gain]) == scheme.inner and len(readers) == 1:
                    gains[site] = graph.constants[gain], range(scheme.inner)
        for site, values in zip(gains, self._plan.sample(gains.values()), strict=True):
            if np.isfinite(values).all() and (peak := np.abs(values).max()):
                importance = np.abs(values / peak).clip(min=0.01)  # Squares did worse on GPT-2.
                self.schemes[site] = replace(self.schemes[site], importance=importance.tobytes())

    def _explain_the_rest(self, served: set[Step]) -> None:
        for step in self.anatomy.layers:
            # Scales are no weights, and nor are the sines and cosines that attention reads.
            if step not in served and not step.facts.packed and step.op != "GroupQueryAttention":
                reason = self._weights.exact.get(
                    step, f"being read by {step.op} in a way that needs floats"
                )
                self._reasons |= {w: reason for w in step.weights if w not in self._reasons}
