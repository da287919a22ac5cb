"""Printing in which no name can act as markup or as an escape code."""

import re
from collections.abc import Sequence
from typing import Literal

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from convert_large.jobs.options import OPTIONS
from convert_large.jobs.printable import printable

MAX_ROWS = 20
_KEYWORDS = {*OPTIONS, "inputs", "tokenizer", "seed", "whole", "min_cosine", "max_kl", "html"}


def plain(text: object, style: str = "") -> Text:
    return Text(printable(text), style)


def as_flags(message: str) -> str:
    """The library's messages name keywords, as in `split=False`. Here those are flags."""

    def flag(match: re.Match[str]) -> str:
        name, value = match[1].replace("_", "-"), match[2] or "True"
        known = {"True": f"--{name}", "False": f"--no-{name}", "'all'": f"--{name}-all"}
        return known.get(value, f"--{name} {value}") if match[1] in _KEYWORDS else match[0]

    return re.sub(r"`(\w+)(?:=([^`]+))?`", flag, message)


def new_console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(console: Console, *parts: str | tuple[str, str]) -> None:
    """Print a line, unwrapped so that paths can be copied and logs searched."""
    texts = (plain(part) if isinstance(part, str) else plain(*part) for part in parts)
    console.print(Text.assemble(*texts), soft_wrap=True)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def table(
    console: Console, headers: Sequence[str], rows: Sequence[Sequence[str]], limit: int = MAX_ROWS
) -> None:
    """Print rows under headers; a leading ">" aligns a column to the right."""
    grid = Table(box=None, header_style="dim", pad_edge=False)
    for header in headers:
        numeric = header.startswith(">")
        justify: Literal["right", "left"] = "right" if numeric else "left"
        grid.add_column(header.lstrip(">"), justify=justify, no_wrap=numeric, overflow="fold")
    for row in rows[:limit]:
        grid.add_row(*map(plain, row))
    if not console.is_terminal:
        console.width = 10_000  # A log has no edge, and a folded name cannot be searched for.
    console.print(Padding(grid, (0, 0, 0, 2), expand=False))
    if len(rows) > limit:
        say(console, (f"  and {len(rows) - limit:,} more; --json lists them all", "dim"))
