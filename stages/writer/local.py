"""An output on a local disk, with a journal that says how far each shard is."""

from __future__ import annotations

import os
import threading
import time
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from convert_large.pipeline import Chunk, OutputError, Run
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.numbers.sizes import MIB
from convert_large.pipeline.storage import Location, disk
from convert_large.pipeline.storage.access import Access
from convert_large.pipeline.storage.manifest import Manifest
from convert_large.stages.writer import checks, journal, seals
from convert_large.stages.writer.destination import STARTING_OVER, Destination
from convert_large.stages.writer.files import Files
from convert_large.stages.writer.graph_file import GraphFile
from convert_large.stages.writer.receipts import Drop
from convert_large.stages.writer.staging import Staging

CHECKPOINT_SECONDS = 1.0
_BOOKKEEPING_PER_CHUNK = 400  # Bytes of journal and manifest.


class LocalDestination(Destination):
    def __init__(
        self,
        run: Run,
        graph: GraphFile,
        folder: Path,
        overwrite: bool,
        direct_io: bool,
        spared: Mapping[object, Location],
    ) -> None:
        super().__init__(run, graph, folder, overwrite, direct_io, spared)
        self._staging = Staging(folder, run.plan.name)
        self._manifest = folder / self.manifest_path.name
        self._journal: journal.Journal | None = None
        self._keep_staging = self._commit_began = False
        self._durable_names: set[str] = set()
        self._checkpoint_lock, self._last_checkpoint = threading.Lock(), time.monotonic()

    async def start(self) -> None:
        threads = self.run.threads
        self._keep_staging = await threads.run(os.path.lexists, self._staging.path)
        # Look before writing anything, and again once no other run can interfere.
        if not self._keep_staging and not await self.has_work():
            return
        earlier = await threads.run(self._claim)
        if not await self.has_work():
            self._keep_staging = False  # It only escaped the clean-up after the commit.
            return
        if earlier.chunks and not earlier.commit and earlier.fingerprint != self.layout.fingerprint:
            self.run.notice(STARTING_OVER)
        await threads.run(self._begin, earlier)

    def drop(self) -> Drop:
        self._keep_staging = bool(self.layout.fingerprint)  # Others may fill it after we are gone.
        return replace(self._drop(), access=self._access())

    def adopt(self, shard: str) -> bool:
        found = self._drop().find(shard)
        if not found or not self._journal:
            return False
        with os_errors_as(OutputError, "write to", self._staging.path):
            os.replace(str(found[0]), self._staging.path / shard)
        records = self.accept(shard, found[1], self.layout.sizes[shard])
        if self.layout.fingerprint:
            disk.sync_folder(self._staging.path)
            self._journal.add(records)
        return True

    def write(self, chunks: Sequence[Chunk]) -> None:
        super().write(chunks)
        due = time.monotonic() - self._last_checkpoint >= CHECKPOINT_SECONDS
        if due and not self._checkpoint_lock.locked():
            self._checkpoint()

    def commit(self) -> None:
        assert self._journal
        # Hours may have passed since the first look.
        checks.check_way_is_clear(self.targets, overwrite=self.overwrite)
        self.write_graph()
        for name in sorted(self.files.unsealed):
            self.files.seal(name)
        self._checkpoint()
        disk.write_file(self._staging.path / self.manifest_path.name, self.manifest())
        self._commit_began = self._keep_staging = True
        self._staging.commit(
            self._journal, list(self.run.plan.shards), self.stale(), self._access()
        )
        seals.put(self._manifest, self.layout.sizes)
        self._keep_staging = False

    def close(self) -> None:
        """Record the last finished chunks, and keep the files if a later run has use for them."""
        if self._journal:
            if not self._commit_began:
                with suppress(OutputError):
                    self._checkpoint()
                self._keep_staging |= self._journal.has_records
            for open_files in (self.files, self._journal):
                with suppress(OutputError):
                    open_files.close()
        self._staging.release(keep=self._keep_staging)

    def check_way(self, why: str) -> None:
        size = sum(self.layout.sizes.values())
        bookkeeping = _BOOKKEEPING_PER_CHUNK * (len(self.run.plan.tensors) + size // MIB // 4 + 100)
        self.run.disk_needed = max(size - self._staging.disk_used(), 0) + bookkeeping
        checks.check_way_is_clear(self.targets, overwrite=self.overwrite, why=why)
        checks.check_room(self._staging.folder, self.run.disk_needed)

    def untouched(self, manifest: Manifest) -> Container[str]:
        names = [file.name for file in manifest.files]
        return names if seals.is_intact(self._manifest, names) else ()

    def _access(self) -> Access:
        return Access.of([*self.run.plan.source_files, *self.targets])

    def _drop(self) -> Drop:
        return Drop(self._staging.path, self.layout.job)

    def _claim(self) -> journal.Entry:
        self._staging.claim(self._access())
        earlier = journal.read(self._staging.path)
        self._staging.undo_commit(earlier.commit)
        return earlier

    def _begin(self, earlier: journal.Entry) -> None:
        """Keep what an earlier run of this very job left on disk, and remove the rest."""
        layout, staging, claimed = self.layout, self._staging, defaultdict(list)
        for record in earlier.chunks if earlier.fingerprint == layout.job else ():
            claimed[record.file].append(record)
        kept = [
            record
            for name in layout.sizes
            if name in claimed
            for record in self.accept(name, claimed[name], staging.size_of(name))
        ]
        dropped = staging.starting_with(layout.job)
        # The journal drops its claim to a lost shard before a new file takes that name.
        staging.clear(keep={*dropped, *(r.file for r in kept), *[journal.NAME] * bool(kept)})
        if earlier.chunks:
            disk.sync_folder(staging.path)
        self.files = Files(staging.path, layout.sizes, self.aligned, self.chunks_left())
        self._journal = journal.Journal(staging.path, layout.fingerprint, kept)
        for shard in self.chunks_left() if dropped else ():
            self.adopt(shard)
        self._keep_staging = False

    def _checkpoint(self) -> None:
        """Sync the data, and only then claim it."""
        with self._checkpoint_lock:
            self._staging.check_claim()
            self.note(records := self.files.take_records())
            if records and self._journal and self.layout.fingerprint:
                files = {record.file for record in records}
                for name in files:
                    self.files[name].sync()
                if not files <= self._durable_names:
                    disk.sync_folder(self._staging.path)
                    self._durable_names |= files
                self._journal.add(records)
            self._last_checkpoint = time.monotonic()
