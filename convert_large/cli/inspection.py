"""An inspection in the terminal."""

from rich.console import Console

from convert_large.cli.text import count, say, table
from convert_large.jobs.inspect.result import Inspection, overview

_FEW = 10


def show_inspection(console: Console, result: Inspection) -> None:
    opsets = ", ".join(f"{domain} {version}" for domain, version in result.opsets.items())
    contents = f"{count(result.parameters, 'parameter')} in {count(len(result.tensors), 'tensor')}"
    say(console, (result.title, "bold"), f": {contents}; opsets {opsets}")
    for title, pairs in overview(result).items():
        if pairs:
            more = f", and {len(pairs) - _FEW:,} more" if len(pairs) > _FEW else ""
            items = ", ".join(f"{key} ({value})" if value else key for key, value in pairs[:_FEW])
            say(console, (f"{title}: ", "bold"), items + more)
    rows = [
        (
            tensor.name,
            f"{tensor.figures.peak:.4g}",
            f"{tensor.figures.rms or 0:.4g}",
            tensor.concern,
        )
        for tensor in (result.tensors[index] for index in result.attention)
        if tensor.figures
    ]
    if rows:
        say(console, (f"Worth a look: {count(len(rows), 'tensor')}", "bold yellow"))
        table(console, ("Tensor", ">Peak", ">RMS", "Concern"), rows, _FEW)
    elif any(tensor.figures for tensor in result.tensors):
        say(console, ("No tensor has values that should worry you.", "green"))
