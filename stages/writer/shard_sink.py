"""One shard's share of the Writer's work, for a process on another machine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from convert_large.pipeline import Chunk, Finding, OutputError
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.running.output import Job, Output, Share, Status
from convert_large.pipeline.stage import Tuning
from convert_large.pipeline.storage import QUEUE_DEPTH
from convert_large.pipeline.storage.temporary import TemporaryFolder
from convert_large.stages.writer.destination import Destination
from convert_large.stages.writer.files import Files
from convert_large.stages.writer.receipts import FinishedShards


@dataclass
class ShardSink(Output):
    """Builds the shard under a name of its own, so that a task may run twice at once."""

    finished: FinishedShards
    shard: str
    size: int
    chunks: int
    aligned: bool

    concurrency = QUEUE_DEPTH
    borrows = True

    def __post_init__(self) -> None:
        self._tuning = Tuning(self._write, takes_turns=True)

    def open(self, job: Job, *, dry_run: bool) -> Status:
        # Dask runs a finished task again if the worker that held its result dies.
        if self.finished.find(self.shard):
            return Status(finished=())
        with os_errors_as(OutputError, "write, on a worker, to", self.finished.staging):
            self._folder = TemporaryFolder(self.finished.staging)
        sizes, aligned = {self.shard: self.size}, [self.shard] * self.aligned
        self._files = Files(self._folder.path, sizes, aligned, {self.shard: self.chunks})
        return Status()

    def process(self, chunk: Chunk) -> None:
        self._write([chunk])

    def commit(self, findings: Sequence[Finding]) -> None:
        self.finished.put(self._folder.path / self.shard, self._files.take_records())

    def release(self) -> None:
        if hasattr(self, "_files"):
            self._files.close()
            self._folder.remove()

    def _write(self, chunks: Sequence[Chunk]) -> None:
        self._files.write([(address, chunk) for chunk in chunks if (address := chunk.address)])


def shares_of(destination: Destination) -> list[Share]:
    layout, finished, shares = destination.layout, destination.for_workers(), []
    for shard in destination.chunks_left():
        chunks, aligned = sum(1 for _ in layout.keys(shard)), shard in destination.aligned
        sink = ShardSink(finished, shard, layout.sizes[shard], chunks, aligned)
        shares.append(Share(shard, layout.tensors[shard], sink))
    return shares
