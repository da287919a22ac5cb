"""What a conversion tells its caller."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Loss:
    """How far values moved: `error` is the length of the change over `norm`, their own length."""

    error: float = 0.0
    norm: float = 0.0

    def __add__(self, other: Loss) -> Loss:
        norm = math.hypot(self.norm, other.norm)
        change = math.hypot(self.error * self.norm, other.error * other.norm)
        return Loss(change / norm if norm else 0.0, norm)


NO_LOSS = Loss()


@dataclass(frozen=True)
class Finding:
    """Values of one tensor that a stage changed or, with a `reason`, chose to leave."""

    tensor: str
    action: str
    count: int
    largest: float
    """The source value of the greatest magnitude among them."""
    reason: str = ""
    role: str = ""
    """"mask" if the values only stood for infinity, or "weight", where the stage knows."""
    loss: Loss = NO_LOSS
    output_error: float = 0.0
    """After calibration: the relative error of the matrix's product, on rows set aside."""
    plain_output_error: float = 0.0
    """What that would have been without calibration."""

    @property
    def error(self) -> float:
        return self.loss.error


def merge_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Combine the findings of one tensor's chunks."""
    merged: dict[tuple[str, ...], Finding] = {}
    for finding in findings:
        if earlier := merged.get(key := (finding.action, finding.reason, finding.role)):
            largest = max(earlier.largest, finding.largest, key=abs)
            count, loss = earlier.count + finding.count, earlier.loss + finding.loss
            finding = replace(finding, count=count, largest=largest, loss=loss)
        merged[key] = finding
    return list(merged.values())


@dataclass(frozen=True)
class OutputFile:
    path: Any
    """A Path or, for a remote output, a URL."""
    size: int
    tensors: int


@dataclass(frozen=True)
class Effort:
    """What this particular run did towards the result."""

    seconds: float = 0
    bytes_read: int = 0
    bytes_resumed: int = 0
    """The source bytes that earlier runs had converted."""
    up_to_date: bool = False
    """Whether an earlier run had finished the very same conversion."""
    bottleneck: str | None = None
    """The stage that chunks spent the longest in and waiting for."""
    disk_needed: int = 0
    refusal: str = ""
    """In a dry run: why a real one would stop."""


@dataclass(frozen=True)
class Report:
    """The result of a conversion. Reports are equal however often the run was interrupted."""

    name: str
    files: tuple[OutputFile, ...]
    """The .onnx file, then its shards."""
    tensors: int
    changed: tuple[Finding, ...]
    left_alone: tuple[Finding, ...]
    retyped: dict[str, int] = field(default_factory=dict, hash=False)
    """How many tensors got each new type."""
    dry_run: bool = False
    notices: tuple[str, ...] = field(default=(), compare=False)
    source_size: int = field(default=0, compare=False)
    """Of its files or, if it has none, of its tensors."""
    effort: Effort = field(default=Effort(), compare=False)

    @property
    def model(self) -> Any:
        """The .onnx file, if the pipeline has a Writer."""
        return self.files[0].path if self.files else None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)
