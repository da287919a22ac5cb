"""A source's files, and where a tensor's values lie in one."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from convert_large.pipeline.errors import ModelError, os_errors_as
from convert_large.pipeline.numbers.sizes import PAGE
from convert_large.pipeline.storage import Input, Location, Stamp, Url, open_input, stamp_of
from convert_large.pipeline.storage.disk import WritableFile
from convert_large.pipeline.storage.local import InputFile


class SourceFile:
    """A file of the source, as it was when the plan was made."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self.inode: object = path
        with os_errors_as(ModelError, "read", path):
            self.stamp = path.stamp() if isinstance(path, Url) else self._examine(path)
        self._idle: list[Input] = []

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_idle": []}

    def _examine(self, path: Path) -> Stamp:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            raise ModelError(f"{path} is a folder, not a file.")
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"{path} is not a regular file, so it cannot be read at offsets.")
        if not os.access(path, os.R_OK):
            raise ModelError(f"cannot read {path}: Permission denied.")
        self.inode = (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)
        return Stamp.of(status)

    @contextmanager
    def open(self, *, direct_io: bool = False) -> Iterator[Input]:
        with os_errors_as(ModelError, "read", self.path):
            try:
                file = self._idle.pop()
            except IndexError:
                file = open_input(self.path, self.stamp.size, direct_io=direct_io)
            try:
                with file:
                    yield file
                    if isinstance(file, InputFile) and file.stamp() != self.stamp:
                        raise self._changed()
            except EOFError:
                raise self._changed() from None
            except OSError:
                self.check_unchanged()
                raise
            # Opening or checking a remote object costs a request, so it is checked at the end.
            if not isinstance(file, InputFile):
                self._idle.append(file)

    def check_unchanged(self) -> None:
        with os_errors_as(ModelError, "read", self.path):
            if stamp_of(self.path) != self.stamp:
                raise self._changed()

    @property
    def version(self) -> str | None:
        """Text that changes with the content, or None if a server gives no ETag and no date."""
        if isinstance(self.path, Path):
            return repr(tuple(self.stamp))
        # A web server's ETag may be just a date and a size.
        return repr((*self.stamp, self.path.path)) if self.stamp.modified else None

    def read(self, offset: int, size: int) -> bytes:
        memory = np.empty(size, np.uint8)
        with self.open() as file:
            file.read_into(memory, offset, size)
        return memory.tobytes()

    def _changed(self) -> ModelError:
        return ModelError(
            f"{self.path} changed during the conversion. Run it again once the file is at rest."
        )


@dataclass(frozen=True, slots=True)
class Extent:
    """Raw values in a file."""

    file: SourceFile
    offset: int
    length: int

    def clone_into(self, target: WritableFile, offset: int) -> bool:
        """On XFS and Btrfs, let a file share these blocks. Say whether that spared the write."""
        is_aligned = not (self.offset % PAGE or offset % PAGE or self.length % PAGE)
        if not (target.can_share and is_aligned and isinstance(self.file.path, Path)):
            return False
        with self.file.open() as source:  # Raises if the file has changed since the plan.
            assert isinstance(source, InputFile)
            span = range(self.offset, self.offset + self.length)
            return target.share(offset, source.fileno(), span)
