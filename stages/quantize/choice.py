"""Give each site its scheme, or a reason to stay as it is."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

from convert_large.pipeline import Finding, Plan
from convert_large.pipeline.graph.flow import Flow, Step
from convert_large.pipeline.graph.operators import MICROSOFT
from convert_large.pipeline.graph.patterns import Keep
from convert_large.pipeline.graph.signatures import BLOCKED_OPSET, signature
from convert_large.pipeline.graph.targets import Target
from convert_large.pipeline.graph.types import TypedGraph
from convert_large.pipeline.graph.walk import Value
from convert_large.pipeline.graph.weights import Weights
from convert_large.pipeline.numbers import dtypes
from convert_large.stages.quantize.scheme import CODES, Scheme
from convert_large.stages.quantize.selection import Site, find_sites

BLOCK_SIZES = (16, 32, 64, 128, 256)  # What onnxruntime's kernels take.


@dataclass(frozen=True)
class QuantizeSettings:
    bits: int
    block: int
    symmetric: bool
    uniform_bits: bool
    round_activations: bool
    keep: Keep


def choose(
    plan: Plan, graph: TypedGraph, settings: QuantizeSettings, target: Target | None
) -> tuple[dict[Site, Scheme], list[Finding]]:
    """Return each site's scheme, and a finding for each matrix that stays as it is."""

    def stored(site: Site) -> Hashable:
        """A tied table and head are stored once, so they must get one scheme."""
        tensor = plan.tensor_at(graph.constants[site.weight])
        return (tensor and tensor.stored_at) or site.weight

    weights = Weights(flow := Flow(graph), plan.sample)
    # onnxruntime's quick kernels round their input to 8 bits by blocks, so that one large feature
    # wipes out its neighbours.
    normalised = (
        weights.anatomy.normalised(weights.origins) if settings.round_activations else set()
    )
    sites = list(find_sites(weights.anatomy, normalised))
    favoured = [] if settings.uniform_bits else sites
    wide = {stored(site) for site in favoured if site.sensitive}
    unrounded = {stored(site) for site in sites if not (site.is_table or site.is_normalised)}
    # Even a normalised head's input has outliers.
    fine = {stored(site) for site in favoured if site.is_head and settings.bits == 8} - unrounded
    schemes, trained = {}, graph.trained()
    reasons: dict[Value, str] = {}
    for site in sites:
        place = graph.constants[site.weight]
        source_type, (rows, columns) = place.describe()
        bits = 8 if stored(site) in wide else settings.bits
        block = BLOCK_SIZES[0] if stored(site) in fine else settings.block
        for_dequantize_linear = target is not None and not _has_fused_kernel(target, site)
        scheme = Scheme(
            rows,
            columns,
            site.axis,
            bits,
            block,
            settings.symmetric,
            for_dequantize_linear,
            site.data_type,
            in_halves=bits == 8 and stored(site) in unrounded and not for_dequantize_linear,
        )
        if site.weight in trained:
            reasons[site.weight] = "a training graph"
        elif settings.keep.holds(site.node, place):
            reasons[site.weight] = "`keep`"
        elif site.weight in weights.overridable:
            reasons[site.weight] = "being an input's default"
        elif site.step in weights.exact:
            reasons[site.weight] = weights.exact[site.step]
        elif scheme.nbytes >= dtypes.byte_count(source_type, rows * columns):
            reasons[site.weight] = "being too small to gain"
        elif target and for_dequantize_linear and not _can_dequantize(target, scheme):
            reasons[site.weight] = f"the target {target.name}"
        else:
            schemes[site] = scheme
    chosen = {site.node for site in sites}
    for step in flow.steps:
        for weight in step.weights if step.node not in chosen and _is_float_layer(step) else ():
            reasons.setdefault(weight, weights.exact.get(step, f"this use in {step.op}"))
    skipped = ((graph.constants[weight], reason) for weight, reason in reasons.items())
    return schemes, [
        Finding(place.name, "not quantized", math.prod(place.describe()[1]), 0.0, reason)
        for place, reason in skipped
    ]


def _is_float_layer(step: Step) -> bool:
    """Scales are no weights, and nor are the sines and cosines that attention reads."""
    return not step.facts.packed and step.op != "GroupQueryAttention"


def _has_fused_kernel(target: Target, site: Site) -> bool:
    op = "GatherBlockQuantized" if site.is_table else "MatMulNBits"
    return target.has_kernel(MICROSOFT, op, site.data_type)


def _can_dequantize(target: Target, scheme: Scheme) -> bool:
    dequantize = signature("", "DequantizeLinear", BLOCKED_OPSET)
    assert dequantize
    codes = scheme.data_type(CODES)
    return target.takes("constant", codes) and target.supports(dequantize, frozenset(["T1"]), codes)
