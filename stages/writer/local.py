"""An output on a local disk, with a journal that says how far each shard is."""

from __future__ import annotations

import os
import threading
import time
from collections import defaultdict
from collections.abc import Container, Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

from convert_large.pipeline import Chunk, Finding, OutputError
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.numbers.sizes import MIB
from convert_large.pipeline.running.output import Done, Job, Status
from convert_large.pipeline.storage import checks, disk, seals
from convert_large.pipeline.storage.access import Access
from convert_large.pipeline.storage.manifest import Manifest
from convert_large.stages.writer import journal
from convert_large.stages.writer.destination import STARTING_OVER, Destination, WriterSettings
from convert_large.stages.writer.files import Files
from convert_large.stages.writer.graph_file import GraphFile
from convert_large.stages.writer.receipts import FinishedShards
from convert_large.stages.writer.staging import Staging

CHECKPOINT_SECONDS = 1.0
_BOOKKEEPING_PER_CHUNK = 400  # Bytes of journal and manifest.


class LocalDestination(Destination):
    def __init__(self, job: Job, graph: GraphFile, settings: WriterSettings) -> None:
        super().__init__(job, graph, settings)
        self._staging = Staging(cast(Path, self.folder), self.plan.name)
        self._manifest = self._staging.folder / self.manifest_path.name
        self._journal: journal.Journal | None = None
        self._keep_staging = self._commit_began = False
        self._durable_names: set[str] = set()
        self._checkpoint_lock, self._last_checkpoint = threading.Lock(), time.monotonic()

    def open(self) -> Status:
        self._keep_staging = os.path.lexists(self._staging.path)
        # Look before writing anything, and again once no other run can interfere.
        if not self._keep_staging and (status := self.look()).finished is not None:
            return status
        self._staging.claim(self._access())
        earlier = journal.read(self._staging.path)
        self._staging.undo_commit(earlier.commit)
        if (status := self.look()).finished is not None:
            self._keep_staging = False  # It only escaped the clean-up after the commit.
            return status
        self._begin(earlier)
        is_other = earlier.chunks and not earlier.commit and earlier.fingerprint != self.layout.job
        return self.status(STARTING_OVER if is_other else "")

    def for_workers(self) -> FinishedShards:
        self._keep_staging = bool(self.layout.fingerprint)  # Others may fill it after we are gone.
        return FinishedShards(self._staging.path, self.layout.job, access=self._access())

    def adopt(self, shard: str) -> Done:
        found = FinishedShards(self._staging.path, self.layout.job).find(shard)
        if found and self._journal:
            with os_errors_as(OutputError, "write to", self._staging.path):
                os.replace(str(found[0]), self._staging.path / shard)
            records = self.accept(shard, found[1], self.layout.sizes[shard])
            if self.layout.fingerprint:
                disk.sync_folder(self._staging.path)
                self._journal.add(records)
        return self.done_in(shard) if found else {}

    def write(self, chunks: Sequence[Chunk]) -> None:
        super().write(chunks)
        due = time.monotonic() - self._last_checkpoint >= CHECKPOINT_SECONDS
        if due and not self._checkpoint_lock.locked():
            self._checkpoint()

    def commit(self, findings: Sequence[Finding]) -> None:
        assert self._journal
        # Hours may have passed since the first look.
        checks.check_no_conflict(self.targets, overwrite=self.overwrite)
        self.write_graph()
        for name in sorted(self.files.unsealed):
            self.files.seal(name)
        self._checkpoint()
        disk.write_file(self._staging.path / self.manifest_path.name, self.manifest(findings))
        self._commit_began = self._keep_staging = True
        self._staging.commit(self._journal, list(self.plan.shards), self.stale(), self._access())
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

    def check_conflicts_and_room(self, why: str) -> None:
        size = sum(self.layout.sizes.values())
        bookkeeping = _BOOKKEEPING_PER_CHUNK * (len(self.plan.tensors) + size // MIB // 4 + 100)
        self.disk_needed = max(size - self._staging.disk_used(), 0) + bookkeeping
        ours = self._staging.half_committed(journal.read(self._staging.path).commit)
        theirs = [target for target in self.targets if target.name not in ours]
        checks.check_no_conflict(theirs, overwrite=self.overwrite, why=why)
        checks.check_room(self._staging.folder, self.disk_needed)

    def untouched(self, manifest: Manifest) -> Container[str]:
        names = [file.name for file in manifest.files]
        return names if seals.is_intact(self._manifest, names) else ()

    def _access(self) -> Access:
        return Access.of([*self.plan.source_files, *self.targets])

    def _begin(self, earlier: journal.Line) -> None:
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
        from_workers = staging.starting_with(layout.job)
        # The journal drops its claim to a lost shard before a new file takes that name.
        staging.clear(keep={*from_workers, *(r.file for r in kept), *[journal.NAME] * bool(kept)})
        if earlier.chunks:
            disk.sync_folder(staging.path)
        self.files = Files(staging.path, layout.sizes, self.aligned, self.chunks_left())
        self._journal = journal.Journal(staging.path, layout.fingerprint, kept)
        for shard in self.chunks_left() if from_workers else ():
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
