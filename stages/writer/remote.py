"""An output in an object store. Each shard is built locally, and uploaded while the next is."""

from __future__ import annotations

import heapq
import tempfile
from collections import defaultdict
from collections.abc import Container, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from convert_large.pipeline import OutputError, Run
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.storage import Location, Url, file_names, stamp_of
from convert_large.pipeline.storage.manifest import Manifest
from convert_large.stages.writer import checks, journal
from convert_large.stages.writer.destination import STARTING_OVER, Destination
from convert_large.stages.writer.files import Files
from convert_large.stages.writer.graph_file import GraphFile
from convert_large.stages.writer.receipts import Drop
from convert_large.stages.writer.scratch import Scratch, remove_abandoned

_CLAIM = ".claim"  # An empty object that says: the file of this name is an unfinished run's.


class RemoteDestination(Destination):
    def __init__(
        self,
        run: Run,
        graph: GraphFile,
        folder: Url,
        overwrite: bool,
        direct_io: bool,
        spared: Mapping[object, Location],
    ) -> None:
        super().__init__(run, graph, folder, overwrite, direct_io, spared)
        self._folder, self._staging = folder, folder / file_names.staging_name(run.plan.name)
        self._scratch: Scratch | None = None
        self._uploader = ThreadPoolExecutor(1, "convert-large")
        self._upload: Future[None] | None = None
        self._unsent: dict[str, list[journal.Record]] = defaultdict(list)
        self._closing = False

    async def start(self) -> None:
        await self.run.threads.run(remove_abandoned)
        if await self.has_work() and await self.run.threads.run(self._begin):
            self.run.notice(STARTING_OVER)

    def drop(self) -> Drop:
        return self._drop

    def adopt(self, shard: str) -> bool:
        found = self._drop.find(shard)
        if found:
            self.accept(shard, found[1], self.layout.sizes[shard])
        return found is not None

    def commit(self) -> None:
        assert self._scratch
        self._wait_for_upload()
        self.write_graph()
        self.note(self.files.take_records())
        model = self._folder / self.graph.name
        with os_errors_as(OutputError, "write to", self._folder):
            # There is no lock, so make sure that no other run has replaced a shard.
            found = {shard: self._drop.find(shard) for shard in self.run.plan.shards}
            places = {shard: pair[0] for shard, pair in found.items() if pair}
            if lost := found.keys() - places.keys():
                raise OutputError(
                    f"{min(lost)} changed after its upload. Is another run writing there?"
                )
            checks.check_way_is_clear([model], overwrite=self.overwrite)
            for url in (model, *(self._folder / name for name in self.stale(self._claimed()))):
                if url.exists():
                    url.unlink()
            for shard, place in places.items():
                if isinstance(place, Url) and place != self._folder / shard:
                    place.copy_to(self._folder / shard)
            versions = {shard: stamp_of(self._folder / shard).modified for shard in places}
            (self._folder / self.manifest_path.name).write_bytes(self.manifest(versions))
            model.upload(self._scratch.path / self.graph.name)
            for url in self._staging.files_below():
                url.unlink()

    def close(self) -> None:
        self._closing = True
        self._uploader.shutdown()
        if self._scratch:
            with suppress(OutputError):
                self.files.close()
            self._scratch.remove()

    def check_way(self, why: str) -> None:
        self.run.disk_needed = (
            sum(heapq.nlargest(2, self.run.plan.shards.values())) + self.graph.size
        )
        with os_errors_as(OutputError, "read", self._folder):
            ours = self._claimed()
            theirs = [target for target in self.targets if target.name not in ours]
            checks.check_way_is_clear(theirs, overwrite=self.overwrite, why=why)
        checks.check_room(Path(tempfile.gettempdir()), self.run.disk_needed)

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
            self._drop = Drop(self._staging, self.layout.job, in_place)
            present = {url.name for url in self._staging.files_below()}
            for name in (*self.run.plan.shards, self.manifest_path.name) if in_place else ():
                if name + _CLAIM not in present:
                    (self._staging / (name + _CLAIM)).write_bytes(b"")
            for shard in self.run.plan.shards:
                if self._drop.receipt_of(shard).name in present:
                    self.adopt(shard)
            self._scratch = Scratch()
        left = self.chunks_left()
        self.files = Files(self._scratch.path, self.layout.sizes, self.aligned, left, self._send)
        return any(not n.startswith(self.layout.job) and not n.endswith(_CLAIM) for n in present)

    def _send(self, shard: str) -> None:
        self.note(records := self.files.take_records())
        for record in records:
            self._unsent[record.file].append(record)
        self._wait_for_upload()
        path, records = self.files[shard].path, self._unsent.pop(shard)
        self._upload = self._uploader.submit(self._drop.put, path, records, self._check_cancelled)

    def _wait_for_upload(self) -> None:
        if self._upload:
            self._upload.result()

    def _check_cancelled(self) -> None:
        if self._closing:
            raise InterruptedError
