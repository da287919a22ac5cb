"""Run the stages' plan halves, in order."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise

from convert_large.pipeline.chunk import Chunk
from convert_large.pipeline.errors import SettingsError, StageError
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.pipeline.numbers.sizes import PAGE
from convert_large.pipeline.plan import Plan
from convert_large.pipeline.running.apply import noting, process
from convert_large.pipeline.running.buffers import aligned_buffer
from convert_large.pipeline.running.runner import has_chunk_half
from convert_large.pipeline.running.threads import Threads, is_async
from convert_large.pipeline.stage import Phase, Stage
from convert_large.pipeline.tensor import Tensor


async def make_plan(plan: Plan, stages: Sequence[Stage], threads: Threads) -> None:
    _check_stages(stages)
    loop = asyncio.get_running_loop()

    def fetch(tensor: Tensor) -> Array:
        chunk = Chunk(tensor, 0, tensor.size, aligned_buffer(tensor.nbytes + 2 * PAGE))
        asyncio.run_coroutine_threadsafe(process(stages[0], [chunk], threads), loop).result()
        return chunk.values.copy()

    plan.fetch = fetch
    for stage in stages:
        with noting(stage):
            await threads.run(_plan_stage, stage, plan)
    plan.fetch = None
    del plan.walk


def _check_stages(stages: Sequence[Stage]) -> None:
    if not stages or stages[0].phase is not Phase.SOURCE:
        raise SettingsError("a pipeline must begin with a source, such as Loader.")
    for earlier, later in pairwise(stages):
        if later.phase < earlier.phase:
            raise SettingsError(
                f"{later.name} cannot come after {earlier.name}. The order is a source, "
                "stages that change values, Split, and a sink."
            )
        if later.phase == earlier.phase != Phase.TRANSFORM:
            raise SettingsError(
                f"a pipeline has room for one {later.phase.name.lower()} stage, "
                f"but this one has {earlier.name} and {later.name}."
            )
    for index, stage in enumerate(stages):
        if any(stage is other for other in stages[:index]):
            raise SettingsError(f"the same {stage.name} object is in the pipeline twice.")
        if stage.concurrency is not None and stage.concurrency < 1:
            raise SettingsError(f"the concurrency of {stage.name} must be at least 1.")
        if is_async(stage.plan):
            raise SettingsError(f"{stage.name}.plan must be a plain function, not an async one.")
        try:
            json.dumps(stage.identity, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise SettingsError(f"the identity of {stage.name} is not JSON: {error}.") from None


def _plan_stage(stage: Stage, plan: Plan) -> None:
    edits = stage.edits_graph and stage.overrides("plan")
    before = list(plan.tensors)
    with plan.edited_by(stage) if edits else nullcontext():
        stage.plan(plan)
    for tensor in before if edits else plan.tensors:
        computed = any(child.is_computed for child in tensor.children)
        if has_chunk_half(stage) and (computed or stage.wants(tensor)):
            tensor.seen_by += ((stage, stage.treatment(tensor)),)
        elif computed or (stage.phase is Phase.SOURCE and tensor.held is None):
            raise StageError(f"stage {stage.name} does not supply the values of {tensor.name!r}.")
