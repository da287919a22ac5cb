"""An output in the making: its staged files, and the journal that says how far they are."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import groupby

from convert_large.pipeline import Chunk, OutputError, Run, Tensor
from convert_large.pipeline.run import ChunkKey
from convert_large.pipeline.sizes import PAGE, round_up
from convert_large.stages import checksums, names
from convert_large.stages.manifest import Manifest
from convert_large.stages.writer import disk, journal
from convert_large.stages.writer.graph_file import GraphFile
from convert_large.stages.writer.layout import Layout
from convert_large.stages.writer.staging import Staging

CHECKPOINT_SECONDS = 1.0


class Draft:
    def __init__(
        self, run: Run, graph: GraphFile, layout: Layout, staging: Staging, *, direct_io: bool
    ) -> None:
        self._run, self._graph, self._layout, self._staging = run, graph, layout, staging
        self._aligned = {
            name for name in layout.sizes if direct_io and layout.is_page_aligned(name)
        }
        self._files = {
            name: disk.OutputFile(staging.path / name, size, direct_io=name in self._aligned)
            for name, size in layout.sizes.items()
        }
        self._unsealed = set(layout.sizes)
        self._durable_names: set[str] = set()
        self._small = {tensor: bytearray(tensor.nbytes) for tensor in graph.small if tensor.size}
        self._hashes: dict[ChunkKey, str] = {}
        self._chunks_left = dict.fromkeys(layout.sizes, 0)
        self._pending: list[journal.Record] = []
        self._lock, self._checkpoint_lock = threading.Lock(), threading.Lock()
        self._last_checkpoint = time.monotonic()
        self._journal: journal.Journal | None = None
        self._commit_began = self._committed = False

    def begin(self, earlier: journal.Entry) -> None:
        """Keep what an earlier run of this very job left on disk, and remove the rest."""
        same_job = self._layout.fingerprint and earlier.fingerprint == self._layout.fingerprint
        claimed = {(r.file, r.offset): r for r in earlier.chunks} if same_job else {}
        kept = []
        for name in self._layout.sizes:
            size = self._staging.size_of(name) if claimed else 0
            for key, span in self._layout.chunks(name):
                if (record := claimed.get((name, span.start))) and span.stop <= size:
                    kept.append(record)
                    self._hashes[key] = record.hash
                    if record.findings:
                        self._run.findings[key] = record.findings
                else:
                    self._chunks_left[name] += 1
        self._run.done.update(self._hashes)
        # The journal drops its claim to a lost shard before a new file takes that name.
        self._staging.clear(keep={journal.NAME, *(record.file for record in kept)} if kept else ())
        if earlier.chunks:
            disk.sync_folder(self._staging.path)
        self._journal = journal.Journal(self._staging.path, self._layout.fingerprint, kept)

    def write(self, chunks: Sequence[Chunk]) -> None:
        """Write a batch. Several threads call this at once."""
        placed = []
        for chunk in chunks:
            if (address := chunk.address) is None:
                self._keep_small(chunk.tensor, chunk)
            elif (chunk.tensor, chunk.start) not in self._run.done:
                placed.append((address, chunk))
        for name, group in groupby(placed, lambda pair: pair[0].file):
            self._write_to(name, [(address.offset, chunk) for address, chunk in group])
        due = time.monotonic() - self._last_checkpoint >= CHECKPOINT_SECONDS
        if due and not self._checkpoint_lock.locked():
            self._checkpoint()

    def commit(self, stale: Collection[str]) -> None:
        graph, layout = self._graph, self._layout
        graph.fill(self._small)
        for offset, part in graph.parts:
            self._files[graph.name].write(offset, [memoryview(part)] if part else [])
        for name in sorted(self._unsealed):
            self._files[name].seal()
        files = [layout.entry(name, self._hashes) for name in layout.sizes]
        manifest = Manifest(layout.fingerprint, layout.settings, files, [*self._run.all_findings()])
        manifest_path = self._staging.path / names.manifest_name(self._staging.stem)
        disk.write_file(manifest_path, manifest.encode())
        self._checkpoint()
        assert self._journal
        self._commit_began = True
        self._staging.commit(self._journal, list(self._run.plan.shards), stale)
        self._committed = True

    def close(self) -> bool:
        """Record the last finished chunks, and return whether a later run has use for the files."""
        with suppress(OutputError), ExitStack() as open_files:
            for file in self._files.values():
                open_files.callback(file.close)
            if self._journal:
                open_files.callback(self._journal.close)
            if not self._commit_began:
                self._checkpoint()
        if self._journal is None:
            return True  # What an earlier run left has not been looked at.
        return not self._committed and (self._commit_began or self._journal.has_records)

    def _keep_small(self, tensor: Tensor, chunk: Chunk) -> None:
        self._small[tensor][chunk.byte_start : chunk.byte_start + chunk.nbytes] = chunk.data.data

    def _write_to(self, name: str, chunks: list[tuple[int, Chunk]]) -> None:
        records = {
            (chunk.tensor, chunk.start): journal.Record(
                name, offset, checksums.hash_piece(chunk.data), chunk.findings
            )
            for offset, chunk in chunks
        }
        for offset, parts in _runs(chunks, padded=name in self._aligned):
            self._files[name].write(offset, parts)
        with self._lock:
            self._hashes.update((key, record.hash) for key, record in records.items())
            self._pending += records.values()
            self._chunks_left[name] -= len(records)
            complete = not self._chunks_left[name] and name != self._graph.name
        if complete:
            self._files[name].seal()
            self._unsealed.remove(name)

    def _checkpoint(self) -> None:
        """Sync the data, and only then claim it."""
        with self._checkpoint_lock:
            with self._lock:
                records, self._pending = self._pending, []
            if records and self._journal and self._layout.fingerprint:
                files = {record.file for record in records}
                for name in files:
                    self._files[name].sync()
                if not files <= self._durable_names:
                    disk.sync_folder(self._staging.path)
                    self._durable_names |= files
                self._journal.add(records)
            self._last_checkpoint = time.monotonic()


def _runs(
    chunks: list[tuple[int, Chunk]], *, padded: bool
) -> Iterator[tuple[int, list[memoryview]]]:
    """Join chunks that follow each other in the file, so that small ones share a write."""
    start = end = chunks[0][0]
    parts: list[memoryview] = []
    for offset, chunk in chunks:
        if offset != end:
            yield start, parts
            start, parts = offset, []
        size = round_up(chunk.nbytes, PAGE) if padded else chunk.nbytes
        chunk.memory[chunk.nbytes : size] = 0
        parts.append(chunk.memory.data[:size])
        end = offset + size
    yield start, parts
