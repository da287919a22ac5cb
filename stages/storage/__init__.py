"""File access: the one layer in which a local path and a URL differ."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path

from convert_large.pipeline.sizes import MIB
from convert_large.stages.storage.local import InputFile, Stamp
from convert_large.stages.storage.remote import RemoteInput, Url

__all__ = ["Input", "Location", "Stamp", "Url"]

QUEUE_DEPTH = 8
"""Reads, or writes, at once. A disk may answer all together, and idle until the next ones come."""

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


def read_small(location: Location, limit: int, *, may_be_pipe: bool = False) -> bytes:
    """Return a whole file, or raise OSError. A pipe can hang, so only a user may name one."""
    too_large = OSError(errno.EFBIG, f"it is larger than {limit // MIB} MiB")
    if stamp_of(location).size > limit:
        raise too_large
    if isinstance(location, Url):
        return location.read_bytes()
    if not may_be_pipe and not location.is_file():
        raise OSError(errno.EINVAL, "it is no regular file")
    with location.open("rb") as file:
        content = file.read(limit + 1)  # A pipe has no size.
    if len(content) > limit:
        raise too_large
    return content


def exists(location: Location) -> bool:
    """Whether a name is taken, if only by a broken link."""
    return location.exists() if isinstance(location, Url) else os.path.lexists(location)


def is_folder(location: Location) -> bool:
    return location.is_dir() if isinstance(location, Url) else os.path.isdir(location)


def files_below(folder: Location) -> Iterator[Location]:
    if isinstance(folder, Url):
        return folder.files_below()
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
