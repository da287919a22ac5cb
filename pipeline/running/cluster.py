"""An executor that shares a run among Dask workers. Dask does all the scheduling and retrying."""

from __future__ import annotations

import asyncio
import pickle
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from convert_large.pipeline.errors import ConversionError, OutputError, SettingsError
from convert_large.pipeline.events import Advanced
from convert_large.pipeline.plan import Plan
from convert_large.pipeline.report import Finding
from convert_large.pipeline.run import Run
from convert_large.pipeline.running.buffers import BufferPool
from convert_large.pipeline.running.conversion import Conversion
from convert_large.pipeline.running.output import Done, Output, Share
from convert_large.pipeline.running.schedule import ChunkKey, Schedule
from convert_large.pipeline.running.threads import Threads, task_group
from convert_large.pipeline.stage import Stage

_RETRIES = 2


@dataclass(frozen=True)
class Cluster:
    """A `distributed.Client`, and the settings of each task that runs on it."""

    client: Any
    max_memory: int
    workers: int | None

    async def __call__(self, run: Run, stages: Sequence[Stage], schedule: Schedule) -> Done:
        """Have the workers convert each unfinished share, and adopt it as it arrives."""
        if not isinstance(output := stages[-1], Output) or not run.plan.source_files:
            raise SettingsError("a cluster needs a Writer, and a source that its workers can read.")
        futures: dict[str, Any] = {}
        done: dict[ChunkKey, list[Finding]] = {}

        def submit(share: Share) -> None:
            import cloudpickle

            plan = Plan(name=run.plan.name)
            plan.tensors, plan.chunk_size = share.tensors, run.plan.chunk_size
            lengths = {t.root: schedule.lengths[t.root] for t in share.tensors}
            task = cloudpickle.dumps(([*stages[:-1], share.sink], plan, lengths))
            key, settings = f"convert-shard-{uuid.uuid4().hex}", (self.max_memory, self.workers)
            futures[share.name] = self.client.submit(
                _convert_share, task, *settings, key=key, retries=_RETRIES
            )

        async def collect(share: Share) -> None:
            ended, loop = asyncio.Event(), asyncio.get_running_loop()
            futures[share.name].add_done_callback(
                lambda _: loop.is_closed() or loop.call_soon_threadsafe(ended.set)
            )
            await ended.wait()
            await thread.run(_check, share.name, futures[share.name])
            done.update(await thread.run(output.adopt, share.name))
            futures[share.name].release()
            # A weight's parts may lie in two shards, so it counts where its first part is.
            firsts = (t for t in share.tensors if not any(d.part_number for d in t.derivations()))
            run.emit(Advanced(run.plan.name, sum(t.root.nbytes for t in firsts), "", share.name))

        with Threads(1) as thread:
            try:
                async with task_group() as tasks:
                    for share in await thread.run(output.shares):
                        await thread.run(submit, share)
                        tasks.start_soon(collect, share)
            finally:
                for future in futures.values():
                    future.release()
        return done


def _check(name: str, future: Any) -> None:
    try:
        future.client.gather(future, asynchronous=False)
    except ConversionError:
        raise
    except (Exception, asyncio.CancelledError) as error:
        raise OutputError(f"the cluster could not convert {name}: {error!r}") from error


def _convert_share(task: bytes, max_memory: int, workers: int | None) -> None:
    stages, *share = pickle.loads(task)
    asyncio.run(Conversion(stages, BufferPool(max_memory), workers).run(share=tuple(share)))
