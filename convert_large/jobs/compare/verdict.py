"""What counts as agreement for each type, and what to say when it is missed."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from onnx import TensorProto

from convert_large.jobs.compare.metrics import Agreement
from convert_large.pipeline.graph.types import TypedGraph


class Limits(NamedTuple):
    min_cosine: float
    max_kl: float
    max_wrong: float
    """The share of ids or labels that may differ."""


# From the coarsest. Sound conversions of real models have a third of these errors, or so.
LIMITS = {
    "int4": Limits(0.9, 0.5, 0.3),
    "int8": Limits(0.99, 0.05, 0.1),
    "bf16": Limits(0.995, 0.05, 0.1),
    "fp16": Limits(0.999, 0.02, 0.03),
    "float32": Limits(0.999, 0.02, 0.03),
}
_MOST_PROBLEMS = 3
_STORED: dict[int, str] = {
    TensorProto.INT4: "int4",
    TensorProto.UINT4: "int4",
    TensorProto.INT8: "int8",
    TensorProto.UINT8: "int8",
    TensorProto.BFLOAT16: "bf16",
    TensorProto.FLOAT16: "fp16",
}


def limits_for(dtype: str, *, made_up: bool) -> Limits:
    """Random tokens leave a model in doubt, and give three to four times the divergence of text."""
    limits = LIMITS[dtype]
    return limits._replace(max_kl=limits.max_kl * 3) if made_up else limits


def converted_type(source: TypedGraph, converted: TypedGraph) -> str:
    """Return the coarsest type that the conversion brought in."""
    before, after = _types(source), _types(converted)
    found = (after - before) or after & {"fp16", "bf16"}
    if "int8" in before and "fp16" in found:
        found.add("int8")  # Any change draws the noise of quantized activations anew.
    return next((name for name in LIMITS if name in found), "float32")


def _types(graph: TypedGraph) -> set[str]:
    nodes = [node for nodes in graph.order.values() for node in nodes]
    found = {_STORED.get(graph.types[v], "") for v in graph.constants}  # type: ignore[arg-type]
    # 8 bits may be stored as two matrices of 4, which share their scales.
    packed = Counter(
        (node.op, *(node.inputs[:3:2] if node.op == "MatMulNBits" else node.inputs[1:3]))
        for node in nodes
        if node.facts.packed and node.attribute("bits", 4) < 8
    )
    return (found | {"int4" for count in packed.values() if count == 1}) - {""}


def _problem(output: Agreement, limits: Limits) -> str:
    """Return the worst that is wrong with an output, if anything is."""
    if output.non_finite:
        return f"has {output.non_finite:,} values that are not finite, unlike the source's"
    if output.is_cache:  # What it does to the answer shows there.
        return ""
    if output.wrong is not None and output.wrong > limits.max_wrong:
        return f"holds ids or labels, of which {output.wrong:.1%} differ"
    if output.kl_divergence is not None and output.kl_divergence > limits.max_kl:
        return f"has a KL divergence of {output.kl_divergence:.3g}, above {limits.max_kl:.3g}"
    if output.wrong is not None:
        return ""
    if output.cosine < limits.min_cosine:
        return f"has a cosine of {output.cosine:.6f}, below {limits.min_cosine}"
    # A cosine is blind to scale. This is twice the error that the least cosine stands for.
    if output.relative_error > min(max(2 * math.sqrt(2 - 2 * limits.min_cosine), 1e-6), 0.7):
        return f"is off by {output.relative_error:.1%}"
    return ""


def judge(
    runs: Sequence[tuple[list[Agreement], list[str]]], limits: Limits
) -> tuple[tuple[Agreement, ...], list[str]]:
    """Return each output's worst result in the runs, and the few problems that matter most."""
    worst: dict[str, Agreement] = {}
    for output in (output for measured, _ in runs for output in measured):
        both = worst.get(output.name, output), output
        worst[output.name] = max(both, key=lambda o: (bool(_problem(o, limits)), o.relative_error))
    problems = [*dict.fromkeys(message for _, mismatches in runs for message in mismatches)]
    for output in sorted(worst.values(), key=Agreement.importance):
        if text := _problem(output, limits):
            problems.append(f"output {output.name!r} {text}.")
    if (hidden := len(problems) - _MOST_PROBLEMS) > 0:
        problems[_MOST_PROBLEMS:] = [f"{hidden:,} more outputs differ too."]
    return tuple(worst.values()), problems
