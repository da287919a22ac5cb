"""The Cast stage."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from convert_large.pipeline import Chunk, Finding, Plan, SettingsError, Stage, Tensor
from convert_large.pipeline.graph.editing import body
from convert_large.pipeline.graph.flow import Flow
from convert_large.pipeline.graph.inlining import inlined
from convert_large.pipeline.graph.patterns import Keep, Patterns
from convert_large.pipeline.graph.signatures import BFLOAT16, BROADCASTING_OPSET, FLOAT16
from convert_large.pipeline.graph.targets import TargetSpec, load_target, target_name
from convert_large.pipeline.graph.types import TypedGraph
from convert_large.pipeline.graph.weights import Weights
from convert_large.pipeline.numbers.casts import cast
from convert_large.pipeline.numbers.limits import LARGEST
from convert_large.pipeline.numbers.sizes import MIB
from convert_large.pipeline.stage import Tuning
from convert_large.stages.cast.policy import NEAR_LIMIT, CastSettings, Policy
from convert_large.stages.cast.rewrite import Rewrite

HALF_TYPES = {"fp16": FLOAT16, "bf16": BFLOAT16}


def half_type(dtype: str) -> int:
    if dtype not in HALF_TYPES:
        raise SettingsError(f"`dtype` must be {' or '.join(HALF_TYPES)}, not {dtype!r}.")
    return HALF_TYPES[dtype]


class Cast(Stage):
    """Convert to `dtype`, "fp16" or "bf16". The arguments are the command line's.

    `peaks` holds the largest magnitude that calibration saw in each value.
    """

    concurrency = None
    borrows = True
    _tuning = Tuning(takes_turns=True, scratch=6 * MIB)

    def __init__(
        self,
        dtype: str = "fp16",
        *,
        weights_only: bool = False,
        convert_io: bool | str | Iterable[str] = False,
        keep: str | Iterable[str] = (),
        keep_op: str | Iterable[str] = (),
        target: TargetSpec = "onnx",
        peaks: Mapping[str, float] | None = None,
    ) -> None:
        half = half_type(dtype)
        if isinstance(convert_io, bool):
            convert_io = "*" if convert_io else ()
        io, kept = Patterns(convert_io), Keep(keep, keep_op)
        limit = float(LARGEST[half]) * NEAR_LIMIT
        high = {name: float(peak) for name, peak in sorted((peaks or {}).items()) if peak > limit}
        calibration = {"inputs": getattr(peaks, "inputs", ""), "peaks": high}
        self._settings = CastSettings(half, weights_only, io, kept, high)
        self._target = target
        # What the target decides is in the planned graph, which the journal covers.
        self.identity = {
            "dtype": dtype,
            "weights_only": weights_only,
            "convert_io": io.texts,
            "target": target_name(target),
            **kept.identity,
            "calibrated": peaks is not None and calibration,
        }

    def plan(self, plan: Plan) -> None:
        settings = self._settings
        target = load_target(self._target)
        graph = TypedGraph(inlined(plan.model, settings.keep.ops), plan.walk)
        if graph.opsets.get("", BROADCASTING_OPSET) < BROADCASTING_OPSET:
            raise SettingsError(
                f"`dtype` needs opset {BROADCASTING_OPSET} or later, not {graph.opsets['']}."
            )
        boundary = [*body(graph.main).input, *body(graph.main).output]
        plan.notices += settings.keep.unmatched(graph.walk)
        plan.notices += settings.convert_io.unmatched("`convert_io`", (i.name for i in boundary))
        flow = Flow(graph)
        policy = Policy(Weights(flow, plan.sample), settings, target)
        plan.findings += (
            Finding(graph.constants[weight].name, "not converted", flow.count(weight), 0.0, reason)
            for weight, reason in policy.spared.items()
        )
        if policy.refused:
            ops = ", ".join(sorted({step.op for step in policy.refused}))
            plan.notices.append(f"{ops} stays float32, as the target {target.name} requires.")
        if changed := [past for past, _ in policy.caches if graph.types[past] != settings.half]:
            plan.notices.append(
                f"The attention cache ({changed[0][1]!r} and its like) is now "
                f"{self.identity['dtype']}, as input and as output. To leave it, name it in `keep`."
            )
        if not Rewrite(plan, policy.typing).apply():
            plan.notices.append(
                f"Nothing in this model is left to convert to {self.identity['dtype']}."
            )
        target.check_sizes(plan.model)

    def wants(self, tensor: Tensor) -> bool:
        return False  # Only those that it retypes.

    def treatment(self, tensor: Tensor) -> str:
        return "cast"

    def process(self, chunk: Chunk) -> None:
        for output in chunk.outputs:
            for count, largest in cast(chunk.values, output.values, output.tensor.data_type):
                output.report("saturated", count, largest)
