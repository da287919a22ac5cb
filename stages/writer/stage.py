"""The Writer stage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from convert_large.pipeline import Chunk, Finding, OutputError, Plan
from convert_large.pipeline.running.output import Done, Job, Output, Share, Status
from convert_large.pipeline.stage import Tuning
from convert_large.pipeline.storage import (
    QUEUE_DEPTH,
    Location,
    StrLocation,
    checks,
    file_names,
    files_below,
    is_remote,
    locate,
)
from convert_large.stages.writer.destination import Destination, WriterSettings
from convert_large.stages.writer.graph_file import GraphFile
from convert_large.stages.writer.local import LocalDestination
from convert_large.stages.writer.remote import RemoteDestination
from convert_large.stages.writer.shard_sink import shares_of


class Writer(Output):
    """Write the model into a folder or to a URL. The same job resumes, and is never repeated.

    `spared` holds the files of a batch's other sources, from `checks.identities`.
    """

    borrows = True
    identity = True  # None of its settings affects the bytes.

    def __init__(
        self,
        folder: StrLocation,
        *,
        overwrite: bool = False,
        direct_io: bool = True,
        spared: Mapping[object, Location] | None = None,
    ) -> None:
        self._settings = WriterSettings(locate(folder), overwrite, direct_io, spared or {})
        self._is_remote = is_remote(self._settings.folder)
        # In order, a remote output needs local room for only two shards.
        self.concurrency = 1 if self._is_remote else QUEUE_DEPTH
        self._tuning = Tuning(self._write, takes_turns=not self._is_remote)

    def plan(self, plan: Plan) -> None:
        folder = self._settings.folder
        checks.check_stem(plan.name)
        checks.check_writable(folder)
        self._graph = GraphFile(plan)
        names = self._graph.name, *plan.shards, file_names.manifest_name(plan.name)
        staged = () if self._is_remote else files_below(folder / file_names.staging_name(plan.name))
        targets = [*(folder / name for name in names), *staged]
        checks.check_spares_source(targets, plan.source_files, self._settings.spared)

    def open(self, job: Job, *, dry_run: bool) -> Status:
        kind = RemoteDestination if self._is_remote else LocalDestination
        self._destination: Destination = kind(job, self._graph, self._settings)
        if not dry_run:
            return self._destination.open()
        try:
            return self._destination.look()
        except OutputError as error:
            return replace(self._destination.status(), refusal=str(error))

    def process(self, chunk: Chunk) -> None:
        self._write([chunk])

    def shares(self) -> list[Share]:
        return shares_of(self._destination)

    def adopt(self, share: str) -> Done:
        if not (done := self._destination.adopt(share)):
            raise OutputError(
                f"a worker wrote {share}, but it is not here. They need shared storage."
            )
        return done

    def commit(self, findings: Sequence[Finding]) -> None:
        self._destination.commit(findings)

    def release(self) -> None:
        if destination := vars(self).pop("_destination", None):
            destination.close()

    def _write(self, chunks: Sequence[Chunk]) -> None:
        self._destination.write(chunks)
