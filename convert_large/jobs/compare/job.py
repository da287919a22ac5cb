"""`compare()`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto

from convert_large.jobs.blocking import blocking
from convert_large.jobs.compare.metrics import Agreement, agreement
from convert_large.jobs.compare.watchers import FirstFaults, SourceValues
from convert_large.pipeline import ModelError, SettingsError
from convert_large.pipeline.events import Listener
from convert_large.pipeline.execution.inputs import Inputs, feeds_for, load_inputs, made_up
from convert_large.pipeline.execution.interpreter import run_model
from convert_large.pipeline.execution.lazy_model import LazyModel
from convert_large.pipeline.graph.patterns import Patterns
from convert_large.pipeline.graph.runtime import import_onnxruntime
from convert_large.pipeline.running.threads import run_stoppable
from convert_large.stages import Loader

Model = str | os.PathLike[str] | ModelProto

MIN_COSINE, MAX_KL = 0.999, 0.02


@dataclass(frozen=True)
class Comparison:
    outputs: tuple[Agreement, ...]
    first_overflow: str | None
    first_divergence: str | None
    """The first node whose result is off by a tenth. Only given if the comparison failed."""
    failures: tuple[str, ...]
    made_up_inputs: bool

    @property
    def ok(self) -> bool:
        return not self.failures


async def compare(
    source: Model,
    converted: Model,
    inputs: Inputs | None = None,
    *,
    min_cosine: float = MIN_COSINE,
    max_kl: float = MAX_KL,
    logits: str | Iterable[str] = "*logits*",
    seed: int = 0,
    listeners: Iterable[Listener] = (),
) -> Comparison:
    """Run both models strictly on the same inputs, an .npz file or arrays by name."""
    if not (-1 <= min_cosine <= 1 and max_kl >= 0 and seed >= 0):
        raise SettingsError(
            "`min_cosine` must be from -1 to 1, and `max_kl` and `seed` at least 0."
        )

    def work(emit: Callable[..., None]) -> Comparison:
        import_onnxruntime()
        first, second = LazyModel(Loader(source)), LazyModel(Loader(converted))
        arrays = made_up(first.graph, seed) if inputs is None else load_inputs(inputs)
        feeds_for(second.graph, arrays)  # Find a mismatch before the long run, not after.
        try:
            expected = run_model("source", first, arrays, values := SourceValues(), emit)
        except ModelError as error:
            hint = (
                " The inputs were made up; pass real ones with `inputs`." if inputs is None else ""
            )
            raise ModelError(f"in the source, {error}{hint}") from error
        actual = run_model("converted", second, arrays, faults := FirstFaults(values), emit)
        outputs, failures = [], []
        for name, before, after in _pairs(expected, actual):
            if before is None or after is None or before.shape != after.shape:
                shapes = [getattr(array, "shape", "missing") for array in (before, after)]
                failures.append(f"output {name!r} was {shapes[0]} and is {shapes[1]}.")
            elif before.dtype.kind in "OSUc":
                failures += [] if np.array_equal(before, after) else [f"output {name!r} differs."]
            else:
                is_logits = Patterns(logits).match(name) and before.ndim > 0 and before.size > 0
                outputs.append(agreement(name, before, after, logits=is_logits))
                failures += _judge(outputs[-1], min_cosine, max_kl)
        if faults.overflow:
            failures.append(
                f"the first value that is no longer finite comes from {faults.overflow}."
            )
        divergence = faults.divergence if failures else None
        if divergence:
            failures.append(f"the first result that is off by a tenth comes from {divergence}.")
        return Comparison(
            tuple(outputs), faults.overflow, divergence, tuple(failures), inputs is None
        )

    return await run_stoppable(work, listeners)


def _pairs(
    expected: Mapping[str, Any], actual: Mapping[str, Any]
) -> Iterator[tuple[str, Any, Any]]:
    """Yield the arrays to compare, looking into sequences and maps."""
    for name, before in expected.items():
        after = actual.get(name)
        if (
            isinstance(before, list | dict)
            and isinstance(after, list | dict)
            and len(before) == len(after)
        ):
            items = [
                side.items() if isinstance(side, dict) else enumerate(side)
                for side in (before, after)
            ]
            yield from _pairs(*({f"{name}[{key}]": item for key, item in side} for side in items))
        elif isinstance(before, list | dict):
            yield name, np.empty(len(before)), None if after is None else np.empty((len(after), 0))
        elif before is not None or after is not None:
            sides = [None if side is None else np.asarray(side) for side in (before, after)]
            yield name, sides[0], sides[1]


def _judge(result: Agreement, min_cosine: float, max_kl: float) -> Iterator[str]:
    output = f"output {result.name!r}"
    if result.non_finite:
        yield f"{output} has {result.non_finite:,} values that are not finite, unlike the source's."
    if result.cosine < min_cosine:
        yield f"{output} has a cosine of {result.cosine:.6f}, below {min_cosine}."
    # A cosine is blind to scale. This is twice the error that the least cosine stands for.
    elif result.relative_error > max(2 * math.sqrt(2 - 2 * min_cosine), 1e-6):
        yield f"{output} is off by {result.relative_error:.1%}."
    if result.kl_divergence is not None and result.kl_divergence > max_kl:
        yield f"{output} has a KL divergence of {result.kl_divergence:.3g}, above {max_kl}."


compare_sync = blocking(compare)
