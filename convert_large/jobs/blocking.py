"""Blocking twins of async functions."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def blocking(function: Callable[P, Awaitable[T]]) -> Callable[P, T]:
    """Run the event loop on a thread of its own.

    That works where a loop is running already, as in Jupyter, and off the main thread asyncio
    installs no signal handler. KeyboardInterrupt cancels the work and waits for its clean-up.
    """

    @wraps(function, assigned=["__module__", "__doc__"])
    def twin(*args: P.args, **kwargs: P.kwargs) -> T:
        stop: Future[None] = Future()

        async def run() -> T:
            task = asyncio.ensure_future(function(*args, **kwargs))
            asyncio.wrap_future(stop).add_done_callback(lambda _: task.cancel())
            return await task

        with ThreadPoolExecutor(1, "convert-large") as thread:
            try:
                return thread.submit(lambda: asyncio.run(run())).result()
            finally:
                stop.set_result(None)

    twin.__name__ = twin.__qualname__ = f"{function.__name__}_sync"
    return twin
