"""The contract of a stage. It knows nothing of queues, threads, progress or its neighbours."""

from __future__ import annotations

import enum
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from convert_large.pipeline.chunk import Chunk
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.pipeline.plan import Plan
from convert_large.pipeline.tensor import Tensor

if TYPE_CHECKING:
    from convert_large.pipeline.run import Run

Result = Array | Sequence[Array] | Chunk | None
ChunkFunction = Callable[[Chunk], Result | Awaitable[Result]]


class Phase(enum.IntEnum):
    """The order in which stages must come."""

    SOURCE = enum.auto()
    TRANSFORM = enum.auto()
    LAYOUT = enum.auto()
    SINK = enum.auto()


class Stage:
    """Override `plan`, `process` or both. Every hook but `plan` may be plain or async."""

    phase = Phase.TRANSFORM
    concurrency: int | None = 1
    """How many chunks it takes at once; None for one per worker. With 1 they come in order."""
    scratch = 0
    """The bytes of temporary arrays that each of its workers needs."""
    borrows = False
    """Whether it works in the pooled buffers, sparing two copies. It must then keep no array."""
    takes_turns = False
    """Whether it waits for nothing but a local disk, so that other such stages may wait for it."""
    edits_graph = True
    """Whether `plan` may edit `plan.model`. False spares a walk over the graph."""
    identity: Any = None
    """JSON that changes whenever the stage's results would. Without it, runs never resume."""
    reports_changes = False
    """Whether it calls `chunk.report` on each chunk that it changes. It is not inherited."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.reports_changes = vars(cls).get("reports_changes", False)

    @property
    def name(self) -> str:
        return type(self).__name__

    def plan(self, plan: Plan) -> None:
        """Change the plan, on a worker thread."""

    def wants(self, tensor: Tensor) -> bool:
        """Say whether `process` is to see a tensor. It always sees those that `plan` retyped."""
        return tensor.is_weight

    def treatment(self, tensor: Tensor) -> str:
        """Name what `process` does to a tensor. Tied weights stay tied if theirs are equal."""
        return tensor.name

    def process(self, chunk: Chunk) -> Result | Awaitable[Result]:
        """Change `chunk.values` in place or return new values."""
        return None

    def process_batch(self, chunks: Sequence[Chunk]) -> None:
        """Stands in for `process` in a stage that borrows, to share work among small chunks."""
        raise NotImplementedError

    def start(self, run: Run) -> Awaitable[None] | None:
        """Prepare, once every stage has planned."""
        return None

    def finish(self, run: Run) -> Awaitable[None] | None:
        """Conclude, after the last chunk and only if all went well."""
        return None

    def close(self) -> Awaitable[None] | None:
        """Release what `start` acquired, however the run ended."""
        return None

    def overrides(self, hook: str) -> bool:
        return getattr(getattr(self, hook), "__func__", None) is not getattr(Stage, hook)


class Source(Stage):
    """The first stage: `plan` calls `plan.load(model)`, and `process` supplies values."""

    phase = Phase.SOURCE
    edits_graph = False

    def wants(self, tensor: Tensor) -> bool:
        return tensor.held is None

    def treatment(self, tensor: Tensor) -> str:
        return ""


class Sink(Stage):
    """The last stage. It sees every numeric tensor, and what it returns is ignored."""

    phase = Phase.SINK
    edits_graph = False

    def wants(self, tensor: Tensor) -> bool:
        return True

    def treatment(self, tensor: Tensor) -> str:
        return ""

    def preview(self, run: Run) -> Awaitable[None] | None:
        """Stands in for `start` in a dry run, and must change nothing."""
        return None


class Map(Stage):
    """A function over chunks of weights. `Pipeline` wraps a bare function in one."""

    def __init__(
        self, function: ChunkFunction, *, identity: Any = None, concurrency: int | None = 1
    ) -> None:
        self.process = function  # type: ignore[assignment,method-assign]
        self.identity, self.concurrency = identity, concurrency

    @property
    def name(self) -> str:
        return getattr(self.process, "__name__", type(self.process).__name__)
