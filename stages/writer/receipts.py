"""Whole shards as the unit of work, for object stores and clusters. A receipt vouches for each."""

from __future__ import annotations

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from convert_large.pipeline import OutputError
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.storage import Location, stamp_of
from convert_large.pipeline.storage.access import Access
from convert_large.pipeline.storage.folders import move_file, replace_file
from convert_large.stages.writer import journal


@dataclass(frozen=True)
class FinishedShards:
    """Where finished shards are put. Putting the same shard there twice does no harm."""

    staging: Location
    job: str
    """The fingerprint. It is in each name, so that a stray task of another job is ignored."""
    in_place: bool = False
    """Whether shards go straight to their final names, as an object store cannot rename."""
    access: Access = field(default_factory=Access)

    def place_of(self, shard: str) -> Location:
        return (
            self.staging.parent / shard if self.in_place else self.staging / f"{self.job}.{shard}"
        )

    def receipt_of(self, shard: str) -> Location:
        return self.staging / f"{self.job}.{shard}.receipt"

    def put(
        self,
        path: Path,
        records: list[journal.ChunkRecord],
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> None:
        """Move a sealed shard here, and then write its receipt."""
        place, receipt = self.place_of(path.name), self.receipt_of(path.name)
        with os_errors_as(OutputError, "write", place):
            move_file(path, place, self.access, check_cancelled)
            stamp = stamp_of(place)
            staged = journal.FinishedFile(place.name, stamp.size, stamp.modified)
            content = journal.encode(journal.Line(journal.VERSION, self.job, records, [staged]))
            replace_file(receipt, content, self.access)

    def find(self, shard: str) -> tuple[Location, list[journal.ChunkRecord]] | None:
        """Return where a shard is and its records, if it is still what its receipt says."""
        receipt = self.receipt_of(shard)
        with os_errors_as(OutputError, "read", receipt), suppress(FileNotFoundError):
            entry = journal.decode(io.BytesIO(receipt.read_bytes()), receipt)
            for staged in entry.commit if entry.fingerprint == self.job else ():
                place = replace(self, in_place=staged.name == shard).place_of(shard)
                if stamp_of(place)[:2] == (staged.size, staged.modified):
                    return place, entry.chunks
        return None
