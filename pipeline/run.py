"""The state of one run, which the runner and the stages' hooks share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from convert_large.pipeline.events import Event, Listener, Notice
from convert_large.pipeline.numbers import dtypes
from convert_large.pipeline.plan import Plan
from convert_large.pipeline.report import Effort, Finding, OutputFile, Report, merge_findings
from convert_large.pipeline.running.schedule import Schedule
from convert_large.pipeline.running.threads import Threads
from convert_large.pipeline.stage import Stage
from convert_large.pipeline.tensor import Tensor

ChunkKey = tuple[Tensor, int]
"""One of the plan's tensors, and the start of a chunk of it."""


@dataclass(eq=False)
class Run:
    plan: Plan
    stages: Sequence[Stage]
    schedule: Schedule
    threads: Threads
    listeners: Sequence[Listener]
    done: set[ChunkKey] = field(default_factory=set)
    """Chunks that an earlier run finished, which this one skips."""
    findings: dict[ChunkKey, list[Finding]] = field(default_factory=dict)
    earlier_findings: Sequence[Finding] | None = None
    """Set by a sink that finds the whole job done already. Nothing is streamed then."""
    delegate: Callable[[], Awaitable[None]] | None = None
    """Set by a sink that has others convert some chunks. It adds those to `done`."""
    files: Sequence[OutputFile] = ()
    disk_needed: int = 0

    def emit(self, event: Event) -> None:
        for listener in self.listeners:
            listener(event)

    def notice(self, text: str) -> None:
        """Tell the user something now, and again in the report. Call it on the event loop."""
        self.plan.notices.append(text)
        self.emit(Notice(self.plan.name, text))

    def all_findings(self) -> Iterator[Finding]:
        """Yield the findings for whole tensors, in plan order."""
        if self.earlier_findings is not None:
            yield from self.earlier_findings
            return
        by_tensor: dict[Tensor, list[Finding]] = {}
        for key in sorted(self.findings, key=lambda key: key[1]):
            by_tensor.setdefault(key[0], []).extend(self.findings[key])
        for tensor in self.plan.tensors:
            for finding in merge_findings(by_tensor.get(tensor, ())):
                yield from (replace(finding, tensor=t.source_name) for t in (tensor, *tensor.ties))
        yield from self.plan.findings

    def report(self, effort: Effort, *, dry_run: bool = False) -> Report:
        findings = list(self.all_findings())
        retyped = (
            dtypes.name(tensor.data_type)
            for tensor in self.plan.tensors
            if tensor.data_type != tensor.root.data_type
            if not any(ancestor.part for ancestor in tensor.lineage())
        )
        return Report(
            name=self.plan.name,
            files=tuple(self.files),
            tensors=sum(1 + len(tensor.ties) for tensor in self.plan.tensors),
            changed=tuple(finding for finding in findings if not finding.reason),
            left_alone=tuple(finding for finding in findings if finding.reason),
            retyped=dict(Counter(retyped)),
            dry_run=dry_run,
            notices=tuple(self.plan.notices),
            effort=replace(effort, disk_needed=self.disk_needed),
        )
