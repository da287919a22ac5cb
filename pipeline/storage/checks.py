"""What must hold in the output's folder before anything is written."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from convert_large.pipeline.errors import OutputError, SettingsError, os_errors_as
from convert_large.pipeline.numbers.sizes import format_size
from convert_large.pipeline.storage import Location, Url, exists

_LONGEST_STEM = 255 - len("_1000000.onnx.data")


def check_stem(stem: str) -> None:
    if stem in ("", ".", "..") or Path(stem).name != stem or "\0" in stem:
        raise SettingsError(f"{stem!r} cannot be the stem of a file name.")
    if any("\ud800" <= letter <= "\udfff" for letter in stem):
        raise SettingsError(f"{stem!r} is not valid UTF-8, so a graph cannot name its shards.")
    if len(stem.encode()) > _LONGEST_STEM:
        raise SettingsError(f"{stem!r} is too long for the names of its shards.")


def identities(paths: Iterable[Location]) -> dict[object, Location]:
    """Return the paths that exist, by the file that they lead to through any kind of link."""
    found: dict[object, Location] = {}
    for path in paths:
        with suppress(OSError, ValueError):
            status = None if isinstance(path, Url) else os.stat(path)
            found[(status.st_dev, status.st_ino) if status else path] = path
    return found


def check_spares_source(
    targets: Iterable[Location],
    sources: Iterable[Location],
    spared: Mapping[object, Location] | None = None,
) -> None:
    """`spared` holds the `identities` of more sources."""
    existing = identities(targets)
    own = identities(sources) if existing else {}
    web = {source.name: source for source in own.values() if isinstance(source, Url)}
    for inode, target in existing.items():
        if source := own.get(inode) or (spared or {}).get(inode):
            raise replaces_source(target, source)
        with os_errors_as(OutputError, "read", target):
            if isinstance(target, Url) and (url := web.get(target.name)) and url.serves(target):
                raise replaces_source(target, url)


def check_writable(folder: Location) -> None:
    if isinstance(folder, Url):
        with os_errors_as(OutputError, "write to", folder):
            folder.check_writable()


def replaces_source(target: Location, source: Location) -> OutputError:
    return OutputError(
        f"writing {target} would replace the source file {source}. "
        "Choose another folder or name for the output."
    )


def check_no_conflict(targets: Sequence[Location], *, overwrite: bool, why: str = "") -> None:
    in_the_way = [path for path in targets if exists(path)]
    for path in in_the_way:
        if isinstance(path, Path) and os.path.isdir(path) and not os.path.islink(path):
            raise OutputError(f"{path} is a folder, but a file of the output needs that name.")
    if in_the_way and not overwrite:
        raise OutputError(
            f"{in_the_way[0]} already exists{why}. Pass `overwrite=True` to replace it."
        )


def check_room(folder: Location, needed: int) -> None:
    if isinstance(folder, Url):
        return
    existing = next(p for p in (folder, *folder.absolute().parents) if os.path.lexists(p))
    if not os.path.isdir(existing):
        raise OutputError(f"{existing} is not a folder, so the output cannot go into it.")
    with os_errors_as(OutputError, "write to", existing):
        disk = shutil.disk_usage(existing)
    # Some FUSE file systems report no size at all.
    if disk.total and needed > disk.free:
        raise OutputError(
            f"there is not enough disk space for {folder}: the output needs "
            f"{format_size(needed)}, but {format_size(disk.free)} is free."
        )
