"""`compare()`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto, TensorProto

from convert_large.jobs.blocking import blocking
from convert_large.jobs.compare.metrics import Agreement
from convert_large.jobs.compare.outputs import Expected
from convert_large.jobs.compare.verdict import converted_type, judge, limits_for
from convert_large.jobs.compare.watchers import FirstFaults, SourceValues
from convert_large.jobs.sources import is_checkpoint, loader_for
from convert_large.pipeline import ModelError, SettingsError
from convert_large.pipeline.events import Listener
from convert_large.pipeline.execution.inputs import Inputs, arrays_or_text, feeds_for
from convert_large.pipeline.execution.interpreter import run_model
from convert_large.pipeline.execution.lazy_model import LazyModel
from convert_large.pipeline.execution.made_up import completed, made_up
from convert_large.pipeline.execution.text import decoded, tokenizer_beside, tokens_of
from convert_large.pipeline.execution.whole import run_whole
from convert_large.pipeline.graph.patterns import Patterns
from convert_large.pipeline.graph.runtime import import_onnxruntime
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.pipeline.numbers.sizes import GIB
from convert_large.pipeline.running.threads import run_stoppable
from convert_large.pipeline.storage import StrLocation, is_remote, locate

Model = str | os.PathLike[str] | ModelProto

_LARGEST_WHOLE = 2 * GIB


@dataclass(frozen=True)
class Comparison:
    outputs: tuple[Agreement, ...]
    """Of each, the worse result: node by node, or in a default session."""
    first_overflow: str | None
    first_divergence: str | None
    """The first node whose result is off by a tenth. Only given if the comparison failed."""
    failures: tuple[str, ...]
    made_up_inputs: bool
    dtype: str
    """The converted type, which sets the limits."""
    notices: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.failures


async def compare(
    source: Model,
    converted: Model,
    inputs: Inputs | None = None,
    *,
    tokenizer: StrLocation | None = None,
    min_cosine: float | None = None,
    max_kl: float | None = None,
    logits: str | Iterable[str] = "*logits*",
    seed: int | None = None,
    whole: bool | None = None,
    listeners: Iterable[Listener] = (),
) -> Comparison:
    """Run both models on the same inputs: a text file, an .npz file or arrays by name.

    `whole` says whether to run the converted model in a default session too.
    """
    if not (-1 <= (min_cosine or 0) <= 1 and (max_kl or 0) >= 0 and (seed or 0) >= 0):
        raise SettingsError(
            "`min_cosine` must be from -1 to 1, and `max_kl` and `seed` at least 0."
        )
    if seed is not None and inputs is not None:
        raise SettingsError("`seed` has no use with `inputs`.")
    own_limits = {
        k: v for k, v in [("min_cosine", min_cosine), ("max_kl", max_kl)] if v is not None
    }

    def work(emit: Callable[..., None]) -> Comparison:
        import_onnxruntime()
        first, second = LazyModel(loader_for(source)), LazyModel(loader_for(converted))
        arrays = _arrays(first, inputs, tokenizer, seed or 0, [first, second])
        feeds = feeds_for(second.graph, arrays)  # Find a mismatch before the long run, not after.
        try:
            results = run_model("source", first, arrays, values := SourceValues(), emit)
        except ModelError as error:
            hint = " The inputs were made up; pass real ones with `inputs`." * (inputs is None)
            raise ModelError(f"in the source, {error}{hint}") from error
        is_given, faults = inputs is not None, FirstFaults(values)
        expected = Expected(first.graph, arrays, results, Patterns(logits), is_text=is_given)
        runs = [expected.against(run_model("converted", second, arrays, faults, emit))]
        dtype, failures, notices = converted_type(first.graph, second.graph), list[str](), []
        if whole or (whole is None and dtype != "float32"):
            if why_not := _why_not_whole(converted, second, forced=bool(whole)):
                notices.append(f"It was not run in a default onnxruntime session, as {why_not}.")
            else:
                try:
                    runs.append(expected.against(run_whole(_local(converted), feeds)))
                except ModelError as error:
                    blamed = _runs_whole(source, first, arrays)
                    whose = "the converted model" if blamed else "either model"
                    message = f"a default onnxruntime session cannot run {whose}: {error}"
                    (failures if blamed else notices).append(message)

        limits = limits_for(dtype, made_up=not is_given)._replace(**own_limits)
        outputs, problems = judge(runs, limits)
        failures += problems
        overflow = faults.overflow
        divergence = faults.divergence if failures or overflow else None
        if overflow:
            failures.append(f"the first value that is no longer finite comes from {overflow}.")
        if divergence and dtype != "int4":  # There, sound results are off by as much.
            failures.append(f"the first result that is off by a tenth comes from {divergence}.")
        return Comparison(
            outputs, overflow, divergence, tuple(failures), not is_given, dtype, tuple(notices)
        )

    return await run_stoppable(work, listeners)


def _arrays(
    model: LazyModel,
    inputs: Inputs | None,
    tokenizer: StrLocation | None,
    seed: int,
    both: list[LazyModel],
) -> dict[str, Array]:
    given = made_up(model.graph, seed) if inputs is None else arrays_or_text(inputs)
    if isinstance(given, bytes):
        text, files = (
            decoded(given, inputs),
            (file for lazy in both for file in list(lazy.source_files)[:1]),
        )
        given = tokens_of(
            text, locate(tokenizer) if tokenizer else tokenizer_beside(files), model.graph
        )
    elif tokenizer:
        raise SettingsError("`tokenizer` needs a text file as `inputs`.")
    return completed(model.graph, given)


def _why_not_whole(model: Model, lazy: LazyModel, *, forced: bool) -> str:
    if TensorProto.BFLOAT16 in (
        lazy.graph.types[v] for v in lazy.graph.types.keys() - lazy.graph.constants.keys()
    ):
        return "its CPU provider cannot compute in BF16"
    if not isinstance(model, ModelProto) and is_remote(locate(model)):
        return "it is not on a local disk"
    if not isinstance(model, ModelProto) and is_checkpoint(locate(model)):
        return "it is a checkpoint"
    is_large = lazy.nbytes > _LARGEST_WHOLE and not forced
    return "it is larger than 2 GiB. `whole=True` does so anyway" if is_large else ""


def _local(model: Model) -> Path | ModelProto:
    return model if isinstance(model, ModelProto) else Path(str(locate(model)))


def _runs_whole(model: Model, lazy: LazyModel, arrays: Mapping[str, Array]) -> bool:
    """Say whether the source runs, or must be taken to, so that a failure is the conversion's."""
    try:
        return bool(
            _why_not_whole(model, lazy, forced=False)
            or run_whole(_local(model), feeds_for(lazy.graph, arrays))
        )
    except ModelError:
        return False


compare_sync = blocking(compare)
