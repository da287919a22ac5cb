"""Look into a folder, and put whole files there, on a disk or in a store."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from convert_large.pipeline.storage import Location, Url, disk, parents
from convert_large.pipeline.storage.access import Access

OnProblem = Callable[[Location, str], None]


def name_parts(location: Location) -> tuple[tuple[str, ...], str]:
    """Return the names on the way to a place and its query, which identify it."""
    if isinstance(location, Url):
        parts = re.split(r"[:/\\]+", f"{location.store}/{location.path}")
        return tuple(part for part in parts if part.strip(".")), location.query
    return Path(os.path.abspath(location)).parts[1:], ""


def visible_files(root: Location, skip: Location, on_problem: OnProblem) -> Iterator[Location]:
    """Yield the files below a folder in order, but for hidden ones and those below `skip`."""
    if isinstance(root, Url):
        is_inside = root in parents(skip)
        for url in sorted(root.files_below(), key=str):
            is_hidden = "/." in url.path.removeprefix(root.path)
            if not is_hidden and not (is_inside and skip in parents(url)):
                yield url
        return

    def unreadable(error: OSError) -> None:
        on_problem(Path(error.filename), f"cannot be read: {error.strerror}")

    skipped = os.path.realpath(skip) if isinstance(skip, Path) else None
    for folder, subfolders, files in os.walk(root, onerror=unreadable):
        subfolders[:] = [
            name
            for name in sorted(subfolders)
            if not name.startswith(".") and os.path.realpath(Path(folder, name)) != skipped
        ]
        for path in (Path(folder, name) for name in subfolders):
            if path.is_symlink() and any(path.glob("*.onnx")):
                on_problem(path, "is a link to a folder. Name it as a source of its own")
        yield from (Path(folder, name) for name in sorted(files) if not name.startswith("."))


def make_folder(folder: Location, access: Access) -> None:
    if isinstance(folder, Path) and not os.path.lexists(folder):
        folder.mkdir(parents=True, exist_ok=True)
        access.restrict(folder)


def replace_file(target: Location, content: bytes, access: Access) -> None:
    """Write a file durably, so that it is either whole or as it was."""
    if isinstance(target, Url):
        target.write_bytes(content)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    try:
        access.create(partial)
        disk.write_file(partial, content)
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
    disk.sync_folder(target.parent)


def move_file(path: Path, target: Location, access: Access, poll: Callable[[], None]) -> None:
    """`poll` is called during an upload, and may raise to cancel it."""
    if isinstance(target, Url):
        target.upload(path, poll)
        path.unlink()
    else:
        access.restrict(path)
        os.replace(path, target)
