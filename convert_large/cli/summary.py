"""The closing words of `verify` and `compare`, and the lists of what went wrong."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from rich.console import Console

from convert_large.cli.text import MAX_ROWS, as_flags, count, say, table
from convert_large.pipeline import ConversionError
from convert_large.pipeline.numbers.sizes import format_size

if TYPE_CHECKING:
    from convert_large.jobs.batch import BatchReport
    from convert_large.jobs.compare import Comparison
    from convert_large.jobs.compare.metrics import Agreement
    from convert_large.jobs.verify import Verification

_WORST = 5
_MEASURES: dict[str, Callable[[Agreement], str]] = {
    "Output": lambda o: o.name,
    ">Cosine": lambda o: f"{o.cosine:.6f}",
    ">Largest error": lambda o: f"{o.largest_error:.3g}",
    ">Not finite": lambda o: f"{o.non_finite:,}" if o.non_finite else "",
    ">Wrong": lambda o: "" if o.wrong is None else f"{o.wrong:.1%}",
    ">Top-1": lambda o: "" if o.top1 is None else f"{o.top1:.1%}",
    ">KL": lambda o: "" if o.kl_divergence is None else f"{o.kl_divergence:.2g}",
    ">Perplexity": lambda o: " to ".join(f"{p:.2f}" if p else "none" for p in o.perplexity or ()),
}


def show_verification(console: Console, result: Verification) -> None:
    if result.ok:
        checked = f"{count(len(result.models), 'model')}, {format_size(result.size)}"
        say(console, ("Intact: ", "bold green"), checked)


def show_comparison(console: Console, result: Comparison) -> None:
    outputs = sorted(result.outputs, key=lambda output: output.importance())
    answers = [output for output in outputs if not output.is_cache] or outputs
    columns = {title: cell for title, cell in _MEASURES.items() if any(map(cell, answers[:_WORST]))}
    rows = [[cell(output) for cell in columns.values()] for output in answers]
    if rows:
        table(console, list(columns), rows, _WORST)
    if caches := outputs[len(answers) :]:
        say(
            console,
            (
                f"  and {count(len(caches), 'cache')}, with cosines from {caches[0].cosine:.6f}",
                "dim",
            ),
        )
    for notice in result.notices:
        say(console, ("note: ", "yellow"), as_flags(notice))
    inputs = (
        "made-up inputs; real ones (--inputs) prove more"
        if result.made_up_inputs
        else "these inputs"
    )
    verdict = ("The models agree", "bold green") if result.ok else ("The models differ", "bold red")
    say(console, verdict, f", by the limits for {result.dtype}, on {inputs}.")


def damage_messages(result: Verification) -> list[str]:
    messages = [f"{damage.file} {damage.problem}." for damage in result.damage[:MAX_ROWS]]
    hidden = len(result.damage) - len(messages)
    return messages + [f"and {hidden:,} more; --json lists them all."] * (hidden > 0)


def failure_messages(batch: BatchReport) -> list[str]:
    return [
        text if str(item.source) in (text := describe(item.error)) else f"{item.source}: {text}"
        for item in batch.failed
        if item.error
    ]


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, ConversionError) else f"unexpected {error!r}"
