"""Move a run's groups through its stages, which bounded queues join."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import ExitStack, aclosing, nullcontext
from time import perf_counter

import anyio
import anyio.lowlevel
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from convert_large.pipeline.chunk import Chunk
from convert_large.pipeline.errors import StageError
from convert_large.pipeline.events import Advanced, Span
from convert_large.pipeline.report import Finding
from convert_large.pipeline.run import Run
from convert_large.pipeline.running.apply import apply
from convert_large.pipeline.running.bands import Joiner
from convert_large.pipeline.running.buffers import BufferPool
from convert_large.pipeline.running.schedule import ChunkGroup, ChunkKey, Schedule
from convert_large.pipeline.running.steps import Step
from convert_large.pipeline.running.threads import Threads, task_group
from convert_large.pipeline.stage import Phase

Inbox = MemoryObjectReceiveStream[ChunkGroup]
Outbox = MemoryObjectSendStream[ChunkGroup]

_QUEUE_LENGTH, _MOST_WORKERS = 2, 8
# With this many chunks to a group, threads lose more at the interpreter's lock than they gain.
_MANY_CHUNKS = 256
_ACTIVITIES = {Phase.SOURCE: "read", Phase.SINK: "write"}


class Runner:
    def __init__(
        self, run: Run, steps: list[Step], schedule: Schedule, pool: BufferPool, workers: int | None
    ) -> None:
        self._run, self._schedule, self._pool, self._workers = run, schedule, pool, workers
        self._steps = [s for s in steps if s.processes or s.edits_graph or not s.position]
        self.findings: dict[ChunkKey, list[Finding]] = {}
        self._in_flight: set[ChunkGroup] = set()
        self._turn = anyio.Lock()
        self._retired = 0
        self._time_at: dict[str, float] = defaultdict(float)

    @property
    def bottleneck(self) -> str | None:
        return max(self._time_at, key=self._time_at.__getitem__, default=None)

    async def stream(self, groups: list[ChunkGroup]) -> None:
        """Pass the groups through the stages. Stop at the first failure."""
        try:
            await self._connect(groups)
        finally:
            for group in self._in_flight:
                self._pool.give_back(group.release())
        if self._retired != len(groups):
            await anyio.lowlevel.checkpoint_if_cancelled()
            raise StageError("a stage was cancelled from within, so chunks are missing.")

    async def _connect(self, groups: list[ChunkGroup]) -> None:
        with ExitStack() as queues:

            def new_queue() -> tuple[Outbox, Inbox]:
                outbox, inbox = anyio.create_memory_object_stream[ChunkGroup](_QUEUE_LENGTH)
                return queues.enter_context(outbox), queues.enter_context(inbox)

            async with task_group() as tasks:
                outbox, inbox = new_queue()
                tasks.start_soon(self._issue, groups, outbox)
                for step in self._steps:
                    outbox, next_inbox = new_queue()
                    tasks.start_soon(self._serve, step, inbox, outbox)
                    inbox = next_inbox
                    if step.position in self._schedule.banded.values():
                        outbox, next_inbox = new_queue()
                        tasks.start_soon(self._join_bands, step, inbox, outbox)
                        inbox = next_inbox
                async for group in inbox:
                    self._retire(group)

    async def _issue(self, groups: list[ChunkGroup], outbox: Outbox) -> None:
        """Buffers are taken in order, so a stage that waits for the next group always gets it."""
        for group in groups:
            start = perf_counter()
            group.buffer = await self._pool.take(group.buffer_size, self._in_flight)
            group.ready_at = perf_counter()
            self._in_flight.add(group)
            self._span("Buffers", 0, "wait for memory", start)
            await outbox.send(group)
        outbox.close()

    async def _serve(self, step: Step, inbox: Inbox, outbox: Outbox) -> None:
        # Threads of its own, since each thread that computes keeps its temporary arrays.
        count = step.stage.concurrency or self._workers or self._default_workers(step)
        with Threads(count) as threads:
            async with task_group() as workers:
                for number in range(count):
                    workers.start_soon(self._work, step, number, threads, inbox, outbox)
        outbox.close()

    async def _join_bands(self, step: Step, inbox: Inbox, outbox: Outbox) -> None:
        with Joiner(step.position, self._schedule) as joiner, Threads(1) as thread:
            async with aclosing(_receive(inbox, in_order=True)) as groups:
                async for group, _ in groups:
                    start = perf_counter()
                    await thread.run(joiner.join, group)
                    group.ready_at = self._span("Transposition", 0, "compute", start)
                    await outbox.send(group)
        outbox.close()

    def _default_workers(self, step: Step) -> int:
        """One per core, while their temporary arrays stay under half the buffers' memory."""
        affordable = (
            self._pool.limit // 2 // step.tuning.scratch if step.tuning.scratch else _MOST_WORKERS
        )
        return max(min(os.cpu_count() or 1, affordable), 1)

    async def _work(
        self, step: Step, worker: int, threads: Threads, inbox: Inbox, outbox: Outbox
    ) -> None:
        now = perf_counter()
        async with aclosing(_receive(inbox, in_order=step.stage.concurrency == 1)) as groups:
            async for group, turn_came_at in groups:
                now = self._span(step.name, worker, "wait for input", now)
                takes_turns = step.tuning.takes_turns and len(group.ranges) >= _MANY_CHUNKS
                async with self._turn if takes_turns else nullcontext():
                    seen = await apply(step, group, self._schedule, threads)
                activity = _ACTIVITIES.get(step.phase, "compute")
                now = self._span(step.name, worker, activity, now, seen) if seen else now
                self._time_at[step.name] += now - turn_came_at
                group.ready_at = now
                del seen  # An idle worker must not keep a buffer alive.
                await outbox.send(group)
                now = self._span(step.name, worker, "wait for room", now)

    def _retire(self, group: ChunkGroup) -> None:
        for chunk in group.chunks:
            if chunk.findings:
                self.findings[chunk.tensor, chunk.start] = chunk.findings
        self._in_flight.remove(group)
        nbytes = sum(chunk.nbytes for chunk in group.ranges)
        self._retired += 1
        sizes = {chunk.tensor: chunk.stop - chunk.start for chunk in group.chunks}
        largest = max(sizes, key=sizes.__getitem__, default=group.ranges[0].tensor)
        file = largest.address.file if largest.address else None
        self._pool.give_back(group.release())
        self._run.emit(Advanced(self._run.plan.name, nbytes, largest.source_name, file))

    def _span(
        self, stage: str, worker: int, activity: str, start: float, chunks: Sequence[Chunk] = ()
    ) -> float:
        end = perf_counter()
        if self._run.listeners:
            names, nbytes = tuple(c.tensor.name for c in chunks), sum(c.nbytes for c in chunks)
            span = Span(self._run.plan.name, stage, worker, activity, start, end, names, nbytes)
            self._run.emit(span)
        return end


async def _receive(
    inbox: Inbox, *, in_order: bool
) -> AsyncGenerator[tuple[ChunkGroup, float], None]:
    """Yield each group, with the time before which an earlier stage was holding it up."""
    early: dict[int, ChunkGroup] = {}
    expected, turn_came_at = 0, 0.0
    async for group in inbox:
        early[group.number if in_order else expected] = group
        while ready := early.pop(expected, None):
            turn_came_at = max(turn_came_at, ready.ready_at) if in_order else ready.ready_at
            yield ready, turn_came_at
            expected += 1
