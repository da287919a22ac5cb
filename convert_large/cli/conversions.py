"""The closing words of a conversion or a batch: what came out, and what the user should know."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from rich.console import Console

from convert_large.cli.text import as_flags, count, say, table
from convert_large.jobs.options import Options
from convert_large.pipeline import Finding, Report
from convert_large.pipeline.errors import without_secrets
from convert_large.pipeline.numbers.sizes import format_size

if TYPE_CHECKING:
    from convert_large.jobs.batch import BatchItem, BatchReport

_FEW = 5
_NAMES = {"fp16": "FP16", "bf16": "BF16", "int8": "8-bit", "int4": "4-bit"}
_TITLES = {
    "left alone": "Beyond the range of FP16, but not clipped",
    "not converted": "Kept in their type",
    "not quantized": "Kept as floats",
}
# A column is shown if any finding has a value in its field.
_COLUMNS: dict[str, tuple[str, Callable[[Finding], str]]] = {
    "Tensor": ("action", lambda finding: finding.tensor),
    ">Values": ("count", lambda finding: f"{finding.count:,}"),
    ">Largest": ("largest", lambda finding: f"{finding.largest:.6g}"),
    ">Error": ("error", lambda finding: f"{finding.error:.2%}"),
    ">In its output": ("output_error", lambda finding: _share(finding.output_error)),
    ">Uncalibrated": ("output_error", lambda finding: _share(finding.plain_output_error)),
    "Role": ("role", lambda finding: finding.role),
    "Because of": ("reason", lambda finding: as_flags(finding.reason)),
}


def show_report(source: str, options: Options, console: Console, report: Report) -> None:
    effort, sizes = report.effort, _sizes(report)
    if effort.up_to_date:
        say(console, ("Up to date: ", "bold green"), f"{report.model}, {sizes}")
    elif report.dry_run:
        say(console, ("Would write ", "bold"), f"{report.model}: {sizes}")
    else:
        say(
            console, ("Wrote ", "bold green"), f"{report.model}: {sizes}, in {effort.seconds:.1f} s"
        )
    say(console, _kind(report, options))
    for warning in _warnings(report):
        say(console, (warning, "yellow"))
    if report.dry_run:
        say(console, f"Disk needed: {format_size(effort.disk_needed)}. Nothing was written.")
    else:
        say(console, "To check it: ", (_check(source, report), "bold"))
    say(console)
    rows = [(f.path.name, format_size(f.size), f"{f.tensors:,}") for f in report.files]
    table(console, ("File", ">Size", ">Tensors"), rows, _FEW * 2)
    _show_findings(console, report)
    if effort.bottleneck and options.get("trace"):
        say(console, (f"The slowest stage was {effort.bottleneck}.", "dim"))


def _sizes(report: Report) -> str:
    change = f"{format_size(report.source_size)} -> {format_size(report.size)}"
    return f"{change} ({report.size / report.source_size:.0%})" if report.source_size else change


def _kind(report: Report, options: Options) -> str:
    dtype, compute = options.get("dtype") or "", options.get("compute")
    if dtype.startswith("int") and (report.dry_run or _of(report, "quantized")):
        traits = [f"{_NAMES[dtype]} weights"]
        traits += ["8 bits for the sensitive ones"] * (
            dtype == "int4" and bool(_of(report, "quantized to int8"))
        )
        traits += [f"{_NAMES[compute]} for the rest"] if compute else []
        traits += ["calibrated"] * any(finding.output_error for finding in report.changed)
        return f"The model has {', '.join(traits)}. Its results differ a little."
    if report.retyped and (half := compute or dtype) in ("fp16", "bf16"):
        how = (
            "computes in float32"
            if options.get("weights_only")
            else f"computes in {_NAMES[half]} where that is safe"
        )
        return f"The model has {_NAMES[half]} weights, and {how}."
    if masks := [finding for finding in _of(report, "clipped") if finding.role == "mask"]:
        return f"The weights keep their types. Clipped to fit FP16: {count(len(masks), 'mask')}."
    return "No weight was rounded." if not report.dry_run else "No weight would be rounded."


def _warnings(report: Report) -> Iterator[str]:
    """Yield what may change the results, or make the size a surprise."""
    if names := [f.tensor for f in _of(report, "clipped") if f.role != "mask"]:
        yield (
            f"Results may change, as values were clipped in {count(len(names), 'tensor')} other "
            "than masks. To avoid that, pass --no-clip, or --keep for each, as in "
            f"--keep {names[0]!r}."
        )
    if names := [finding.tensor for finding in _of(report, "saturated")]:
        yield (
            f"Results may change, as {count(len(names), 'tensor')} had values beyond the type's "
            f"range. To avoid that, pass --keep for each, as in --keep {names[0]!r}."
        )
    if names := [finding.tensor for finding in _of(report, "left out")]:
        some = count(len(names), "tensor")
        yield f"The model lacks {some} of the checkpoint, such as {names[0]!r}."
    left = Counter[str]()
    for finding in _of(report, "not quantized"):
        left[finding.reason] += finding.count
    done = sum(finding.count for finding in _of(report, "quantized"))
    if not report.dry_run and left.total() > done / 20:
        share, (reason, _) = left.total() / (left.total() + done), left.most_common(1)[0]
        why = as_flags(reason)
        yield f"{share:.0%} of the weights stayed float, most of them because of {why}."


def _check(source: str, report: Report) -> str:
    is_changed = report.changed or report.retyped
    paths = [without_secrets(source)] * bool(is_changed) + [str(report.model)]
    paths = [f"./{path}" if path.startswith("-") else path for path in paths]
    return shlex.join(["convert-large", "compare" if is_changed else "verify", *paths])


def _of(report: Report, action: str) -> list[Finding]:
    return [f for f in report.changed + report.left_alone if f.action.startswith(action)]


def _share(value: float) -> str:
    return f"{value:.2%}" if value else ""


def _show_findings(console: Console, report: Report) -> None:
    everything = report.changed + report.left_alone
    for action in dict.fromkeys(finding.action for finding in everything):
        findings = [finding for finding in everything if finding.action == action]
        findings.sort(key=lambda finding: (-finding.output_error, -finding.error))
        has_errors = any(finding.error for finding in findings)
        columns = {
            title: cell
            for title, (field, cell) in _COLUMNS.items()
            if any(getattr(f, field) for f in findings) and not (has_errors and field == "largest")
        }
        title = f"{_TITLES.get(action, action.capitalize())}: {count(len(findings), 'tensor')}"
        say(console, (title + ", worst first" * has_errors, "bold"))
        rows = [[cell(finding) for cell in columns.values()] for finding in findings]
        table(console, list(columns), rows, _FEW if has_errors else _FEW * 2)


def show_batch(console: Console, batch: BatchReport) -> None:
    """Paths come last in their lines, and whole, so that they can be copied."""
    rows = [
        (_outcome(item), _sizes(item.report), str(item.target))
        if item.report
        else (_outcome(item), "", str(item.source))
        for item in batch.models
    ]
    table(console, ("Result", ">Size", "Model"), rows, limit=len(rows))
    reports = [item.report for item in batch.models if item.report]
    for report in reports:
        for warning in _warnings(report):
            say(console, (f"{report.model}: {warning}", "yellow"))
    if copies := [[str(item.target)] for item in batch.other_files if not item.error]:
        table(console, ["Copied along"], copies, limit=len(copies))
    for model in batch.skipped:
        say(console, f"Skipped {model}, an earlier output. Name it as a source to convert it.")
    if batch.left_out:
        say(console, (f"Left out: {count(len(batch.left_out), 'file')}", "bold yellow"))
        table(console, ["Copy those that a model needs"], [[str(f)] for f in batch.left_out])
    closing = f"{len(reports)} of {count(len(batch.models), 'model')}"
    closing += f" and {count(len(copies), 'other file')}" if copies else ""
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
