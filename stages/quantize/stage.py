"""The Quantize stage."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable

from convert_large.pipeline import Chunk, Finding, Plan, SettingsError, Stage, Tensor, dtypes
from convert_large.pipeline.sizes import MIB
from convert_large.pipeline.walk import Value
from convert_large.stages.graph.annotations import mend_value_info
from convert_large.stages.graph.flow import Flow
from convert_large.stages.graph.inlining import inlined
from convert_large.stages.graph.opsets import raise_opset
from convert_large.stages.graph.signatures import BLOCKED_OPSET, MICROSOFT, signature
from convert_large.stages.graph.types import TypedGraph
from convert_large.stages.patterns import Keep
from convert_large.stages.quantize.kernel import NotFiniteError, pack, quantize
from convert_large.stages.quantize.rewrite import Rewrite
from convert_large.stages.quantize.scheme import CODES, SCALES, ZEROS, Scheme, parse
from convert_large.stages.quantize.selection import Site, find_sites
from convert_large.stages.targets import Target, TargetSpec, load_target, target_name

BITS = {"int4": 4, "int8": 8}
_BLOCK_SIZES = (16, 32, 64, 128, 256)  # What onnxruntime's kernels take.


class Quantize(Stage):
    """Quantize weights to `dtype`, "int4" or "int8". The arguments are the command line's.

    With no `target`, the result uses onnxruntime's quantized operators.
    """

    concurrency = None
    borrows = True
    scratch = 16 * MIB

    def __init__(
        self,
        dtype: str = "int4",
        *,
        block_size: int = 32,
        symmetric: bool = False,
        uniform_bits: bool = False,
        keep: str | Iterable[str] = (),
        keep_op: str | Iterable[str] = (),
        target: TargetSpec | None = None,
    ) -> None:
        if dtype not in BITS:
            raise SettingsError(f"--dtype must be {' or '.join(BITS)}, not {dtype!r}.")
        if block_size not in _BLOCK_SIZES:
            raise SettingsError(
                f"--block-size must be a power of two from 16 to 256, not {block_size}."
            )
        self._bits, self._block, self._symmetric = BITS[dtype], int(block_size), symmetric
        self._uniform, self._keep, self._target = uniform_bits, Keep(keep, keep_op), target
        self.identity = {
            "dtype": dtype,
            "block_size": self._block,
            "symmetric": symmetric,
            "uniform_bits": uniform_bits,
            "target": target and target_name(target),
            **self._keep.identity,
        }

    def plan(self, plan: Plan) -> None:
        target = load_target(self._target) if self._target else None
        model = inlined(plan.model, self._keep.ops)
        graph = TypedGraph(model)
        plan.notices += self._keep.unmatched(graph.walk)
        schemes, skipped = self._choose(plan, graph, target)
        if any(scheme.standard for scheme in schemes.values()) and graph.opsets[""] < BLOCKED_OPSET:
            raise_opset(model, BLOCKED_OPSET)
            plan.notices.append(f"The opset rose from {graph.opsets['']} to {BLOCKED_OPSET}.")
            schemes, skipped = self._choose(plan, graph := TypedGraph(model), target)
        plan.findings += skipped
        if schemes:
            Rewrite(plan, graph).apply(schemes)
            plan.model = model
            mend_value_info(graph)
        elif target and any(target.name in finding.reason for finding in skipped):
            raise SettingsError(f"the target {target.name} leaves no weight that can be quantized.")
        else:
            plan.notices.append("This model has no weight left to quantize.")
        if target:
            target.check_sizes(plan.model)

    def wants(self, tensor: Tensor) -> bool:
        return False  # Only those that it derives parts from.

    def treatment(self, tensor: Tensor) -> str:
        return "quantize"

    def process(self, chunk: Chunk) -> None:
        results: dict[Scheme, dict[str, list[Chunk]]] = defaultdict(lambda: defaultdict(list))
        for output in chunk.outputs:
            assert output.tensor.part
            role, scheme = parse(output.tensor.part.label)
            results[scheme][role].append(output)
        for scheme, outputs in results.items():
            self._fill(chunk, scheme, outputs)

    def _fill(self, chunk: Chunk, scheme: Scheme, outputs: dict[str, list[Chunk]]) -> None:
        rows = chunk.values.reshape(-1, scheme.columns)
        try:
            result = quantize(rows, scheme)
        except NotFiniteError:
            raise chunk.tensor.place.error(
                f"holds NaN or infinity, so it cannot be quantized. Leave it with "
                f"--keep {chunk.tensor.name!r}"
            ) from None
        codes = result.codes[: len(rows), : scheme.columns] if scheme.standard else result.codes
        for output in outputs[SCALES]:
            output.values = result.scales
        for role, items in ((CODES, codes), (ZEROS, result.zeros)):
            for output in outputs[role]:
                output.data[:] = pack(items, scheme).reshape(-1)
        error = result.error_norm / result.norm if result.norm else 0.0
        finding = Finding(
            "", f"quantized to int{scheme.bits}", rows.size, result.largest, "", error, result.norm
        )
        for output in outputs[CODES]:
            output.findings.append(finding)

    def _choose(
        self, plan: Plan, graph: TypedGraph, target: Target | None
    ) -> tuple[dict[Site, Scheme], list[Finding]]:
        """Return each site's scheme, and a finding for each matrix that stays as it is."""
        flow, schemes, reasons = Flow(graph), {}, {}
        sites = list(find_sites(flow))
        # A tied table and head are stored once, so they must agree.
        wide = {
            _identity(plan, graph, site.weight)
            for site in sites
            if site.sensitive and not self._uniform
        }
        # The 8-bit kernel rounds its input by the same blocks, and a head's input has outliers.
        heads = [site for site in sites if site.is_head and self._bits == 8 and not self._uniform]
        fine = {_identity(plan, graph, site.weight) for site in heads}
        fixed = graph.trained()
        for site in sites:
            place = graph.constants[site.weight]
            rows, columns = place.describe()[1]
            identity = _identity(plan, graph, site.weight)
            bits = 8 if identity in wide else self._bits
            block = _BLOCK_SIZES[0] if identity in fine else self._block
            standard = target is not None and not _has_fused_kernel(target, site)
            scheme = Scheme(
                rows,
                columns,
                site.axis,
                bits,
                block,
                self._symmetric,
                standard,
                site.data_type,
            )
            if site.weight in fixed or self._keep.holds(site.node, place):
                reasons[site.weight] = "a training graph" if site.weight in fixed else "--keep"
            elif place.formula:
                reasons[site.weight] = place.formula
            elif scheme.nbytes >= dtypes.byte_count(place.describe()[0], rows * columns):
                reasons[site.weight] = "being too small to gain"
            elif target and standard and not _can_dequantize(target, scheme):
                reasons[site.weight] = f"the target {target.name}"
            else:
                schemes[site] = scheme
        chosen = {site.node for site in sites}
        for step in flow.steps:
            for weight in step.weights if step.node not in chosen else ():
                reasons.setdefault(weight, f"this use in {step.op}")
        return schemes, [
            Finding(place.name, "not quantized", math.prod(place.describe()[1]), 0.0, reason)
            for weight, reason in reasons.items()
            for place in [graph.constants[weight]]
        ]


def _identity(plan: Plan, graph: TypedGraph, weight: Value) -> Hashable:
    tensor = plan.tensor_at(graph.constants[weight])
    return (tensor and tensor.root.origin) or weight


def _has_fused_kernel(target: Target, site: Site) -> bool:
    op = "GatherBlockQuantized" if site.is_table else "MatMulNBits"
    return target.has_kernel(MICROSOFT, op, site.data_type)


def _can_dequantize(target: Target, scheme: Scheme) -> bool:
    dequantize = signature("", "DequantizeLinear", BLOCKED_OPSET)
    assert dequantize
    codes = scheme.data_type(CODES)
    return target.takes("constant", codes) and target.supports(dequantize, frozenset(["T1"]), codes)
