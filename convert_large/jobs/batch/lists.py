"""Read a list of sources: one path a line."""

import os
from pathlib import Path

from convert_large.pipeline import SettingsError
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.numbers.sizes import MIB
from convert_large.pipeline.storage import Location, as_text, is_remote, is_url, read_small

_MAX_SIZE = 16 * MIB


def read_list(path: Location) -> list[Path | str]:
    with os_errors_as(SettingsError, "read the list", path):
        content = read_small(path, _MAX_SIZE, may_be_pipe=True)
    if (text := as_text(content)) is None:
        raise SettingsError(f"the list {path} is not UTF-8 text. Save it as UTF-8.")
    # Lists that were joined with `cat` have a byte order mark in the middle.
    lines = (line.lstrip("\ufeff").strip() for line in text.splitlines())
    return [
        _resolve(_unquoted(line), path, number)
        for number, line in enumerate(lines, 1)
        if _unquoted(line) and not line.startswith("#")
    ]


def _unquoted(line: str) -> str:
    """Windows's "Copy as path" and `ls` put quotes around paths."""
    return line[1:-1] if len(line) > 1 and line[0] == line[-1] and line[0] in "\"'" else line


def _resolve(line: str, list_path: Location, number: int) -> Path | str:
    """People write paths from where they stand, or from where the list lies."""
    if is_url(line):
        return line
    try:
        os.fsencode(line)
    except UnicodeEncodeError as error:
        raise SettingsError(
            f"{list_path}, line {number}: {line!r} cannot be a file name in this locale "
            f"({error.encoding}). Use a UTF-8 locale."
        ) from None
    here = Path(os.path.expanduser(line))
    beside = Path(str(list_path.parent), here)
    if is_remote(list_path) or not os.path.exists(beside):
        return here
    if os.path.exists(here) and not os.path.samefile(here, beside):
        raise SettingsError(
            f"{list_path}, line {number}: {line!r} is ambiguous, as it exists both in the current "
            "folder and beside the list. Write the full path."
        )
    return beside
