"""Move a run's batches through its stages, which bounded queues join."""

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
from convert_large.pipeline.events import Advanced, Span, Started
from convert_large.pipeline.report import Effort
from convert_large.pipeline.run import Run
from convert_large.pipeline.running.apply import apply
from convert_large.pipeline.running.buffers import BufferPool, reuse_temporaries
from convert_large.pipeline.running.schedule import Batch, Piece
from convert_large.pipeline.running.threads import Threads, task_group
from convert_large.pipeline.stage import Phase, Stage

Inbox = MemoryObjectReceiveStream[Batch]
Outbox = MemoryObjectSendStream[Batch]

_QUEUE_LENGTH, _MOST_WORKERS = 2, 8
# With this many chunks to a batch, threads lose more at the interpreter's lock than they gain.
_CROWD = 256
_ACTIVITIES = {Phase.SOURCE: "read", Phase.SINK: "write"}


def has_chunk_half(stage: Stage) -> bool:
    return stage.overrides("process") or stage.overrides("process_batch")


class Runner:
    def __init__(self, run: Run, pool: BufferPool, workers: int | None) -> None:
        self._run, self._pool, self._workers = run, pool, workers
        self._in_flight: set[Batch] = set()
        self._turn = anyio.Lock()
        self._bytes_read = 0
        self._time_at: dict[str, float] = defaultdict(float)

    async def stream(self) -> Effort:
        """Pass every chunk that is not yet done through the stages. Stop at the first failure."""
        run = self._run
        reuse_temporaries()
        packed = await run.threads.run(run.schedule.pack, run.done)
        resumed = run.schedule.total - _bytes_in(packed)
        run.emit(Started(run.plan.name, run.schedule.total, resumed))
        if run.delegate:
            await run.delegate()
            packed = await run.threads.run(run.schedule.pack, run.done)
        try:
            await self._connect(packed)
        finally:
            for batch in self._in_flight:
                self._pool.give_back(batch.release())
        if self._bytes_read != _bytes_in(packed):
            await anyio.lowlevel.checkpoint_if_cancelled()
            raise StageError("a stage was cancelled from within, so chunks are missing.")
        slowest = max(self._time_at, key=self._time_at.__getitem__, default=None)
        slowest = None if run.delegate else slowest
        return Effort(
            bytes_read=run.schedule.total - resumed, bytes_resumed=resumed, bottleneck=slowest
        )

    async def _connect(self, packed: list[tuple[list[Piece], int]]) -> None:
        source, *others = self._run.stages
        stages = [s for s in others if has_chunk_half(s) or (s.edits_graph and s.overrides("plan"))]
        with ExitStack() as queues:

            def new_queue() -> tuple[Outbox, Inbox]:
                outbox, inbox = anyio.create_memory_object_stream[Batch](_QUEUE_LENGTH)
                return queues.enter_context(outbox), queues.enter_context(inbox)

            async with task_group() as tasks:
                outbox, inbox = new_queue()
                tasks.start_soon(self._issue, packed, outbox)
                for stage in (source, *stages):
                    outbox, next_inbox = new_queue()
                    tasks.start_soon(self._serve, stage, inbox, outbox)
                    inbox = next_inbox
                async for batch in inbox:
                    self._retire(batch)

    async def _issue(self, packed: list[tuple[list[Piece], int]], outbox: Outbox) -> None:
        """Buffers are taken in order, so a stage that waits for the next batch always gets it."""
        for number, (pieces, size) in enumerate(packed):
            start = perf_counter()
            batch = Batch(number, pieces, await self._pool.take(size), perf_counter())
            self._in_flight.add(batch)
            self._span("Buffers", 0, "wait for memory", start)
            await outbox.send(batch)
        outbox.close()

    async def _serve(self, stage: Stage, inbox: Inbox, outbox: Outbox) -> None:
        # Threads of its own, since each thread that computes keeps its temporary arrays.
        count = stage.concurrency or self._workers or self._default_workers(stage)
        with Threads(count) as threads:
            async with task_group() as workers:
                for number in range(count):
                    workers.start_soon(self._work, stage, number, threads, inbox, outbox)
        outbox.close()

    def _default_workers(self, stage: Stage) -> int:
        """One per core, while their temporary arrays stay under half the buffers' memory."""
        affordable = self._pool.limit // 2 // stage.scratch if stage.scratch else _MOST_WORKERS
        return max(min(os.cpu_count() or 1, affordable), 1)

    async def _work(
        self, stage: Stage, worker: int, threads: Threads, inbox: Inbox, outbox: Outbox
    ) -> None:
        now = perf_counter()
        async with aclosing(_receive(inbox, in_order=stage.concurrency == 1)) as batches:
            async for batch, turn_came_at in batches:
                now = self._span(stage.name, worker, "wait for input", now)
                takes_turns = stage.takes_turns and len(batch.pieces) >= _CROWD
                async with self._turn if takes_turns else nullcontext():
                    seen = await apply(stage, batch, threads)
                activity = _ACTIVITIES.get(stage.phase, "compute")
                now = self._span(stage.name, worker, activity, now, seen) if seen else now
                self._time_at[stage.name] += now - turn_came_at
                batch.ready_at = now
                del seen  # An idle worker must not keep a buffer alive.
                await outbox.send(batch)
                now = self._span(stage.name, worker, "wait for room", now)

    def _retire(self, batch: Batch) -> None:
        for chunk in batch.chunks:
            if chunk.findings:
                self._run.findings[chunk.tensor, chunk.start] = chunk.findings
        self._in_flight.remove(batch)
        nbytes = sum(piece.nbytes for piece in batch.pieces)
        self._bytes_read += nbytes
        largest = max(batch.chunks, key=lambda chunk: chunk.stop - chunk.start).tensor
        file = largest.address.file if largest.address else None
        self._pool.give_back(batch.release())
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


def _bytes_in(packed: list[tuple[list[Piece], int]]) -> int:
    return sum(piece.nbytes for pieces, _ in packed for piece in pieces)


async def _receive(inbox: Inbox, *, in_order: bool) -> AsyncGenerator[tuple[Batch, float], None]:
    """Yield each batch, with the time before which an earlier stage was holding it up."""
    early: dict[int, Batch] = {}
    expected, turn_came_at = 0, 0.0
    async for batch in inbox:
        early[batch.number if in_order else expected] = batch
        while ready := early.pop(expected, None):
            turn_came_at = max(turn_came_at, ready.ready_at) if in_order else ready.ready_at
            yield ready, turn_came_at
            expected += 1
