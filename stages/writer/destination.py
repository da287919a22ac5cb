"""What the Writer does wherever the output goes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from convert_large.pipeline import Chunk, OutputError, OutputFile, Run
from convert_large.pipeline.storage import Location, file_names
from convert_large.pipeline.storage.damage import Damage, find_damage
from convert_large.pipeline.storage.manifest import Manifest
from convert_large.pipeline.tensor import Address
from convert_large.stages.writer import checks
from convert_large.stages.writer.files import Files
from convert_large.stages.writer.graph_file import GraphFile
from convert_large.stages.writer.journal import Record
from convert_large.stages.writer.layout import Layout
from convert_large.stages.writer.receipts import Drop

STARTING_OVER = "An unfinished run had another source or other settings; starting over."


class Destination(ABC):
    files: Files

    def __init__(
        self,
        run: Run,
        graph: GraphFile,
        folder: Location,
        overwrite: bool,
        direct_io: bool,
        spared: Mapping[object, Location],
    ) -> None:
        self.run, self.graph, self.folder, self.overwrite = run, graph, folder, overwrite
        self._spared = spared
        self.layout = layout = Layout(run, graph)
        self.aligned = {name for name in layout.sizes if direct_io and layout.is_page_aligned(name)}
        self.manifest_path = folder / file_names.manifest_name(run.plan.name)
        self.targets = [*(folder / name for name in layout.sizes), self.manifest_path]
        self.records: dict[Address, Record] = {}
        """Of every chunk that is finished."""
        self._small = {tensor: bytearray(tensor.nbytes) for tensor in graph.small if tensor.size}
        counts = {name: len(tensors) for name, tensors in layout.tensors.items()}
        counts[graph.name] += len(graph.small)
        run.files = [OutputFile(folder / n, size, counts[n]) for n, size in layout.sizes.items()]

    @abstractmethod
    async def start(self) -> None:
        """Unless the job is done, take the output and keep what earlier runs of the job left."""

    @abstractmethod
    def drop(self) -> Drop:
        """Return where other processes are to put shards."""

    @abstractmethod
    def adopt(self, shard: str) -> bool:
        """Take over a shard from the drop, and say whether it was there."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def check_way(self, why: str) -> None:
        """Raise if files are in the way or room is short."""

    @abstractmethod
    def untouched(self, manifest: Manifest) -> Container[str]:
        """Name the finished files that, unread, are certain to be as they were committed."""

    async def has_work(self) -> bool:
        """Say whether the job is still to be done, and raise if it cannot be."""
        old, why = await self.run.threads.run(self.old_manifest), ""
        if old and old.fingerprint and old.fingerprint == self.layout.fingerprint:
            damage = await self._first_damage(old)
            if damage is None:
                self.run.earlier_findings = old.findings
                return False
            why = f", but {damage.file.name} {damage.problem}"
        elif old and old.fingerprint and self.layout.fingerprint:
            why = ", made from another source or with other settings"
        await self.run.threads.run(self.check_way, why)
        return True

    def accept(self, name: str, records: Iterable[Record], size: int) -> list[Record]:
        """Skip the chunks of a file that are on record and within `size`, and return those."""
        by_offset, kept = {record.offset: record for record in records}, []
        for key, span in self.layout.chunks(name):
            if (record := by_offset.get(span.start)) and span.stop <= size:
                kept.append(record)
                self.run.done.add(key)
                if record.findings:
                    self.run.findings[key] = record.findings
        self.note(kept)
        return kept

    def note(self, records: Iterable[Record]) -> None:
        self.records.update((Address(r.file, r.offset), r) for r in records)

    def chunks_left(self) -> dict[str, int]:
        """Return how many chunks each unfinished shard lacks."""
        counts = {
            name: sum(key not in self.run.done for key in self.layout.keys(name))
            for name in self.run.plan.shards
        }
        return {name: count for name, count in counts.items() if count}

    def write(self, chunks: Sequence[Chunk]) -> None:
        placed = []
        for chunk in chunks:
            if (address := chunk.address) is None:
                start = chunk.byte_start
                self._small[chunk.tensor][start : start + chunk.nbytes] = chunk.data.data
            elif (chunk.tensor, chunk.start) not in self.run.done:
                placed.append((address, chunk))
        self.files.write(placed)

    def write_graph(self) -> None:
        self.graph.fill(self._small)
        for offset, part in self.graph.parts:
            self.files[self.graph.name].write(offset, [memoryview(part)] if part else [])
        self.files.seal(self.graph.name)

    def manifest(self, versions: Mapping[str, int] | None = None) -> bytes:
        layout = self.layout
        files = [layout.entry(name, self.records) for name in layout.sizes]
        files = [replace(file, version=(versions or {}).get(file.name, 0)) for file in files]
        return Manifest(
            layout.fingerprint, layout.settings, files, [*self.run.all_findings()]
        ).encode()

    def stale(self, more: Iterable[str] = ()) -> list[str]:
        """Return the old shards that the new model has no use for."""
        old = self.old_manifest()
        listed = [*(file.name for file in (old.files if old else ())), *more]
        paths = {self.folder / n for n in listed if file_names.is_shard_name(self.run.plan.name, n)}
        paths -= set(self.targets)
        # An old shard can be this run's source.
        sources = {**self._spared, **checks.inodes(self.run.plan.source_files)} if paths else {}
        return [path.name for path in paths if not checks.inodes([path]).keys() & sources.keys()]

    def old_manifest(self) -> Manifest | None:
        with suppress(OutputError):
            return Manifest.read(self.manifest_path)
        return None

    async def _first_damage(self, manifest: Manifest) -> Damage | None:
        """Read the files that were touched after the commit or, with `overwrite`, all of them."""
        threads = self.run.threads
        untouched = () if self.overwrite else await threads.run(self.untouched, manifest)
        for entry in manifest.files:
            if entry.name not in untouched:
                for damage in await find_damage(self.folder / entry.name, entry, threads):
                    return damage
        return None
