"""One run from beginning to end: plan, start, stream, commit, finish and close."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace
from functools import partial
from itertools import accumulate
from time import perf_counter

import anyio

from convert_large.pipeline.chunk import Chunk
from convert_large.pipeline.errors import SettingsError, StageError
from convert_large.pipeline.events import Ended, Listener, Notice, Started
from convert_large.pipeline.numbers import dtypes
from convert_large.pipeline.numbers.memory import aligned_buffer
from convert_large.pipeline.numbers.sizes import PAGE, round_up
from convert_large.pipeline.plan import Plan
from convert_large.pipeline.report import Effort, Finding, Report, merge_findings
from convert_large.pipeline.run import Run
from convert_large.pipeline.running.apply import process
from convert_large.pipeline.running.buffers import BufferPool
from convert_large.pipeline.running.output import Done, Job, Output, Status
from convert_large.pipeline.running.runner import Runner
from convert_large.pipeline.running.schedule import ChunkKey, Schedule
from convert_large.pipeline.running.steps import Step, steps_of
from convert_large.pipeline.running.threads import Threads, run_stoppable, task_group
from convert_large.pipeline.stage import Phase, Source, Stage
from convert_large.pipeline.tensor import Tensor

Executor = Callable[[Run, Sequence[Stage], Schedule], Awaitable[Done]]
"""Has others convert some of the chunks, and returns those."""

_running_sinks: set[int] = set()


class Conversion:
    def __init__(
        self,
        stages: Sequence[Stage],
        pool: BufferPool,
        workers: int | None,
        listeners: Sequence[Listener] = (),
        executor: Executor | None = None,
    ) -> None:
        self._stages, self._steps = stages, steps_of(stages)
        self._pool, self._workers, self._executor = pool, workers, executor
        pool.leave_room(max(step.tuning.resident for step in self._steps))
        self._listeners, self._threads = listeners, Threads()
        self._output = stages[-1] if isinstance(stages[-1], Output) else None
        self._started: set[Step] = set()
        self._clean_up = AsyncExitStack()

    async def run(
        self, *, dry_run: bool = False, share: tuple[Plan, Mapping[Tensor, int]] | None = None
    ) -> Report:
        """A `share` is part of a plan that was made elsewhere, with their chunks' lengths."""
        began, (plan, lengths) = perf_counter(), share or (Plan(), {})
        self._run = Run(plan, self._listeners)
        async with self._clean_up:
            self._clean_up.enter_context(self._threads)
            self._clean_up.callback(lambda: self._run.emit(Ended(plan.name)))
            self._claim_sink()
            if not share:
                await self._plan(plan)
            schedule = await self._threads.run(Schedule, plan, self._pool.limit, lengths)
            for step in () if dry_run else self._steps[:-1]:
                await self._start(step)
            status = await self._open(schedule, dry_run)
            effort = Effort(up_to_date=status.finished is not None)
            findings = plan.findings if status.finished is None else status.finished
            if not dry_run:
                await self._start(self._steps[-1])
                effort = replace(effort, bytes_resumed=schedule.total)
            if not dry_run and status.finished is None:
                effort, findings = await self._convert(schedule, status.done)
        effort = replace(effort, disk_needed=status.disk_needed, refusal=status.refusal)
        return Report(
            name=plan.name,
            files=tuple(status.files),
            tensors=sum(1 + len(tensor.ties) for tensor in plan.tensors),
            changed=tuple(finding for finding in findings if not finding.reason),
            left_alone=tuple(finding for finding in findings if finding.reason),
            retyped=_retyped(plan),
            dry_run=dry_run,
            source_size=sum(plan.source_files.values()) or schedule.total,
            notices=tuple(plan.notices),
            effort=replace(effort, seconds=perf_counter() - began),
        )

    def _claim_sink(self) -> None:
        """A sink holds the state of one output, so two runs at once would mix their bytes."""
        if (last := self._steps[-1]).phase is Phase.SINK:
            if id(last.stage) in _running_sinks:
                raise SettingsError(f"another run is using this {last.name}. Give each its own.")
            _running_sinks.add(id(last.stage))
            self._clean_up.callback(_running_sinks.remove, id(last.stage))

    async def _plan(self, plan: Plan) -> None:
        loop, source = asyncio.get_running_loop(), self._steps[0]

        async def fetch(runs: list[tuple[Tensor, range]]) -> list[dtypes.Array]:
            await self._start(source)
            sizes = [round_up(dtypes.byte_count(t.data_type, len(r)), PAGE) + PAGE for t, r in runs]
            memory, ends = aligned_buffer(sum(sizes)), accumulate(sizes)
            chunks = [
                Chunk(tensor, span.start, span.stop, memory[end - size : end])
                for (tensor, span), size, end in zip(runs, sizes, ends, strict=True)
            ]
            # Only a network is worth waiting for in parallel.
            lanes = 1 if source.tuning.takes_turns else source.stage.concurrency or 1
            async with task_group() as tasks:
                for lane in range(min(lanes, len(chunks))):
                    tasks.start_soon(process, source, chunks[lane::lanes], self._threads)
            return await self._threads.run(lambda: [chunk.values.copy() for chunk in chunks])

        plan.fetch = lambda runs: asyncio.run_coroutine_threadsafe(fetch(runs), loop).result()
        last = max(step.position for step in self._steps if step.phase < Phase.LAYOUT)
        for step in self._steps:
            with step.noting():
                await self._threads.run(_plan_step, step, plan)
            if step.position == last and isinstance(source.stage, Source):
                await self._threads.run(source.stage._last_edit, plan)
        plan.end_planning()
        for text in plan.notices:
            self._run.emit(Notice(plan.name, text))

    async def _open(self, schedule: Schedule, dry_run: bool) -> Status:
        if (output := self._output) is None:
            return Status()
        job = partial(Job, self._run.plan, schedule, [step.settings for step in self._steps])
        self._clean_up.push_async_callback(self._shielded, self._steps[-1], output.release)
        with self._steps[-1].noting():
            status = await run_stoppable(lambda emit: output.open(job(emit), dry_run=dry_run))
        if status.notice:
            self._run.notice(status.notice)
        if status.refusal:
            self._run.notice(f"The conversion would be refused: {status.refusal}")
        return status

    async def _convert(self, schedule: Schedule, done: Done) -> tuple[Effort, list[Finding]]:
        run, threads = self._run, self._threads
        groups = await threads.run(schedule.pack, done)
        left = sum(chunk.nbytes for group in groups for chunk in group.ranges)
        run.emit(Started(run.plan.name, schedule.total, schedule.total - left))
        if self._executor:
            done = {**done, **await self._executor(run, self._stages, schedule)}
            groups = await threads.run(schedule.pack, done)
        runner = Runner(run, self._steps, schedule, self._pool, self._workers)
        await runner.stream(groups)
        findings = await threads.run(lambda: list(_merged({**done, **runner.findings}, run.plan)))
        for step in self._steps:
            with step.noting():
                if step.stage is self._output:
                    await threads.run(self._output.commit, findings)
                if step.overrides("finish"):
                    await threads.call(step.stage.finish, run)
        slowest = None if self._executor else runner.bottleneck
        return Effort(0, left, schedule.total - left, bottleneck=slowest), findings

    async def _start(self, step: Step) -> None:
        if step not in self._started:
            self._started.add(step)
            if step.overrides("close"):
                self._clean_up.push_async_callback(self._shielded, step, step.stage.close)
            if step.overrides("start"):
                with step.noting():
                    await self._threads.call(step.stage.start, self._run)

    async def _shielded(self, step: Step, hook: Callable[[], object]) -> None:
        with anyio.CancelScope(shield=True), step.noting():
            await self._threads.call(hook)


def _plan_step(step: Step, plan: Plan) -> None:
    stage, before, computed_from = step.stage, list(plan.tensors), set[Tensor]()
    with plan.editing(step.position, computed_from) if step.edits_graph else nullcontext():
        stage.plan(plan)
    for tensor in before if step.edits_graph else plan.tensors:
        if step.processes and (tensor in computed_from or stage.wants(tensor)):
            tensor.treatments += ((step.position, stage.treatment(tensor)),)
        elif tensor in computed_from or not (step.position or type(tensor.origin) is bytes):
            raise StageError(f"stage {step.name} does not supply the values of {tensor.name!r}.")


def _merged(by_chunk: Mapping[ChunkKey, list[Finding]], plan: Plan) -> Iterator[Finding]:
    """Yield the findings for whole tensors, in plan order."""
    by_tensor: dict[Tensor, list[Finding]] = {}
    for key in sorted(filter(by_chunk.get, by_chunk), key=lambda key: key[1]):
        by_tensor.setdefault(key[0], []).extend(by_chunk[key])
    for tensor in filter(by_tensor.__contains__, plan.tensors):
        for finding in merge_findings(by_tensor[tensor]):
            yield from (replace(finding, tensor=t.source_name) for t in (tensor, *tensor.ties))
    yield from plan.findings


def _retyped(plan: Plan) -> dict[str, int]:
    changed = (t for t in plan.tensors if t.data_type != t.root.data_type)
    counts = Counter(t.data_type for t in changed if not any(d.part for d in t.derivations()))
    return {dtypes.name(data_type): count for data_type, count in counts.items()}
