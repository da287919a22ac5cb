"""What a stage's `start` and `finish` get to see of a run."""

from collections.abc import Sequence
from dataclasses import dataclass

from convert_large.pipeline.events import Event, Listener, Notice
from convert_large.pipeline.plan import Plan


@dataclass(frozen=True)
class Run:
    plan: Plan
    listeners: Sequence[Listener]

    def emit(self, event: Event) -> None:
        for listener in self.listeners:
            listener(event)

    def notice(self, text: str) -> None:
        """Tell the user something now, and again in the report. Call it on the event loop."""
        self.plan.notices.append(text)
        self.emit(Notice(self.plan.name, text))
