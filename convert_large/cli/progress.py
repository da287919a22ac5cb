"""Show a run's events on stderr: live bars in a terminal, an occasional line elsewhere."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from convert_large.cli.text import as_flags, count, plain, say, shortened
from convert_large.jobs.printable import printable
from convert_large.pipeline import Advanced, Ended, Event, Notice, Queued, Started
from convert_large.pipeline.numbers.sizes import format_size

LINE_SECONDS = 5.0
_RATE_SECONDS = 20.0


@dataclass
class _Model:
    total: int
    done: int
    unit: str
    tensor: str = ""
    file: str = ""
    samples: list[tuple[float, int]] = field(default_factory=list)
    """When `done` had which value, about a second apart."""

    def advance(self, nbytes: int) -> None:
        self.done = min(self.done + nbytes, self.total)
        now = time.monotonic()
        if not self.samples or now - self.samples[-1][0] > 1:
            recent = [sample for sample in self.samples if now - sample[0] < _RATE_SECONDS]
            self.samples = [*(recent or self.samples[-1:]), (now, self.done)]

    def figures(self) -> str:
        since, done_then = self.samples[0]
        rate = (self.done - done_then) / max(time.monotonic() - since, 1e-3)
        text = f"{self.done * 100 // max(self.total, 1):3}%  "
        is_known = rate and (self.unit == "byte" or self.done * 100 >= self.total)
        left = (
            f"{timedelta(seconds=round((self.total - self.done) / rate))} left" if is_known else ""
        )
        if self.unit == "node":
            return f"{text}{self.done:,} of {count(self.total, self.unit)}"
        if self.unit == "byte":
            text += f"{format_size(self.done)} of {format_size(self.total)}  "
            text += f"{format_size(rate)}/s  " if rate else ""
        return (text + left).rstrip()

    def position(self) -> str:
        return " -> ".join(filter(None, (self.tensor, self.file)))


class Progress(logging.Handler):
    """A listener, and a context in which it may draw. It also shows what the package logs."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._logged: dict[str, float] = {}
        self._console = console
        self._active: dict[str, _Model] = {}
        self._queued = self._ended = 0
        self._last_line = time.monotonic()
        self._live = None
        if console.is_interactive:
            self._live = Live(
                console=console,
                get_renderable=self._render,
                transient=True,
                refresh_per_second=8,
                redirect_stdout=False,
                redirect_stderr=False,
            )

    def __enter__(self) -> Self:
        logging.getLogger("convert_large").addHandler(self)
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("convert_large").removeHandler(self)
        if self._live:
            self._live.stop()

    def emit(self, record: logging.LogRecord) -> None:
        # Many requests wait for one server at once.
        if record.created - self._logged.get(text := record.getMessage(), 0) >= LINE_SECONDS:
            self._logged[text] = record.created
            say(self._console, ("note: ", "yellow"), text)

    def __call__(self, event: Event) -> None:
        match event:
            case Advanced():
                model = self._active[event.model]
                model.tensor, model.file = event.tensor, event.file or ""
                model.advance(event.nbytes)
                if not self._live and time.monotonic() - self._last_line >= LINE_SECONDS:
                    self._last_line = time.monotonic()
                    batch = f"[{self._batch_figures()}] " if self._queued else ""
                    say(
                        self._console,
                        f"{batch}{event.model}: {model.figures()}  {model.position()}",
                    )
            case Started():
                model = _Model(event.total, event.resumed, event.unit)
                model.advance(0)
                self._active[event.model] = model
                if event.resumed:
                    done = f"{format_size(event.resumed)} of {format_size(event.total)}"
                    if event.unit != "byte":
                        done = f"{event.resumed * 100 // event.total}%"
                    say(self._console, f"Resuming {event.model}: {done} is done.")
            case Queued():
                self._queued += 1
            case Ended():
                ended = self._active.pop(event.model, None)
                self._ended += not ended or ended.unit == "byte"  # Calibration is only a prelude.
            case Notice():
                about = f"{event.model}: " if self._queued else ""
                say(self._console, ("note: ", "yellow"), about + as_flags(event.text))

    def _batch_figures(self) -> str:
        return f"{self._ended} of {count(self._queued, 'model')}"

    def _render(self) -> RenderableType:
        rows: list[RenderableType] = []
        if self._queued:
            rows.append(_bar(self._ended, self._queued, self._batch_figures()))
        for name, model in self._active.copy().items():  # This runs on another thread.
            rows.append(_bar(model.done, model.total, model.figures()))
            title = plain(shortened(printable(name), self._console.width // 3), "bold")
            rows.append(_one_line(title + plain(f"  {model.position()}", "dim")))
        return (
            Group(*rows) if rows else Text("Finishing..." if self._ended else "Planning...", "dim")
        )


def _bar(done: int, total: int, figures: str) -> Table:
    row = Table.grid(padding=(0, 1), expand=True)
    row.add_column(ratio=1)
    row.add_column(no_wrap=True)
    row.add_row(ProgressBar(max(total, 1), done), Text(figures))
    return row


def _one_line(text: Text) -> Text:
    text.no_wrap, text.overflow = True, "ellipsis"
    return text
