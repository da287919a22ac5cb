"""Names from models and disks, as harmless text."""

from rich.console import Console
from rich.text import Text


def printable(text: object) -> str:
    """Spell out escape codes, line breaks and anything else that a terminal would act on."""
    string = str(text)
    if string.isprintable():
        return string
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in string)


def plain(text: object, style: str = "") -> Text:
    return Text(printable(text), style)


def new_console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(console: Console, *parts: str | tuple[str, str]) -> None:
    """Print a line, unwrapped so that paths can be copied and logs searched."""
    texts = (plain(part) if isinstance(part, str) else plain(*part) for part in parts)
    console.print(Text.assemble(*texts), soft_wrap=True)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
