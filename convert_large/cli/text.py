"""Printing in which no name can act as markup or as an escape code."""

import re
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from convert_large.jobs.options import OPTIONS
from convert_large.jobs.printable import printable

MAX_ROWS, _SHORTEST_NAME = 20, 24
_KEYWORDS = {*OPTIONS, "inputs", "tokenizer", "seed", "whole", "min_cosine", "max_kl", "html"}


def plain(text: object, style: str = "") -> Text:
    return Text(printable(text), style)


def as_flags(message: str) -> str:
    """The library's messages name keywords, as in `split=False`. Here those are flags."""

    def flag(match: re.Match[str]) -> str:
        name, value = match[1].replace("_", "-"), match[2] or "True"
        known = {"True": f"--{name}", "False": f"--no-{name}", "'all'": f"--{name}-all"}
        value = value if value in known else re.sub(r"^'(\w+)'$", r"\1", value)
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
    """Print rows under headers; a leading ">" aligns a column to the right.

    Nothing is folded. In a terminal, the first column's names lose their middle to make room.
    """
    lines = [[h.lstrip(">") for h in headers], *([*map(printable, row)] for row in rows[:limit])]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    if console.is_terminal and len(headers) > 1:  # In a log, a name can be searched for.
        room = console.width - sum(width + 2 for width in widths[1:]) - 2
        widths[0] = min(widths[0], max(room, _SHORTEST_NAME))
    for line in lines:
        cells = [shortened(line[0], widths[0]), *line[1:]]
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True)]
        text = "".join(
            f"  {gap}{cell}" if header.startswith(">") else f"  {cell}{gap}"
            for header, cell, gap in zip(headers, cells, gaps, strict=True)
        )
        say(console, (text.rstrip(), "dim" if line is lines[0] else ""))
    if len(rows) > limit:
        say(console, (f"  and {len(rows) - limit:,} more; --json lists them all", "dim"))


def shortened(name: str, width: int) -> str:
    """Keep both ends, as names often share a beginning."""
    if cell_len(name) <= width:
        return name
    head = (width - 3) // 3
    return f"{set_cell_size(name, head)}...{set_cell_size(name[::-1], width - 3 - head)[::-1]}"
