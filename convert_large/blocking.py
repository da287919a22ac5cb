"""Blocking twins of async functions."""

from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import ParamSpec, TypeVar

from anyio.from_thread import start_blocking_portal

P = ParamSpec("P")
T = TypeVar("T")


def blocking(function: Callable[P, Awaitable[T]]) -> Callable[P, T]:
    """Run the event loop on a thread of its own.

    That works where a loop is running already, as in Jupyter, and unlike `asyncio.run` it installs
    no signal handler. KeyboardInterrupt cancels the work and waits for its clean-up.
    """

    @wraps(function, assigned=["__module__", "__doc__"])
    def twin(*args: P.args, **kwargs: P.kwargs) -> T:
        with start_blocking_portal() as portal:
            return portal.call(partial(function, *args, **kwargs))

    twin.__name__ = twin.__qualname__ = f"{function.__name__}_sync"
    return twin
