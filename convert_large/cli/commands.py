"""Run a command: its job under a progress display, then its summary, errors and exit code.

Each command imports its own job, to keep the others out of its start-up.
"""

import json
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import is_dataclass
from functools import partial
from typing import Any, TypeVar

from rich.console import Console

from convert_large.cli import conversions, summary
from convert_large.cli.progress import Progress
from convert_large.cli.stopping import stopping_on_signals
from convert_large.cli.text import as_flags, new_console, say
from convert_large.pipeline import ConversionError, SettingsError
from convert_large.pipeline.storage import Location
from convert_large.pipeline.storage.records import to_json

T = TypeVar("T")

FAILED, BAD_USAGE = 1, 2
_RESUME = "Run the same command again to resume."


def run(arguments: Namespace) -> int:
    commands = {
        "convert": _convert,
        "batch": _batch,
        "verify": _verify,
        "compare": _compare,
        "inspect": _inspect,
    }
    return commands[arguments.command](arguments)


def _convert(arguments: Namespace) -> int:
    from convert_large.jobs.convert import convert_sync

    job = partial(convert_sync, arguments.source, arguments.out, **arguments.options)
    show = partial(conversions.show_report, arguments.source, arguments.options)
    return _run(job, show, arguments, advice=_RESUME)


def _batch(arguments: Namespace) -> int:
    from convert_large.jobs.batch import convert_batch_sync

    *sources, out = arguments.paths
    job = partial(
        convert_batch_sync, sources, out, from_file=arguments.from_file, **arguments.options
    )
    return _run(job, conversions.show_batch, arguments, summary.failure_messages, advice=_RESUME)


def _verify(arguments: Namespace) -> int:
    from convert_large.jobs.verify import verify_sync

    job = partial(verify_sync, arguments.out)
    return _run(job, summary.show_verification, arguments, summary.damage_messages)


def _compare(arguments: Namespace) -> int:
    from convert_large.jobs.compare import compare_sync

    names = ("source", "converted", "inputs", "tokenizer", "seed", "logits")
    limits = ("min_cosine", "max_kl", "whole")
    job = partial(compare_sync, **{k: v for k, v in vars(arguments).items() if k in names + limits})
    return _run(job, summary.show_comparison, arguments, lambda result: list(result.failures))


def _inspect(arguments: Namespace) -> int:
    from convert_large.cli.inspection import show_inspection
    from convert_large.jobs.inspect import inspect_sync

    settings = {"values": arguments.values, "html": arguments.html, **arguments.options}
    return _run(partial(inspect_sync, arguments.model, **settings), show_inspection, arguments)


def _run(
    job: Callable[..., T],
    show: Callable[[Console, T], None],
    arguments: Namespace,
    problems: Callable[[T], list[str]] = lambda result: [],
    advice: str = "",
) -> int:
    errors = new_console(stderr=True)
    progress = None if arguments.quiet else Progress(errors)

    def farewell() -> None:
        if progress:
            progress.__exit__()
        say(errors, ("Stopped. ", "bold"), advice)

    try:
        with stopping_on_signals(farewell), progress or nullcontext():
            result = job(listeners=[progress] if progress else [])
    except ConversionError as error:
        _complain(errors, str(error))
        if arguments.json:
            _print_json({"ok": False, "error": as_flags(str(error))})
        return BAD_USAGE if isinstance(error, SettingsError) else FAILED
    messages = problems(result)
    for message in messages:
        _complain(errors, message)
    if arguments.json:
        _print_json({"ok": not messages} | _to_json(result))
    elif not arguments.quiet:
        show(new_console(), result)
    return FAILED if messages else 0


def _complain(console: Console, message: str) -> None:
    say(console, ("error: ", "bold red"), as_flags(message))


def _print_json(document: object) -> None:
    print(json.dumps(document, default=_to_json, indent=2))


def _to_json(value: object) -> Any:
    if is_dataclass(value) and not isinstance(value, Location):
        fields = dict(to_json(value))
        for name in fields.keys() & {"reason", "refusal", "notices"}:
            text = fields[name]
            fields[name] = as_flags(text) if isinstance(text, str) else list(map(as_flags, text))
        return fields
    return as_flags(summary.describe(value)) if isinstance(value, Exception) else str(value)
