"""File access, manifests and checksums: the one layer in which a local path and a URL differ."""

from __future__ import annotations

import errno
import io
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote

from convert_large.pipeline.errors import ConversionError, SettingsError, unspellable
from convert_large.pipeline.numbers.sizes import MIB
from convert_large.pipeline.storage.local import InputFile, Stamp
from convert_large.pipeline.storage.remote import RemoteInput, Url

__all__ = ["Input", "Location", "Stamp", "Url"]

QUEUE_DEPTH = 8
"""Reads, or writes, at once. A disk may answer all together, and idle until the next ones come."""

Location = Path | Url
Input = InputFile | RemoteInput
StrLocation = str | os.PathLike[str] | Url


def is_url(text: object) -> bool:
    return isinstance(text, str) and re.match(r"[a-z][a-z0-9+]+://", text, re.I) is not None


def locate(where: StrLocation) -> Location:
    """Return a path or a URL, or raise if no file can have that name."""
    if isinstance(where, Url):
        return where
    try:
        if isinstance(where, str) and is_url(where):
            scheme, _, rest = where.partition("://")
            if scheme.lower() not in ("file", "local"):
                return Url.parse(where)
            where = _path_in_file_url(rest) if scheme.lower() == "file" else rest
        if b"\0" in os.fsencode(where):
            raise OSError(errno.EINVAL, "a name cannot hold a NUL")
        if not os.path.isabs(where) and not _has_current_folder():
            raise OSError(errno.ENOENT, "the current folder no longer exists")
        return Path(where)
    except UnicodeEncodeError as error:
        raise SettingsError(f"cannot open {where}: {unspellable(error)}") from None
    except OSError as error:
        kind = ConversionError if is_url(where) else SettingsError
        raise kind(f"cannot open {where}: {error.strerror}.") from None


def local_path(where: StrLocation, flag: str) -> Path:
    if isinstance(location := locate(where), Url):
        raise SettingsError(f"{flag} needs a local file, not the URL {location}.")
    return location


def _path_in_file_url(rest: str) -> str:
    path = unquote(re.sub(r"^localhost(?=/)", "", rest, flags=re.I), errors="surrogateescape")
    return re.sub(r"^/(?=[A-Za-z]:)", "", path) if os.name == "nt" else path


def _has_current_folder() -> bool:
    with suppress(FileNotFoundError):
        return bool(os.getcwd())
    return False


def parents(location: Location) -> Iterator[Location]:
    while location != location.parent:
        yield (location := location.parent)


def is_remote(location: Location) -> bool:
    return isinstance(location, Url)


def absolute(location: Location) -> Location:
    return location.absolute() if isinstance(location, Path) else location


def stamp_of(location: Location) -> Stamp:
    return location.stamp() if isinstance(location, Url) else Stamp.of(os.stat(location))


def open_input(location: Location, size: int, *, direct_io: bool = True) -> Input:
    if isinstance(location, Url):
        return RemoteInput(location, size)
    return InputFile(location, direct_io=direct_io)


def open_whole(location: Location) -> BinaryIO:
    return io.BytesIO(location.read_bytes()) if isinstance(location, Url) else location.open("rb")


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


def as_text(content: bytes) -> str | None:
    """Return UTF-8 text with plain line ends, or None. UTF-16 can pass for it but for its NULs."""
    with suppress(UnicodeDecodeError):
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
        return None if "\0" in text else text
    return None


def exists(location: Location) -> bool:
    """Whether a name is taken, if only by a broken link."""
    return location.exists() if isinstance(location, Url) else os.path.lexists(location)


def is_file(location: Location) -> bool:
    return location.exists() if isinstance(location, Url) else location.is_file()


def is_folder(location: Location) -> bool:
    return location.is_dir() if isinstance(location, Url) else os.path.isdir(location)


def files_below(folder: Location) -> Iterator[Location]:
    if isinstance(folder, Url):
        return folder.files_below()
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
