"""Stop within a second of Ctrl-C or SIGTERM."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_GRACE_SECONDS = 0.7


@contextmanager
def stopping_on_signals(farewell: Callable[[], None]) -> Iterator[None]:
    """Cancel the work so that it records its progress, but do not wait long for that.

    A thread cannot be interrupted inside protobuf or a stalled disk. Leaving it behind is as safe
    as being killed, which the journal is made for.
    """
    received = 0
    leaving = threading.Lock()

    def leave() -> None:
        with leaving:  # Never released: whoever comes first ends the process.
            try:
                farewell()
            finally:
                os._exit(128 + received)

    def on_signal(number: int, _: object) -> None:
        nonlocal received
        if not received:
            received = number
            threading.Timer(_GRACE_SECONDS, leave).start()
            raise KeyboardInterrupt

    before = {
        number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        if received:
            leave()
        for number, handler in before.items():
            signal.signal(number, handler)
