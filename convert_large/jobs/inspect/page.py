"""An inspection as one HTML page that needs no network."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from pathlib import Path

import jinja2

from convert_large.jobs.inspect import drawing
from convert_large.jobs.inspect.result import Inspection, TensorInfo, overview
from convert_large.jobs.printable import printable
from convert_large.pipeline import OutputError
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.numbers.sizes import format_size
from convert_large.pipeline.storage import Location, checks
from convert_large.pipeline.storage.access import Access
from convert_large.stages import Statistics
from convert_large.stages.statistics.concerns import concern

# Together these keep the page under 5 MB.
_MAX_ROWS, _LONGEST_NAME = 2500, 160
_HEAD = re.compile(rb"<!doctype html>.*<title>[^<]*: inspection</title>\s*<style>", re.DOTALL)


def check_place(path: Path, sources: Iterable[Location]) -> None:
    """Only an earlier page may be replaced: naming a second model as the page is an easy slip."""
    checks.check_spares_source([path], sources)
    checks.check_room(path.parent, 0)
    with os_errors_as(OutputError, "write", path):
        if path.is_dir():
            raise OutputError(f"{path} is a folder. Give `html` the name of a file.")
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(4096)
            if head and not _HEAD.match(head):
                raise OutputError(f"{path} exists and is not a page of inspect, so it was kept.")


def write_page(
    path: Path, result: Inspection, statistics: Statistics, sources: Collection[Location]
) -> None:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(size=format_size, name=_shortened, number=_number, count="{:,}".format)
    pictures = [
        (
            tensor,
            statistics.figures[tensor],
            concern(tensor, statistics.figures[tensor])[1],
            picture,
        )
        for tensor, picture in statistics.pictures.items()
    ]
    page = templates.get_template("page.html").render(
        model=result,
        overview=overview(result),
        rows=_rows(result),
        pictures=pictures,
        drawing=drawing,
    )
    check_place(path, sources)
    with os_errors_as(OutputError, "write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        Access.of(sources).create(path)
        path.write_text(page, encoding="utf-8")


def _rows(result: Inspection) -> list[TensorInfo]:
    """Return all tensors or, of very many, those with a concern and then the largest."""
    by_size = sorted(range(len(result.tensors)), key=lambda index: -result.tensors[index].nbytes)
    chosen = list(dict.fromkeys([*result.attention[: _MAX_ROWS // 2], *by_size]))[:_MAX_ROWS]
    return [result.tensors[index] for index in sorted(chosen)]


def _shortened(name: object) -> str:
    text = printable(name)
    return text if len(text) <= _LONGEST_NAME else f"…{text[-_LONGEST_NAME:]}"


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"
