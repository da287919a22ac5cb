"""What a run tells its listeners. They are called on the event loop, so they must be quick."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Event:
    model: str
    """The plan's name. In a batch, the output's path below the batch's folder."""


@dataclass(frozen=True)
class Notice(Event):
    text: str


@dataclass(frozen=True)
class Queued(Event):
    """A batch is going to convert this model."""


@dataclass(frozen=True)
class Started(Event):
    """Planning is done. The `unit` is the source's byte, a run's node, or an operation."""

    total: int
    resumed: int
    unit: str = "byte"


@dataclass(frozen=True)
class Advanced(Event):
    """Some more bytes have passed the last stage."""

    nbytes: int
    tensor: str
    file: str | None


@dataclass(frozen=True)
class Ended(Event):
    """The run is over, whether it succeeded or not."""


@dataclass(frozen=True)
class Span(Event):
    """One of a stage's workers worked or waited. Times are `time.perf_counter` seconds."""

    stage: str
    worker: int
    activity: str
    """"read", "compute" or "write", or "wait for" and then "input", "room" or "memory"."""
    start: float
    end: float
    tensors: tuple[str, ...] = ()
    nbytes: int = 0


Listener = Callable[[Event], None]
