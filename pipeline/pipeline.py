"""A pipeline: plan, stream, and let each stage conclude."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from time import perf_counter

import anyio

from convert_large.pipeline.errors import SettingsError
from convert_large.pipeline.events import Ended, Listener, Notice
from convert_large.pipeline.numbers.sizes import Size
from convert_large.pipeline.plan import Plan
from convert_large.pipeline.report import Effort, Report
from convert_large.pipeline.run import Run
from convert_large.pipeline.running.apply import noting
from convert_large.pipeline.running.buffers import BufferPool
from convert_large.pipeline.running.planning import make_plan
from convert_large.pipeline.running.runner import Runner
from convert_large.pipeline.running.schedule import Schedule
from convert_large.pipeline.running.stream import ChunkStream
from convert_large.pipeline.running.threads import Threads, in_own_task, task_group
from convert_large.pipeline.stage import ChunkFunction, Map, Sink, Stage

MAX_WORKERS = 256
_running_sinks: set[int] = set()


class Pipeline:
    """A source, any number of stages or functions, and optionally Split and a sink."""

    def __init__(
        self,
        *stages: Stage | ChunkFunction,
        max_memory: Size | BufferPool | None = None,
        workers: int | None = None,
        listeners: Iterable[Listener] = (),
    ) -> None:
        if workers is not None and not 1 <= workers <= MAX_WORKERS:
            raise SettingsError(f"--workers must be from 1 to {MAX_WORKERS}, not {workers}.")
        self.stages = tuple(map(_as_stage, stages))
        self._max_memory = max_memory
        self._workers = workers
        self._listeners = tuple(listeners)
        self._pool()  # Refuses a bad size now.

    async def run(self) -> Report:
        """Convert the model."""
        return await in_own_task(partial(self._run, self.stages))

    async def run_share(self, plan: Plan) -> Report:
        """Stream the tensors of a plan that these stages made elsewhere."""
        return await in_own_task(partial(self._run, self.stages, planned=plan))

    async def dry_run(self) -> Report:
        """Plan the conversion and report its files, without reading a weight or writing a byte."""
        return await in_own_task(partial(self._run, self.stages, dry_run=True))

    @asynccontextmanager
    async def stream(self) -> AsyncIterator[ChunkStream]:
        """Yield every numeric tensor's chunks in plan order, each with memory of its own."""
        with ChunkStream() as chunks:
            async with task_group() as tasks:
                tasks.start_soon(chunks.produce, partial(self._run, (*self.stages, chunks.sink)))
                await chunks.wait_for_plan()
                yield chunks
                tasks.cancel_scope.cancel()

    def _pool(self) -> BufferPool:
        budget = self._max_memory
        return budget if isinstance(budget, BufferPool) else BufferPool(budget)

    async def _run(
        self, stages: Sequence[Stage], *, dry_run: bool = False, planned: Plan | None = None
    ) -> Report:
        began, pool, plan = perf_counter(), self._pool(), planned or Plan()
        with Threads() as threads, _claiming_sink(stages):
            try:
                if not planned:
                    await make_plan(plan, stages, threads)
                schedule = await threads.run(Schedule, plan, pool.limit)
                run = Run(plan, stages, schedule, threads, self._listeners)
                plan.notices[:] = dict.fromkeys(plan.notices)  # Stages share options.
                for text in plan.notices:
                    run.emit(Notice(plan.name, text))
                effort = await (_preview(run) if dry_run else self._execute(run, pool))
                effort = replace(effort, seconds=perf_counter() - began)
                return await threads.run(partial(run.report, effort, dry_run=dry_run))
            finally:
                for listener in self._listeners:
                    listener(Ended(plan.name))

    async def _execute(self, run: Run, pool: BufferPool) -> Effort:
        async with AsyncExitStack() as started:
            for stage in run.stages:
                started.push_async_callback(_close, stage, run)
                await _call(stage, "start", run, run)
            if run.earlier_findings is not None:
                return Effort(bytes_resumed=run.schedule.total, up_to_date=True)
            effort = await Runner(run, pool, self._workers).stream()
            for stage in run.stages:
                await _call(stage, "finish", run, run)
            return effort


async def _preview(run: Run) -> Effort:
    if isinstance(sink := run.stages[-1], Sink):
        with noting(sink):
            await run.threads.call(sink.preview, run)
    return Effort(up_to_date=run.earlier_findings is not None)


async def _call(stage: Stage, hook: str, run: Run, *args: object) -> None:
    if stage.overrides(hook):
        with noting(stage):
            await run.threads.call(getattr(stage, hook), *args)


async def _close(stage: Stage, run: Run) -> None:
    with anyio.CancelScope(shield=True):
        await _call(stage, "close", run)


def _as_stage(stage: Stage | ChunkFunction) -> Stage:
    if isinstance(stage, Stage):
        return stage
    if isinstance(stage, type):
        raise SettingsError(f"{stage.__name__} is a class. Pass an instance: {stage.__name__}().")
    if not callable(stage):
        raise SettingsError(f"{stage!r} is neither a function nor a subclass of Stage.")
    return Map(stage)


@contextmanager
def _claiming_sink(stages: Sequence[Stage]) -> Iterator[None]:
    """A sink holds the state of one output, so two runs at once would mix their bytes."""
    sinks = {id(stage) for stage in stages if isinstance(stage, Sink)}
    if sinks & _running_sinks:
        raise SettingsError(f"another run is using this {stages[-1].name}. Give each its own.")
    _running_sinks.update(sinks)
    try:
        yield
    finally:
        _running_sinks.difference_update(sinks)
