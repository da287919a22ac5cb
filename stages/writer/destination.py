"""What the Writer does wherever the output goes."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from convert_large.pipeline import Chunk, Finding, OutputError, OutputFile, StageError, Tensor
from convert_large.pipeline.running.output import Done, Job, Status
from convert_large.pipeline.running.schedule import ChunkKey
from convert_large.pipeline.storage import Location, checks, file_names
from convert_large.pipeline.storage.damage import Damage, find_damage
from convert_large.pipeline.storage.manifest import Manifest
from convert_large.pipeline.tensor import Address
from convert_large.stages.writer.files import Files
from convert_large.stages.writer.graph_file import GraphFile
from convert_large.stages.writer.journal import ChunkRecord
from convert_large.stages.writer.layout import Layout
from convert_large.stages.writer.receipts import FinishedShards

STARTING_OVER = (
    "An unfinished run had another source, other settings or another version; starting over."
)


class WriterSettings(NamedTuple):
    folder: Location
    overwrite: bool
    direct_io: bool
    spared: Mapping[object, Location]


class Destination(ABC):
    files: Files

    def __init__(self, job: Job, graph: GraphFile, settings: WriterSettings) -> None:
        self.plan, self.graph, self._check_cancelled = job.plan, graph, job.check_cancelled
        self.folder, self.overwrite, direct_io, self._spared = settings
        self.layout = layout = Layout(job, graph)
        self.aligned = {name for name in layout.sizes if direct_io and layout.is_page_aligned(name)}
        self.manifest_path = self.folder / file_names.manifest_name(self.plan.name)
        self.targets = [*(self.folder / name for name in layout.sizes), self.manifest_path]
        self.disk_needed = 0
        self.done: dict[ChunkKey, list[Finding]] = {}
        """The chunks that other runs wrote."""
        self.records: dict[Address, ChunkRecord] = {}
        """Of every chunk that is finished."""
        self._written: set[ChunkKey] = set()
        self._small: dict[Tensor, bytearray] = {}

    @abstractmethod
    def open(self) -> Status:
        """Unless the job is done, take the output and keep what earlier runs of the job left."""

    @abstractmethod
    def for_workers(self) -> FinishedShards:
        """Return where other processes are to put shards."""

    @abstractmethod
    def adopt(self, shard: str) -> Done:
        """Take over a shard that another process finished, if it is there."""

    @abstractmethod
    def commit(self, findings: Sequence[Finding]) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def check_conflicts_and_room(self, why: str) -> None: ...

    @abstractmethod
    def untouched(self, manifest: Manifest) -> Container[str]:
        """Name the finished files that, unread, are certain to be as they were committed."""

    def look(self) -> Status:
        """See whether the job is done already, and raise if it cannot be done."""
        old, why = self.old_manifest(), ""
        if old and old.fingerprint and old.fingerprint == self.layout.fingerprint:
            if (damage := self._first_damage(old)) is None:
                return replace(self.status(), finished=old.findings)
            why = f", but {damage.file.name} {damage.problem}"
        elif old and old.fingerprint and self.layout.fingerprint:
            why = ", made from another source, or with other settings or another version"
        self.check_conflicts_and_room(why)
        return self.status()

    def status(self, notice: str = "") -> Status:
        counts = {name: len(tensors) for name, tensors in self.layout.tensors.items()}
        counts[self.graph.name] += len(self.graph.small)
        sizes = self.layout.sizes.items()
        files = [OutputFile(self.folder / name, size, counts[name]) for name, size in sizes]
        return Status(files, self.disk_needed, dict(self.done), notice=notice)

    def accept(self, name: str, records: Iterable[ChunkRecord], size: int) -> list[ChunkRecord]:
        """Skip the chunks of a file that are on record and within `size`, and return those."""
        by_offset, kept = {record.offset: record for record in records}, []
        for key, span in self.layout.chunks(name):
            if (record := by_offset.get(span.start)) and span.stop <= size:
                kept.append(record)
                self.done[key] = record.findings
        self.note(kept)
        return kept

    def note(self, records: Iterable[ChunkRecord]) -> None:
        self.records.update((Address(r.file, r.offset), r) for r in records)

    def chunks_left(self) -> dict[str, int]:
        """Return how many chunks each unfinished shard lacks."""
        counts = {
            name: sum(key not in self.done for key in self.layout.keys(name))
            for name in self.plan.shards
        }
        return {name: count for name, count in counts.items() if count}

    def write(self, chunks: Sequence[Chunk]) -> None:
        placed = []
        for chunk in chunks:
            if (address := chunk.address) is None:
                start = chunk.byte_start
                raw = self._small.setdefault(chunk.tensor, bytearray(chunk.tensor.nbytes))
                raw[start : start + chunk.nbytes] = chunk.data.data
            elif (chunk.tensor, chunk.start) not in self.done:
                placed.append((address, chunk))
        self.files.write(placed)
        self._written.update((chunk.tensor, chunk.start) for chunk in chunks)

    def done_in(self, shard: str) -> Done:
        return {key: self.done[key] for key in self.layout.keys(shard) if key in self.done}

    def write_graph(self) -> None:
        keys = (key for name in self.layout.sizes for key in self.layout.keys(name))
        small = ((tensor, 0) for tensor in self.graph.small if tensor.size)
        for key in itertools.chain(keys, small):
            if key not in self._written and key not in self.done:
                raise StageError(f"{key[0].name!r} never got to Writer.process. Call super().")
        self.graph.fill(self._small)
        for offset, part in self.graph.parts:
            self.files[self.graph.name].write(offset, [memoryview(part)] if part else [])
        self.files.seal(self.graph.name)

    def manifest(
        self, findings: Sequence[Finding], versions: Mapping[str, int] | None = None
    ) -> bytes:
        layout = self.layout
        files = [layout.entry(name, self.records) for name in layout.sizes]
        files = [replace(file, version=(versions or {}).get(file.name, 0)) for file in files]
        return Manifest(layout.fingerprint, layout.settings, files, [*findings]).encode()

    def stale(self, more: Iterable[str] = ()) -> list[str]:
        """Return the old shards that the new model has no use for."""
        old = self.old_manifest()
        listed = [*(file.name for file in (old.files if old else ())), *more]
        paths = {self.folder / n for n in listed if file_names.is_shard_name(self.plan.name, n)}
        paths -= set(self.targets)
        # An old shard can be this run's source.
        sources = {**self._spared, **checks.identities(self.plan.source_files)} if paths else {}
        return [
            path.name for path in paths if not checks.identities([path]).keys() & sources.keys()
        ]

    def old_manifest(self) -> Manifest | None:
        with suppress(OutputError):
            return Manifest.read(self.manifest_path)
        return None

    def _first_damage(self, manifest: Manifest) -> Damage | None:
        """Read the files that may have been touched or, with `overwrite`, all of them."""
        untouched = () if self.overwrite else self.untouched(manifest)
        for file in (file for file in manifest.files if file.name not in untouched):
            for found in find_damage(
                self.folder / file.name, file, lambda _: self._check_cancelled()
            ):
                return found
        return None
