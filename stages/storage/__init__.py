"""File access: the one layer in which a local path and a URL differ."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from convert_large.stages.storage.local import InputFile, Stamp
from convert_large.stages.storage.remote import RemoteInput, Url

__all__ = ["Input", "Location", "Stamp", "Url"]

Location = Path | Url
Input = InputFile | RemoteInput
StrLocation = str | os.PathLike[str] | Url


def is_url(text: object) -> bool:
    return isinstance(text, str) and re.match(r"[a-z][a-z0-9+]+://", text, re.I) is not None


def locate(where: StrLocation) -> Location:
    if isinstance(where, Url):
        return where
    if isinstance(where, str) and is_url(where):
        return Path(where[7:]) if where.startswith("file://") else Url.parse(where)
    return Path(where)


def stamp_of(location: Location) -> Stamp:
    return location.stamp() if isinstance(location, Url) else Stamp.of(os.stat(location))


def open_input(location: Location, size: int, *, direct_io: bool = True) -> Input:
    if isinstance(location, Url):
        return RemoteInput(location, size)
    return InputFile(location, direct_io=direct_io)


def exists(location: Location) -> bool:
    """Whether a name is taken, if only by a broken link."""
    return location.exists() if isinstance(location, Url) else os.path.lexists(location)


def is_folder(location: Location) -> bool:
    return location.is_dir() if isinstance(location, Url) else os.path.isdir(location)


def files_below(folder: Location) -> Iterator[Location]:
    if isinstance(folder, Url):
        return folder.files_below()
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
