"""The Writer stage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from convert_large.pipeline import Chunk, OutputError, Plan, Run, SettingsError, Sink
from convert_large.pipeline.storage import (
    QUEUE_DEPTH,
    Location,
    StrLocation,
    Url,
    file_names,
    locate,
)
from convert_large.stages.writer import checks
from convert_large.stages.writer.destination import Destination
from convert_large.stages.writer.graph_file import GraphFile
from convert_large.stages.writer.local import LocalDestination

if TYPE_CHECKING:
    from convert_large.pipeline.running.cluster import Cluster


class Writer(Sink):
    """Write the model into a folder or to a URL. The same job resumes, and is never repeated."""

    borrows = True
    reports_changes = True
    identity = True  # None of its settings affects the bytes.

    def __init__(
        self,
        folder: StrLocation,
        *,
        overwrite: bool = False,
        direct_io: bool = True,
        cluster: Cluster | None = None,
        spared: Mapping[object, Location] | None = None,
    ) -> None:
        """`spared` holds the files of a batch's other sources, from `checks.inodes`."""
        self._spared = spared or {}
        self._folder, self._cluster = locate(folder), cluster
        self._settings = overwrite, direct_io, self._spared
        # In order, a remote output needs local room for only two shards.
        self.concurrency = 1 if isinstance(self._folder, Url) else QUEUE_DEPTH
        self.takes_turns = not isinstance(self._folder, Url)
        self._destination: Destination | None = None

    def plan(self, plan: Plan) -> None:
        checks.check_stem(plan.name)
        checks.check_writable(self._folder)
        if self._cluster and not plan.source_files:
            raise SettingsError("a cluster needs a source file or URL that its workers can read.")
        self._graph, folder = GraphFile(plan), self._folder
        targets = [
            folder / n
            for n in (self._graph.name, *plan.shards, file_names.manifest_name(plan.name))
        ]
        if isinstance(folder, Path):
            targets += (folder / file_names.staging_name(plan.name)).glob("*")
        checks.check_spares_source(targets, plan.source_files, self._spared)

    async def preview(self, run: Run) -> None:
        destination = await run.threads.run(self._destination_for, run)
        try:
            await destination.has_work()
        except OutputError as error:
            run.notice(f"The conversion would be refused: {error}")

    async def start(self, run: Run) -> None:
        self._destination = await run.threads.run(self._destination_for, run)
        await self._destination.start()
        if self._cluster:
            from convert_large.pipeline.running.cluster import share_shards

            run.delegate = partial(share_shards, self._destination, self._cluster)

    def process_batch(self, chunks: Sequence[Chunk]) -> None:
        assert self._destination
        self._destination.write(chunks)

    def finish(self, run: Run) -> None:
        assert self._destination
        self._destination.commit()

    def close(self) -> None:
        destination, self._destination = self._destination, None
        if destination:
            destination.close()

    def _destination_for(self, run: Run) -> Destination:
        if isinstance(self._folder, Path):
            return LocalDestination(run, self._graph, self._folder, *self._settings)
        from convert_large.stages.writer.remote import RemoteDestination

        return RemoteDestination(run, self._graph, self._folder, *self._settings)
