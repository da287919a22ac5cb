"""Worker threads and tasks that never outlive their run."""

import asyncio
import contextvars
import inspect
import itertools
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any, Self, TypeVar, TypeVarTuple

import anyio
import anyio.abc
import anyio.lowlevel

from convert_large.pipeline.events import Event, Listener

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Threads:
    """A pool of its own, since anyio's shared threads linger and are capped for everyone."""

    def __init__(self, most: int = 16) -> None:
        self.executor = ThreadPoolExecutor(most, "convert-large")  # They start on demand.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.executor.shutdown()

    async def run(self, function: Callable[[*Args], T], *args: *Args) -> T:
        """Call a function on a thread. Cancelling waits for it, as it may be using a buffer."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        context = contextvars.copy_context()

        def call() -> T:
            try:
                return context.run(function, *args)
            except StopIteration as error:  # A future cannot carry it, and would never finish.
                raise RuntimeError("a stage raised StopIteration") from error

        with anyio.CancelScope(shield=True):
            await (future := asyncio.get_running_loop().run_in_executor(self.executor, call))
        return future.result()

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Await an async function, or run a plain one on a thread."""
        if is_async(function):
            return await function(*args)
        result = await self.run(function, *args)
        return await result if inspect.isawaitable(result) else result


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


@asynccontextmanager
async def task_group() -> AsyncIterator[anyio.abc.TaskGroup]:
    """A task group that raises its first failure as itself, rather than in a group."""
    failure: BaseException | None = None
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
    except BaseExceptionGroup as group:
        failure = group.exceptions[0]
    if failure is not None:
        raise failure  # Outside the handler, so that its own context stays.


async def in_own_task(function: Callable[[], Awaitable[T]]) -> T:
    """Await a function where only anyio can cancel it.

    asyncio's own `cancel()` and timeouts ignore anyio's shields, and would cut a clean-up short.
    """
    results = []

    async def run() -> None:
        results.append(await function())

    async with task_group() as tasks:
        tasks.start_soon(run)
    if not results:
        raise asyncio.CancelledError
    return results[0]


class _Stopped(BaseException):
    pass


async def run_stoppable(work: Callable[..., T], listeners: Iterable[Listener] = ()) -> T:
    """Run long work on a thread. Its argument emits any events, and is where it is cancelled."""
    loop, stop, listeners = asyncio.get_running_loop(), threading.Event(), tuple(listeners)

    def emit(*events: Event) -> None:
        if stop.is_set():
            raise _Stopped
        for listener, event in itertools.product(listeners, events):
            loop.call_soon_threadsafe(listener, event)

    async def run() -> None:
        with suppress(_Stopped):
            results.append(await threads.run(work, emit))
        done.set()

    results: list[T] = []
    done = anyio.Event()
    with Threads() as threads:
        async with task_group() as tasks:
            tasks.start_soon(run)
            try:
                await done.wait()
            finally:
                stop.set()
    return results[0]
