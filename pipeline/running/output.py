"""The runner's contract with a sink that keeps its work, so that a job can resume or be shared."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from convert_large.pipeline.plan import Plan
from convert_large.pipeline.report import Finding, OutputFile
from convert_large.pipeline.running.schedule import ChunkKey, Schedule
from convert_large.pipeline.stage import Sink
from convert_large.pipeline.tensor import Tensor

Done = Mapping[ChunkKey, list[Finding]]
"""Chunks that are safely written, with what was found in each."""


class Job(NamedTuple):
    plan: Plan
    schedule: Schedule
    settings: list[dict[str, Any]]
    """Each stage's name and identity."""
    check_cancelled: Callable[[], None]


@dataclass(frozen=True)
class Status:
    """What an output holds when a run begins."""

    files: Sequence[OutputFile] = ()
    disk_needed: int = 0
    done: Done = field(default_factory=dict)
    finished: Sequence[Finding] | None = None
    """If an earlier run finished the whole job: what it found."""
    notice: str = ""
    refusal: str = ""
    """In a dry run: why a real one would stop."""


class Share(NamedTuple):
    """Tensors that another process can convert on its own, into the given sink."""

    name: str
    tensors: list[Tensor]
    sink: Output


class Output(Sink, ABC):
    """These are called on a thread, apart from the usual hooks, which stay free for subclasses."""

    @abstractmethod
    def open(self, job: Job, *, dry_run: bool) -> Status:
        """Before its `start`. A dry run must change nothing."""

    @abstractmethod
    def commit(self, findings: Sequence[Finding]) -> None:
        """Before its `finish`."""

    @abstractmethod
    def release(self) -> None:
        """However the run ended."""

    def shares(self) -> list[Share]:
        return []

    def adopt(self, share: str) -> Done:
        """Take over a share that another process has finished."""
        raise NotImplementedError
