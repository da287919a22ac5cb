"""The contract of a stage. It knows nothing of queues, threads, progress or its neighbours."""

from __future__ import annotations

import enum
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from convert_large.pipeline.chunk import Chunk
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.pipeline.plan import Plan
from convert_large.pipeline.run import Run
from convert_large.pipeline.tensor import Tensor

Result = Array | Sequence[Array] | Chunk | None
ChunkFunction = Callable[[Chunk], Result | Awaitable[Result]]


class Phase(enum.IntEnum):
    """The order in which stages must come."""

    SOURCE = enum.auto()
    TRANSFORM = enum.auto()
    LAYOUT = enum.auto()
    SINK = enum.auto()


class Tuning(NamedTuple):
    """Shortcuts for a built-in stage. A subclass with its own `plan` or `process` loses them."""

    process_all: Callable[[Sequence[Chunk]], None] | None = None
    """Stands in for `process`, to share one read or write among small chunks."""
    takes_turns: bool = False
    """It waits for nothing but a local disk, so other such stages may wait for it."""
    reports_changes: bool = False
    """It reports on each chunk that it changes."""
    edits_graph: bool = True
    scratch: int = 0
    """The bytes of temporary arrays that each of its workers needs."""
    resident: int = 0
    """The bytes that it needs besides, which the default budget for buffers leaves it."""


class Stage:
    """Override `plan`, `process` or both. Every hook but `plan` may be plain or async."""

    identity: Any = None
    """JSON that changes whenever the results would. It is not inherited."""
    concurrency: int | None = 1
    """How many chunks it takes at once; None for one per worker. With 1 they come in order."""
    borrows = False
    """Whether it works in the pooled buffers, sparing two copies. It must then keep no array."""

    _phase = Phase.TRANSFORM
    _tuning = Tuning()
    _kernel_version = 0
    """Raised whenever a built-in stage gives other bytes for one plan, so that runs start over."""

    def plan(self, plan: Plan) -> None:
        """Change the plan, on a worker thread."""

    def wants(self, tensor: Tensor) -> bool:
        """Say whether `process` is to see a tensor, besides those that it makes new ones from."""
        return tensor.is_weight

    def treatment(self, tensor: Tensor) -> str:
        """Name what `process` does to a tensor. Tied weights stay tied if theirs are equal."""
        return tensor.name

    def process(self, chunk: Chunk) -> Result | Awaitable[Result]:
        """Change `chunk.values` in place or return new values."""
        return None

    def start(self, run: Run) -> Awaitable[None] | None:
        """Prepare, before the first chunk."""
        return None

    def finish(self, run: Run) -> Awaitable[None] | None:
        """Conclude, after the last chunk and only if all went well."""
        return None

    def close(self) -> Awaitable[None] | None:
        """Release what `start` acquired, however the run ended."""
        return None


class Source(Stage):
    """The first stage: `plan` calls `plan.load(model)`, and `process` supplies values."""

    _phase = Phase.SOURCE

    def _last_edit(self, plan: Plan) -> None:
        """Change nodes, and no tensor, once the stages that change values have planned."""

    def wants(self, tensor: Tensor) -> bool:
        return type(tensor.origin) is not bytes

    def treatment(self, tensor: Tensor) -> str:
        return ""


class Sink(Stage):
    """The last stage. It sees every numeric tensor, and what it returns is ignored."""

    _phase = Phase.SINK

    def wants(self, tensor: Tensor) -> bool:
        return True

    def treatment(self, tensor: Tensor) -> str:
        return ""


class Map(Stage):
    """A function over chunks of weights. `Pipeline` wraps a bare function in one."""

    def __init__(
        self, function: ChunkFunction, *, identity: Any = None, concurrency: int | None = 1
    ) -> None:
        self.process = function  # type: ignore[assignment,method-assign]
        self.identity, self.concurrency = identity, concurrency
