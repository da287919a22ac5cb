"""Share a run's shards among Dask workers. Dask does all the scheduling and retrying."""

from __future__ import annotations

import asyncio
import io
import pickle
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convert_large.pipeline.chunk import Chunk
from convert_large.pipeline.errors import ConversionError, OutputError, os_errors_as
from convert_large.pipeline.events import Advanced
from convert_large.pipeline.graph.runtime import import_extra
from convert_large.pipeline.pipeline import Pipeline
from convert_large.pipeline.plan import Plan
from convert_large.pipeline.run import Run
from convert_large.pipeline.running.threads import task_group
from convert_large.pipeline.stage import Sink
from convert_large.pipeline.storage import QUEUE_DEPTH
from convert_large.stages.writer.destination import Destination
from convert_large.stages.writer.files import Files
from convert_large.stages.writer.receipts import Drop
from convert_large.stages.writer.scratch import Scratch, remove_abandoned

_RETRIES = 2


@dataclass(frozen=True)
class Cluster:
    """A `distributed.Client`, and the settings of each task that runs on it."""

    client: Any
    max_memory: int | str | None = None
    workers: int | None = None


@dataclass
class _ShardSink(Sink):
    """Builds one shard under a name of its own, so that a task may run twice at once."""

    drop: Drop
    shard: str
    size: int
    chunks: int
    aligned: bool

    concurrency = QUEUE_DEPTH
    borrows = True
    reports_changes = True
    __hash__ = object.__hash__

    def start(self, run: Run) -> None:
        staging = self.drop.staging if isinstance(self.drop.staging, Path) else None
        with os_errors_as(OutputError, "write, on a worker, to", staging):
            if not staging:
                remove_abandoned()
            self._scratch = Scratch(staging)
        sizes, aligned = {self.shard: self.size}, [self.shard] * self.aligned
        self._files = Files(self._scratch.path, sizes, aligned, {self.shard: self.chunks})

    def process_batch(self, chunks: Sequence[Chunk]) -> None:
        self._files.write([(chunk.address, chunk) for chunk in chunks if chunk.address])

    def finish(self, run: Run) -> None:
        self.drop.put(self._scratch.path / self.shard, self._files.take_records())

    def close(self) -> None:
        if hasattr(self, "_files"):
            self._files.close()
            self._scratch.remove()


async def share_shards(destination: Destination, cluster: Cluster) -> None:
    """Have the workers convert each unfinished shard, and adopt it as it arrives."""
    run, client = destination.run, cluster.client
    tasks = await run.threads.run(_tasks, destination)
    futures = {}

    def submit() -> None:
        for shard, task in tasks.items():
            key, settings = (
                f"convert-shard-{uuid.uuid4().hex}",
                (cluster.max_memory, cluster.workers),
            )
            futures[shard] = client.submit(
                _convert_shard, task, *settings, key=key, retries=_RETRIES
            )

    async def collect(shard: str) -> None:
        done, loop = asyncio.Event(), asyncio.get_running_loop()
        futures[shard].add_done_callback(
            lambda _: loop.is_closed() or loop.call_soon_threadsafe(done.set)
        )
        await done.wait()
        async with one_at_a_time:
            await run.threads.run(_adopt, destination, shard, futures[shard])
        futures[shard].release()
        # A weight's parts may lie in two shards, so it counts where its first part is.
        firsts = (t for t in destination.layout.tensors[shard] if t.inherits_findings)
        run.emit(Advanced(run.plan.name, sum(t.root.nbytes for t in firsts), "", shard))

    one_at_a_time = asyncio.Lock()
    try:
        await run.threads.run(submit)
        async with task_group() as group:
            for shard in futures:
                group.start_soon(collect, shard)
    finally:
        for future in futures.values():
            future.release()


def _adopt(destination: Destination, shard: str, future: Any) -> None:
    try:
        future.client.gather(future, asynchronous=False)
    except ConversionError:
        raise
    except (Exception, asyncio.CancelledError) as error:
        raise OutputError(f"the cluster could not convert {shard}: {error!r}") from error
    if not destination.adopt(shard):
        raise OutputError(f"a worker wrote {shard}, but it is not here. They need shared storage.")


def _tasks(destination: Destination) -> dict[str, bytes]:
    """Return for each unfinished shard its stages and its share of the plan, but no values."""
    run, layout, drop, tasks = destination.run, destination.layout, destination.drop(), {}
    pickler = import_extra("cloudpickle", "cluster").Pickler

    class WithoutWriter(pickler):  # type: ignore[misc,valid-type]
        def persistent_id(self, item: object) -> str | None:
            return "sink" if item is run.stages[-1] else None

    for shard in destination.chunks_left():
        plan = Plan(name=run.plan.name)
        plan.tensors, plan.chunk_size = layout.tensors[shard], run.plan.chunk_size
        chunks = sum(1 for _ in layout.chunks(shard))
        sink = _ShardSink(drop, shard, layout.sizes[shard], chunks, shard in destination.aligned)
        pickle.dump(sink, task := io.BytesIO())
        WithoutWriter(task).dump((run.stages, plan))
        tasks[shard] = task.getvalue()
    return tasks


def _convert_shard(task: bytes, max_memory: int | str | None, workers: int | None) -> None:
    sink = pickle.load(stream := io.BytesIO(task))

    class WithSink(pickle.Unpickler):
        def persistent_load(self, _: object) -> object:
            return sink

    stages, plan = WithSink(stream).load()
    # Dask runs a finished task again if the worker that held its result dies.
    if not sink.drop.find(sink.shard):
        asyncio.run(Pipeline(*stages, max_memory=max_memory, workers=workers).run_share(plan))
