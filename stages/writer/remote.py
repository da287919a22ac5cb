"""An output in an object store. Each shard is built locally, and uploaded while the next is."""

from __future__ import annotations

import heapq
import tempfile
from collections import defaultdict
from collections.abc import Container, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import cast

from convert_large.pipeline import Finding, OutputError
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.running.output import Done, Job, Status
from convert_large.pipeline.storage import Url, checks, file_names, stamp_of
from convert_large.pipeline.storage.manifest import Manifest
from convert_large.pipeline.storage.temporary import TemporaryFolder, remove_abandoned
from convert_large.stages.writer import journal
from convert_large.stages.writer.destination import STARTING_OVER, Destination, WriterSettings
from convert_large.stages.writer.files import Files
from convert_large.stages.writer.graph_file import GraphFile
from convert_large.stages.writer.receipts import FinishedShards

_CLAIM = ".claim"  # An empty object that says: the file of this name is an unfinished run's.


class RemoteDestination(Destination):
    def __init__(self, job: Job, graph: GraphFile, settings: WriterSettings) -> None:
        super().__init__(job, graph, settings)
        self._folder = cast(Url, self.folder)
        self._staging = self._folder / file_names.staging_name(self.plan.name)
        self._temporary: TemporaryFolder | None = None
        self._uploader = ThreadPoolExecutor(1, "convert-large")
        self._upload: Future[None] | None = None
        self._unsent: dict[str, list[journal.ChunkRecord]] = defaultdict(list)
        self._closing = False

    def open(self) -> Status:
        remove_abandoned()
        if (status := self.look()).finished is not None:
            return status
        return self.status(STARTING_OVER if self._begin() else "")

    def for_workers(self) -> FinishedShards:
        return self._finished

    def adopt(self, shard: str) -> Done:
        if found := self._finished.find(shard):
            self.accept(shard, found[1], self.layout.sizes[shard])
        return self.done_in(shard)

    def commit(self, findings: Sequence[Finding]) -> None:
        assert self._temporary
        self._wait_for_upload()
        self.write_graph()
        self.note(self.files.take_records())
        model = self._folder / self.graph.name
        with os_errors_as(OutputError, "write to", self._folder):
            # There is no lock, so make sure that no other run has replaced a shard.
            found = {shard: self._finished.find(shard) for shard in self.plan.shards}
            places = {shard: pair[0] for shard, pair in found.items() if pair}
            if lost := found.keys() - places.keys():
                raise OutputError(
                    f"{min(lost)} changed after its upload. Is another run writing there?"
                )
            checks.check_no_conflict([model], overwrite=self.overwrite)
            for url in (model, *(self._folder / name for name in self.stale(self._claimed()))):
                if url.exists():
                    url.unlink()
            for shard, place in places.items():
                if place != self._folder / shard:
                    cast(Url, place).copy_to(self._folder / shard)
            versions = {shard: stamp_of(self._folder / shard).modified for shard in places}
            (self._folder / self.manifest_path.name).write_bytes(self.manifest(findings, versions))
            model.upload(self._temporary.path / self.graph.name)
            for url in self._staging.files_below():
                url.unlink()

    def close(self) -> None:
        self._closing = True
        self._uploader.shutdown()
        if self._temporary:
            with suppress(OutputError):
                self.files.close()
            self._temporary.remove()

    def check_conflicts_and_room(self, why: str) -> None:
        self.disk_needed = sum(heapq.nlargest(2, self.plan.shards.values())) + self.graph.size
        with os_errors_as(OutputError, "read", self._folder):
            ours = self._claimed()
            theirs = [target for target in self.targets if target.name not in ours]
            checks.check_no_conflict(theirs, overwrite=self.overwrite, why=why)
        checks.check_room(Path(tempfile.gettempdir()), self.disk_needed)

    def untouched(self, manifest: Manifest) -> Container[str]:
        found = set()
        for file in manifest.files:
            with suppress(OSError):
                if file.version and stamp_of(self._folder / file.name)[:2] == (
                    file.size,
                    file.version,
                ):
                    found.add(file.name)
        return found

    def _claimed(self) -> set[str]:
        listed = (url.name for url in self._staging.files_below())
        return {name.removesuffix(_CLAIM) for name in listed if name.endswith(_CLAIM)}

    def _begin(self) -> bool:
        """Keep the shards that this job has sealed, and say whether another job had any."""
        with os_errors_as(OutputError, "write to", self._folder):
            # An old model stays usable until the commit, at the price of a copy within the store.
            in_place = not (self._folder / self.graph.name).exists()
            self._finished = FinishedShards(self._staging, self.layout.job, in_place)
            present = {url.name for url in self._staging.files_below()}
            for name in (*self.plan.shards, self.manifest_path.name) if in_place else ():
                if name + _CLAIM not in present:
                    (self._staging / (name + _CLAIM)).write_bytes(b"")
            for shard in self.plan.shards:
                if self._finished.receipt_of(shard).name in present:
                    self.adopt(shard)
            self._temporary = TemporaryFolder(self._folder)
        left = self.chunks_left()
        self.files = Files(self._temporary.path, self.layout.sizes, self.aligned, left, self._send)
        return any(not n.startswith(self.layout.job) and not n.endswith(_CLAIM) for n in present)

    def _send(self, shard: str) -> None:
        self.note(records := self.files.take_records())
        for record in records:
            self._unsent[record.file].append(record)
        self._wait_for_upload()
        path, records = self.files[shard].path, self._unsent.pop(shard)
        self._upload = self._uploader.submit(
            self._finished.put, path, records, self._stop_if_closing
        )

    def _wait_for_upload(self) -> None:
        if self._upload:
            self._upload.result()

    def _stop_if_closing(self) -> None:
        if self._closing:
            raise InterruptedError
