"""The journal: which chunks are safely on disk. See docs/formats.md."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from convert_large.pipeline import Finding, OutputError
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.numbers.sizes import MIB
from convert_large.pipeline.storage import checksums, disk
from convert_large.pipeline.storage.records import from_json, to_json

NAME, VERSION = "journal", 1
_RECORDS_PER_LINE, _LONGEST_LINE = 1000, 64 * MIB


@dataclass(frozen=True)
class ChunkRecord:
    file: str
    offset: int
    hash: str
    findings: list[Finding]


@dataclass(frozen=True)
class FinishedFile:
    """A finished file. Renaming keeps both numbers, which tell it from an old output's."""

    name: str
    size: int
    modified: int

    def is_at(self, path: Path) -> bool:
        with suppress(FileNotFoundError):
            status = path.lstat()
            return (status.st_size, status.st_mtime_ns) == (self.size, self.modified)
        return False


@dataclass
class Line:
    """One line of the journal or, once read, all of them."""

    version: int = VERSION
    fingerprint: str = ""
    chunks: list[ChunkRecord] = field(default_factory=list)
    commit: list[FinishedFile] = field(default_factory=list)


def read(folder: Path) -> Line:
    path = folder / NAME
    with (
        os_errors_as(OutputError, "read", path),
        suppress(FileNotFoundError, NotADirectoryError),
        path.open("rb") as file,
    ):
        return decode(file, path)
    return Line()


def decode(file: BinaryIO, path: object) -> Line:
    """Return what a journal says, up to its first torn or damaged line."""
    whole = Line()
    with suppress(ValueError, RecursionError):
        for line in _read_lines(file, path):
            whole.fingerprint = whole.fingerprint or line.fingerprint
            whole.chunks += line.chunks
            whole.commit = line.commit
    return whole


def encode(whole: Line) -> bytes:
    ending = _line(Line(commit=whole.commit)) if whole.commit else b""
    return _line(Line(fingerprint=whole.fingerprint)) + _lines(whole.chunks) + ending


def _read_lines(file: BinaryIO, path: object) -> Iterator[Line]:
    while raw := file.readline(_LONGEST_LINE):
        digest, _, content = raw.removesuffix(b"\n").partition(b" ")
        if digest != checksums.hash_piece(content).encode():
            return
        document = json.loads(content)
        if isinstance(document, dict) and from_json(int, document.get("version")) > VERSION:
            raise OutputError(f"{path} is from a later convert-large. Upgrade to resume it.")
        yield from_json(Line, document)


class Journal:
    """Each call returns once its lines are durable."""

    def __init__(self, folder: Path, fingerprint: str, records: Sequence[ChunkRecord]) -> None:
        """Replace the old journal, whose tail may be torn and whose claims may no longer hold."""
        content = encode(Line(fingerprint=fingerprint, chunks=list(records)))
        path, fresh = folder / NAME, folder / f"{NAME}.new"
        disk.write_file(fresh, content)
        with os_errors_as(OutputError, "write", path):
            os.replace(fresh, path)
        disk.sync_folder(folder)
        self._file, self._end = disk.WritableFile(path, 0), len(content)
        self.has_records = bool(records)

    def add(self, records: Sequence[ChunkRecord]) -> None:
        self._append(_lines(records))
        self.has_records = True

    def begin_commit(self, files: list[FinishedFile]) -> None:
        self._append(_line(Line(commit=files)))

    def close(self) -> None:
        self._file.close()

    def _append(self, content: bytes) -> None:
        self._file.write(self._end, [memoryview(content)])
        self._file.sync()
        self._end += len(content)


def _lines(records: Sequence[ChunkRecord]) -> bytes:
    starts = range(0, len(records), _RECORDS_PER_LINE)
    return b"".join(_line(Line(chunks=list(records[i : i + _RECORDS_PER_LINE]))) for i in starts)


def _line(line: Line) -> bytes:
    content = json.dumps(line, default=to_json, separators=(",", ":")).encode()
    return b"%s %s\n" % (checksums.hash_piece(content).encode(), content)
