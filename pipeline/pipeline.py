"""A pipeline: plan, stream, and let each stage conclude."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from convert_large.pipeline.errors import SettingsError
from convert_large.pipeline.events import Listener
from convert_large.pipeline.numbers.sizes import Size
from convert_large.pipeline.report import Report
from convert_large.pipeline.running.buffers import BufferPool
from convert_large.pipeline.running.conversion import Conversion
from convert_large.pipeline.running.stream import ChunkStream
from convert_large.pipeline.running.threads import in_own_task, task_group
from convert_large.pipeline.stage import ChunkFunction, Map, Stage

MAX_WORKERS = 256


class Pipeline:
    """A source, any number of stages or functions, and optionally Split and a sink."""

    def __init__(
        self,
        *stages: Stage | ChunkFunction,
        max_memory: Size | BufferPool | None = None,
        workers: int | None = None,
        listeners: Iterable[Listener] = (),
        cluster: Any = None,
    ) -> None:
        """`cluster` is a `distributed.Client`, among whose workers the shards are shared."""
        if workers is not None and not 1 <= workers <= MAX_WORKERS:
            raise SettingsError(f"`workers` must be from 1 to {MAX_WORKERS}, not {workers}.")
        self.stages = tuple(map(_as_stage, stages))
        self._max_memory, self._workers, self._cluster = max_memory, workers, cluster
        self._listeners = tuple(listeners)
        self._pool()  # Refuses a bad size now.

    async def run(self) -> Report:
        """Convert the model."""
        return await in_own_task(partial(self._run, self.stages))

    async def dry_run(self) -> Report:
        """Plan the conversion and report its files, reading only samples and writing nothing."""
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

    async def _run(self, stages: Sequence[Stage], *, dry_run: bool = False) -> Report:
        pool, executor = self._pool(), None
        if self._cluster is not None:
            from convert_large.pipeline.running.cluster import Cluster

            executor = Cluster(self._cluster, pool.limit, self._workers)
        conversion = Conversion(stages, pool, self._workers, self._listeners, executor)
        return await conversion.run(dry_run=dry_run)


def _as_stage(stage: Stage | ChunkFunction) -> Stage:
    if isinstance(stage, Stage):
        return stage
    if isinstance(stage, type):
        raise SettingsError(f"{stage.__name__} is a class. Pass an instance: {stage.__name__}().")
    if not callable(stage):
        raise SettingsError(f"{stage!r} is neither a function nor a subclass of Stage.")
    return Map(stage)
