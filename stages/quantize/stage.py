"""The Quantize stage."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import cast

import numpy as np

from convert_large.pipeline import Chunk, Plan, SettingsError, Stage, Tensor
from convert_large.pipeline.graph.annotations import mend_value_info
from convert_large.pipeline.graph.inlining import inlined
from convert_large.pipeline.graph.opsets import raise_opset
from convert_large.pipeline.graph.patterns import Keep
from convert_large.pipeline.graph.signatures import BLOCKED_OPSET
from convert_large.pipeline.graph.targets import TargetSpec, load_target, target_name
from convert_large.pipeline.graph.types import TypedGraph
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.pipeline.numbers.sizes import MIB
from convert_large.pipeline.stage import Tuning
from convert_large.stages.quantize.choice import BLOCK_SIZES, Choice, QuantizeSettings
from convert_large.stages.quantize.packing import Quantized, quantize
from convert_large.stages.quantize.rewrite import Rewrite
from convert_large.stages.quantize.scheme import CODES, Layout, Scheme

BITS = {"int4": 4, "int8": 8}


class Quantize(Stage):
    """Quantize weights to `dtype`, "int4" or "int8". The arguments are the command line's.

    With no `target`, the result uses onnxruntime's quantized operators.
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
        }

    def plan(self, plan: Plan) -> None:
        target = load_target(self._target) if self._target else None
        model = inlined(plan.model, self._settings.keep.ops)
        graph = TypedGraph(model, plan.walk)
        plan.notices += self._settings.keep.unmatched(graph.walk)
        choice = Choice(plan, graph, self._settings, target)
        layouts = {scheme.layout for scheme in choice.schemes.values()}
        if Layout.STANDARD in layouts and graph.opsets[""] < BLOCKED_OPSET:
            raise_opset(model, BLOCKED_OPSET)
            plan.notices.append(f"The opset rose from {graph.opsets['']} to {BLOCKED_OPSET}.")
            choice = Choice(plan, graph := TypedGraph(model), self._settings, target)
        plan.findings += (skipped := choice.skipped)
        if choice.schemes:
            inputs = [info.name for info in model.graph.input]
            Rewrite(plan, choice).apply()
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
        return False  # Only those that it derives parts from.

    def treatment(self, tensor: Tensor) -> str:
        return "quantize"

    def process(self, chunk: Chunk) -> None:
        outputs: dict[Scheme, list[tuple[str, Chunk]]] = {}
        for output in chunk.outputs:
            assert output.tensor.part
            role, scheme = cast(tuple[str, Scheme], output.tensor.part.label)
            outputs.setdefault(scheme, []).append((role, output))
        for scheme, parts in outputs.items():
            result = _quantize(chunk, scheme, {role: output.data for role, output in parts})
            for role, output in parts:
                if not np.may_share_memory(result.parts[role], output.data):
                    output.values = result.parts[role]
                if role == CODES:
                    action = f"quantized to int{scheme.bits}"
                    output.report(action, result.size, result.largest, loss=result.loss)


def _quantize(chunk: Chunk, scheme: Scheme, into: dict[str, Array]) -> Quantized:
    rows = chunk.values.reshape(-1, scheme.columns)
    result = quantize(rows, chunk.start // scheme.columns, scheme, into)
    if not math.isfinite(result.loss.norm):
        raise chunk.tensor.place.error(
            f"holds NaN or infinity, so it cannot be quantized. Leave it with "
            f"`keep={chunk.tensor.name!r}`"
        )
    return result
