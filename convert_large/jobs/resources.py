"""What the conversions of one call share: the memory budget, the listeners and the cluster."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio

from convert_large.jobs.options import Options
from convert_large.pipeline import BufferPool, SettingsError
from convert_large.pipeline.events import Listener
from convert_large.pipeline.graph.runtime import import_extra
from convert_large.pipeline.running.threads import Threads, in_own_task
from convert_large.pipeline.storage import Location

T = TypeVar("T")


@dataclass
class Resources:
    pool: BufferPool
    listeners: list[Listener]
    threads: Threads
    client: Any = None
    spared: Mapping[object, Location] = field(default_factory=dict)
    """The files of all sources, which no output may replace."""
    calibrating: anyio.Lock = field(default_factory=anyio.Lock)
    """One calibration takes every core, and the memory that it stated."""


async def with_resources(
    options: Options, listeners: Iterable[Listener], job: Callable[[Resources], Awaitable[T]]
) -> T:
    async def run() -> T:
        async with AsyncExitStack() as stack:
            threads = stack.enter_context(Threads())
            resources = Resources(BufferPool(options["max_memory"]), [*listeners], threads)
            if options["trace"] is not None:
                from convert_large.jobs.trace import Trace

                resources.listeners.append(await stack.enter_async_context(Trace(options["trace"])))
            if not options["dry_run"]:
                resources.client = options["cluster"]
            if isinstance(address := resources.client, str):
                resources.client = await threads.run(_connect, address)
                stack.push_async_callback(_disconnect, resources.client, threads)
            return await job(resources)

    return await in_own_task(run)


def _connect(address: str) -> Any:
    distributed = import_extra("distributed", "cluster")
    try:
        return distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SettingsError(f"`cluster`: {error}") from None


async def _disconnect(client: Any, threads: Threads) -> None:
    with anyio.CancelScope(shield=True):
        await threads.run(client.close)
