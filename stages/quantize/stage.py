"""The Quantize stage."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import cast

import numpy as np

from convert_large.pipeline import Chunk, Finding, Plan, SettingsError, Stage, Tensor
from convert_large.pipeline.graph.annotations import mend_value_info
from convert_large.pipeline.graph.inlining import inlined
from convert_large.pipeline.graph.opsets import raise_opset
from convert_large.pipeline.graph.patterns import Keep
from convert_large.pipeline.graph.signatures import BLOCKED_OPSET
from convert_large.pipeline.graph.targets import TargetSpec, load_target, target_name
from convert_large.pipeline.graph.types import TypedGraph
from convert_large.pipeline.numbers.sizes import MIB
from convert_large.pipeline.stage import Tuning
from convert_large.stages.quantize.calibration.applied import Applied
from convert_large.stages.quantize.calibration.results import Calibration
from convert_large.stages.quantize.choice import BLOCK_SIZES, Choice, Constants, QuantizeSettings
from convert_large.stages.quantize.packing import laid_out, not_finite, round_blocks
from convert_large.stages.quantize.rewrite import Rewrite
from convert_large.stages.quantize.scheme import CODES, Layout, Scheme

BITS = {"int4": 4, "int8": 8}


class Quantize(Stage):
    """Quantize weights to `dtype`, "int4" or "int8". The arguments are the command line's.

    With no `target`, the result uses onnxruntime's quantized operators. A `calibration` comes from
    `calibrate_weights`.
    """

    concurrency = None
    borrows = True
    _tuning = Tuning(takes_turns=True, scratch=3 * MIB, resident=16 * MIB)
    _kernel_version = 1

    def __init__(
        self,
        dtype: str = "int4",
        *,
        block_size: int = 32,
        symmetric: bool = False,
        uniform_bits: bool = False,
        round_activations: bool = True,
        keep: str | Iterable[str] = (),
        keep_op: str | Iterable[str] = (),
        target: TargetSpec | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        if dtype not in BITS:
            raise SettingsError(f"`dtype` must be {' or '.join(BITS)}, not {dtype!r}.")
        if block_size not in BLOCK_SIZES:
            raise SettingsError(
                f"`block_size` must be a power of two from 16 to 256, not {block_size}."
            )
        self._settings = QuantizeSettings(
            BITS[dtype],
            int(block_size),
            symmetric,
            uniform_bits,
            round_activations,
            Keep(keep, keep_op),
        )
        self._target = target
        self.identity = {
            "dtype": dtype,
            "block_size": self._settings.block,
            "symmetric": symmetric,
            "uniform_bits": uniform_bits,
            "round_activations": round_activations,
            "target": target and target_name(target),
            **self._settings.keep.identity,
            **({"calibrated": calibration.identity} if calibration else {}),
        }
        self._applied = Applied(calibration or Calibration(""))

    def _choose(self, plan: Constants, graph: TypedGraph) -> Choice:
        target = load_target(self._target) if self._target else None
        bearing = {name: matrix.bears_rounding for name, matrix in self._applied.by_name.items()}
        return Choice(plan, graph, self._settings, target, bearing)

    def plan(self, plan: Plan) -> None:
        model = inlined(plan.model, self._settings.keep.ops)
        graph = TypedGraph(model, plan.walk)
        plan.notices += self._settings.keep.unmatched(graph.walk)
        choice = self._choose(plan, graph)
        layouts = {scheme.layout for scheme in choice.schemes.values()}
        if Layout.STANDARD in layouts and graph.opsets[""] < BLOCKED_OPSET:
            raise_opset(model, BLOCKED_OPSET)
            plan.notices.append(f"The opset rose from {graph.opsets['']} to {BLOCKED_OPSET}.")
            choice = self._choose(plan, graph := TypedGraph(model))
        plan.findings += (skipped := choice.skipped)
        target = choice.target
        if choice.schemes:
            inputs = [info.name for info in model.graph.input]
            Rewrite(plan, choice, self._applied.mark(plan, choice)).apply()
            if gone := sorted(set(inputs).difference(info.name for info in model.graph.input)):
                plan.notices.append(
                    f"The source lists every weight as an input too. The quantized ones, such as "
                    f"{gone[0]!r}, are inputs no more. To go on feeding one, name it in `keep`."
                )
            plan.model = model
            mend_value_info(graph)
        elif target and any(target.name in finding.reason for finding in skipped):
            raise SettingsError(f"the target {target.name} leaves no weight that can be quantized.")
        else:
            plan.notices.append("This model has no weight left to quantize.")
        if target:
            target.check_sizes(plan.model)

    def wants(self, tensor: Tensor) -> bool:
        return tensor in self._applied.folded  # Besides those that it derives parts from.

    def treatment(self, tensor: Tensor) -> str:
        name = self._applied.folded.get(tensor)
        return "quantize" if name is None else f"take the factors of {name}"

    def process(self, chunk: Chunk) -> None:
        if (name := self._applied.folded.get(chunk.tensor)) is not None:
            factors = self._applied.factors(name, chunk.tensor.size)[chunk.start : chunk.stop]
            chunk.values = (chunk.values * factors).astype(chunk.tensor.dtype)
        outputs: dict[Scheme, dict[str, Chunk]] = {}
        for output in chunk.outputs:
            assert output.tensor.part
            role, scheme = cast(tuple[str, Scheme], output.tensor.part.label)
            outputs.setdefault(scheme, {})[role] = output
        for scheme, parts in outputs.items():
            self._fill(chunk, scheme, parts)

    def _fill(self, chunk: Chunk, scheme: Scheme, outputs: dict[str, Chunk]) -> None:
        rows, first = chunk.values.reshape(-1, scheme.columns), chunk.start // scheme.columns
        known = None
        if scheme.rounded:
            blocks, known = self._applied.blocks(scheme, first, len(rows))
        else:
            blocks = round_blocks(rows, first, scheme, {r: o.data for r, o in outputs.items()})
        if not math.isfinite(blocks.loss.norm):
            raise not_finite(chunk.tensor.place)
        parts = laid_out(blocks, scheme.columns if scheme.axis else len(rows), scheme)
        for role, output in outputs.items():
            if not np.may_share_memory(parts[role], output.data):
                output.values = parts[role]
        if codes := outputs.get(CODES):  # On a cluster, they may lie in another worker's shard.
            count = len(rows) * len(scheme.only or range(scheme.columns))
            finding = Finding(
                codes.tensor.name,
                f"quantized to int{scheme.bits}",
                count,
                blocks.largest,
                loss=blocks.loss,
            )
            errors = (known.output_error, known.plain_output_error) if known else (0.0, 0.0)
            codes.findings.append(
                replace(finding, output_error=errors[0], plain_output_error=errors[1])
            )
