"""The closing words of each command."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from rich.console import Console

from convert_large.cli.text import MAX_ROWS, as_flags, count, say, table
from convert_large.pipeline import ConversionError, Finding, Report
from convert_large.pipeline.numbers.sizes import format_size

if TYPE_CHECKING:
    from convert_large.jobs.batch import BatchItem, BatchReport
    from convert_large.jobs.compare import Comparison
    from convert_large.jobs.compare.metrics import Agreement
    from convert_large.jobs.verify import Verification

_WORST = 5
_TITLES = {"left alone": "Left alone, although beyond the range of FP16"}
# A column is shown if any finding has a value in its field.
_COLUMNS: dict[str, tuple[str, Callable[[Finding], str]]] = {
    "Tensor": ("action", lambda finding: finding.tensor),
    ">Values": ("count", lambda finding: f"{finding.count:,}"),
    ">Largest": ("largest", lambda finding: f"{finding.largest:.7g}"),
    ">Error": ("error", lambda finding: f"{finding.error:.2%}"),
    ">In its output": ("output_error", lambda f: f"{f.output_error:.2%}" if f.output_error else ""),
    ">Uncalibrated": (
        "output_error",
        lambda f: f"{f.plain_output_error:.2%}" if f.output_error else "",
    ),
    "Role": ("role", lambda finding: finding.role),
    "Because of": ("reason", lambda finding: as_flags(finding.reason)),
}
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


def show_report(console: Console, report: Report) -> None:
    effort = report.effort
    contents = f"{format_size(report.size)}, {count(report.tensors, 'tensor')}"
    if effort.up_to_date:
        say(console, ("Up to date: ", "bold green"), f"{report.model} ({contents})")
    elif report.dry_run:
        say(console, ("Would write ", "bold"), f"{report.model} ({contents})")
    else:
        rate = format_size(effort.bytes_read / effort.seconds)
        timing = f"in {effort.seconds:.1f} s, at {rate}/s"
        say(console, ("Wrote ", "bold green"), f"{report.model} ({contents}) {timing}")
    _say_what_stayed_float(console, report)
    rows = [(f.path.name, format_size(f.size), f"{f.tensors:,}") for f in report.files]
    table(console, ("File", ">Size", ">Tensors"), rows)
    for dtype, number in report.retyped.items():
        say(
            console,
            f"{count(number, 'tensor')} {'would become' if report.dry_run else 'became'} {dtype}.",
        )
    _show_findings(console, report)
    if report.dry_run:
        say(console, f"Disk needed: {format_size(effort.disk_needed)}. Nothing was written.")
    if effort.bottleneck:
        say(console, (f"Bottleneck: {effort.bottleneck}", "dim"))


def _say_what_stayed_float(console: Console, report: Report) -> None:
    left = Counter[str]()
    for finding in (f for f in report.left_alone if f.action == "not quantized"):
        left[finding.reason] += finding.count
    done = sum(f.count for f in report.changed if f.action.startswith("quantized"))
    if not report.dry_run and left.total() > done / 20:
        share, (reason, _) = left.total() / (left.total() + done), left.most_common(1)[0]
        say(
            console,
            (f"{share:.0%} of the weights stayed float", "bold yellow"),
            f", most of them because of {as_flags(reason)}.",
        )


def _show_findings(console: Console, report: Report) -> None:
    if not report.changed and not report.dry_run:
        say(console, "No value was out of range." if report.retyped else "No value changed.")
    everything = report.changed + report.left_alone
    for action in dict.fromkeys(finding.action for finding in everything):
        findings = sorted((f for f in everything if f.action == action), key=lambda f: -f.error)
        columns = {
            title: cell
            for title, (field, cell) in _COLUMNS.items()
            if any(getattr(f, field) for f in findings)
        }
        title = _TITLES.get(action, action.capitalize())
        style = "bold yellow" if findings[0].reason else "bold"
        say(console, (f"{title}: {count(len(findings), 'tensor')}", style))
        rows = [[cell(finding) for cell in columns.values()] for finding in findings]
        table(console, list(columns), rows, _WORST if findings[0].error else MAX_ROWS)
    _warn_of_clipping(console, [report])


def _warn_of_clipping(console: Console, reports: list[Report]) -> None:
    changed = (finding for report in reports for finding in report.changed)
    if names := [f.tensor for f in changed if f.action == "clipped" and f.role != "mask"]:
        say(
            console,
            ("Results may change", "bold yellow"),
            f", as values were clipped in {count(len(names), 'tensor')} other than masks. "
            f"To avoid that, pass --no-clip, or --keep for each, as in --keep {names[0]!r}.",
        )


def show_batch(console: Console, batch: BatchReport) -> None:
    rows = [
        (str(item.source), _outcome(item), *_figures(item), str(item.target) if item.report else "")
        for item in batch.models
    ]
    table(console, ("Model", "Result", ">Size", ">Changed", "Output"), rows, limit=len(rows))
    reports = [item.report for item in batch.models if item.report]
    for item in batch.models:
        if item.report and (left := item.report.left_alone):
            more = f" and {len(left) - 1:,} more" if len(left) > 1 else ""
            say(
                console,
                f"{item.target}: left {left[0].tensor!r} ({as_flags(left[0].reason)}){more} alone.",
            )
    _warn_of_clipping(console, reports)
    if others := [(str(i.source), str(i.target)) for i in batch.other_files if not i.error]:
        table(console, ("Other file", "Copy"), others, limit=len(others))
    for model in batch.skipped:
        say(console, f"Skipped {model}, an earlier output. Name it as a source to convert it.")
    if batch.left_out:
        say(console, (f"Left out: {count(len(batch.left_out), 'file')}", "bold yellow"))
        table(console, ["Copy those that a model needs"], [[str(f)] for f in batch.left_out])
    copied = len(others)
    closing = f"{len(reports)} of {count(len(batch.models), 'model')}"
    closing += f" and {count(copied, 'other file')}" if copied else ""
    if any(report.dry_run for report in reports):
        needed = format_size(sum(report.effort.disk_needed for report in reports))
        closing += f" planned. Disk needed: {needed}. Nothing was written"
    else:
        closing += " done"
    failures = f"; {len(batch.failed)} failed" if batch.failed else ""
    say(console, (f"{closing}{failures}.", "bold red" if failures else "bold green"))


def _outcome(item: BatchItem) -> str:
    if not item.report:
        return "failed"
    if item.report.effort.up_to_date:
        return "up to date"
    if item.report.dry_run:
        return "planned"
    return "resumed" if item.report.effort.bytes_resumed else "converted"


def _figures(item: BatchItem) -> tuple[str, str]:
    if not item.report:
        return "", ""
    return format_size(item.report.size), "" if item.report.dry_run else str(
        len(item.report.changed)
    )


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
