"""The commands and their flags."""

import json
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, is_dataclass
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, Any, TypeVar

from cyclopts import App, CycloptsError, Group, Parameter
from rich.console import Console

import convert_large
from convert_large.batch import convert_batch_sync
from convert_large.cli import summary
from convert_large.cli.progress import Progress
from convert_large.cli.stopping import stopping_on_signals
from convert_large.cli.text import new_console, say
from convert_large.conversion import convert_sync
from convert_large.options import Options
from convert_large.pipeline import ConversionError, SettingsError
from convert_large.pipeline.events import Listener
from convert_large.verification import verify_sync

T = TypeVar("T")

FAILED, BAD_USAGE = 1, 2
_RESUME = "Run the same command again to resume."

app = App(
    name="convert-large",
    version=lambda: convert_large.__version__,
    help_format="plaintext",
    default_parameter=Parameter(negative_iterable=(), negative_none=()),
    result_action="return_value",
)


@dataclass(frozen=True, kw_only=True)
class Display:
    quiet: Annotated[bool, Parameter(alias="-q", negative=())] = False
    """Print nothing but errors."""
    json: Annotated[bool, Parameter(negative=())] = False
    """Print the report as JSON."""


OptionFlags = Annotated[Options, Parameter(name="*", group=Group.create_ordered("Conversion"))]
DisplayFlags = Annotated[Display, Parameter(name="*", group=Group.create_ordered("Display"))]
_DEFAULTS, _NORMAL = Options(), Display()


@app.default
def convert(
    source: Path, out: str, /, *, options: OptionFlags = _DEFAULTS, display: DisplayFlags = _NORMAL
) -> int:
    """Convert an ONNX model of any size. After an interruption, the same command resumes.

    Args:
        source: The .onnx file.
        out: The folder to write to, or a path that ends in .onnx.
    """
    return _run(
        lambda listeners: convert_sync(source, out, listeners=listeners, **vars(options)),
        summary.show_report,
        display,
    )


@app.command
def batch(
    *paths: Path,
    from_file: Sequence[Path] = (),
    options: OptionFlags = _DEFAULTS,
    display: DisplayFlags = _NORMAL,
) -> int:
    """Convert many models. Running it again does only what is left.

    Args:
        paths: SOURCE... OUT: model files or folders, and last the folder to write to.
        from_file: A text file with more sources, one path a line. Repeatable.
    """

    def job(listeners: list[Listener]) -> convert_large.BatchReport:
        if not paths:
            raise SettingsError("the batch needs an output folder.")
        return convert_batch_sync(
            paths[:-1], paths[-1], from_file=from_file, listeners=listeners, **vars(options)
        )

    return _run(job, summary.show_batch, display, summary.failure_messages)


@app.command
def verify(out: Path, /, *, display: DisplayFlags = _NORMAL) -> int:
    """Check converted models against their manifests.

    Args:
        out: A folder, with its sub-folders, or one .onnx file.
    """
    return _run(
        lambda listeners: verify_sync(out, listeners=listeners),
        summary.show_verification,
        display,
        summary.damage_messages,
        advice="",
    )


def _run(
    job: Callable[[list[Listener]], T],
    show: Callable[[Console, T], None],
    display: Display,
    problems: Callable[[T], list[str]] = lambda result: [],
    advice: str = _RESUME,
) -> int:
    errors = new_console(stderr=True)
    progress = None if display.quiet else Progress(errors)

    def farewell() -> None:
        if progress:
            progress.__exit__()
        say(errors, ("Stopped. ", "bold"), advice)

    try:
        with stopping_on_signals(farewell), progress or nullcontext():
            result = job([progress] if progress else [])
    except ConversionError as error:
        _complain(errors, str(error))
        if display.json:
            print(json.dumps({"ok": False, "error": str(error)}))
        return BAD_USAGE if isinstance(error, SettingsError) else FAILED
    messages = problems(result)
    for message in messages:
        _complain(errors, message)
    if display.json:
        print(json.dumps({"ok": not messages} | _to_json(result), default=_to_json, indent=2))
    elif not display.quiet:
        show(new_console(), result)
    return FAILED if messages else 0


def _complain(console: Console, message: str) -> None:
    say(console, ("error: ", "bold red"), message)


def _to_json(value: object) -> Any:
    if is_dataclass(value):
        return vars(value)
    return summary.describe(value) if isinstance(value, Exception) else str(value)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # Names are in any script.
    try:
        code = app(sys.argv[1:] or ["--help"], exit_on_error=False, print_error=False)
    except CycloptsError as error:
        _complain(new_console(stderr=True), f"{error} See convert-large --help.")
        code = BAD_USAGE
    sys.exit(code)
