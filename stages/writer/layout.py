"""Every file of an output and every chunk's place in it, as the plan fixes them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cache

from convert_large.pipeline import Tensor
from convert_large.pipeline.numbers import dtypes
from convert_large.pipeline.numbers.sizes import PAGE
from convert_large.pipeline.running.output import Job
from convert_large.pipeline.running.schedule import ChunkKey
from convert_large.pipeline.storage import checksums
from convert_large.pipeline.storage.manifest import FileEntry, TensorEntry
from convert_large.pipeline.tensor import Address
from convert_large.stages.writer.graph_file import GraphFile
from convert_large.stages.writer.journal import ChunkRecord


class Layout:
    def __init__(self, job: Job, graph: GraphFile) -> None:
        self._graph, plan = graph, job.plan
        self.sizes = {graph.name: graph.size, **plan.shards}
        self._lengths = {tensor: job.schedule.chunk_length(tensor) for tensor in plan.tensors}
        self._chunk_bytes = {t: dtypes.byte_count(t.data_type, n) for t, n in self._lengths.items()}
        self.tensors: dict[str, list[Tensor]] = {name: [] for name in self.sizes}
        for tensor in plan.tensors:
            if tensor.address:
                self.tensors[tensor.address.file].append(tensor)
        self.tensors[graph.name].sort(key=lambda tensor: _span(tensor).start)
        self.settings = job.settings
        resumable = all(stage["identity"] is not None for stage in self.settings)
        self.fingerprint = self._fingerprint() if resumable else ""
        self.job = self.fingerprint or os.urandom(8).hex()
        """Names the work, which without a fingerprint no later run can match."""

    def chunks(self, file: str) -> Iterator[tuple[ChunkKey, range]]:
        """Yield each chunk in a file, with the bytes that it takes there."""
        for tensor in self.tensors[file]:
            spans = checksums.cut(_span(tensor), self._chunk_bytes[tensor])
            yield from zip(self._keys(tensor), spans, strict=True)

    def keys(self, file: str) -> Iterator[ChunkKey]:
        return (key for tensor in self.tensors[file] for key in self._keys(tensor))

    def is_page_aligned(self, file: str) -> bool:
        return file != self._graph.name and all(
            self._chunk_bytes[tensor] % PAGE == 0 or self._chunk_bytes[tensor] >= tensor.nbytes
            for tensor in self.tensors[file]
        )

    def entry(self, file: str, records: Mapping[Address, ChunkRecord]) -> FileEntry:
        tensors = [
            TensorEntry(
                tensor.name,
                _span(tensor).start,
                tensor.nbytes,
                self._chunk_bytes[tensor],
                checksums.combine(
                    records[Address(file, start)].hash
                    for start in _span(tensor)[:: self._chunk_bytes[tensor]]
                ),
            )
            for tensor in self.tensors[file]
        ]
        if file == self._graph.name:
            rest = self._graph_checksum()
        else:
            padding = checksums.rest_pieces(self.sizes[file], (t.span for t in tensors))
            rest = checksums.combine(_hash_of_zeros(len(span)) for span in padding)
        return FileEntry(file, self.sizes[file], rest, tensors)

    def _keys(self, tensor: Tensor) -> Iterable[ChunkKey]:
        return ((tensor, start) for start in range(0, tensor.size, self._lengths[tensor]))

    def _graph_checksum(self) -> str:
        return checksums.combine(
            checksums.hash_piece(memoryview(part)[span.start : span.stop])
            for _, part in self._graph.parts
            for span in checksums.rest_pieces(len(part), ())
        )

    def _fingerprint(self) -> str:
        """Cover the plan too, so that a version which plans differently never resumes this one."""
        chunking = [(size, _recipe(tensor)) for tensor, size in self._chunk_bytes.items()]
        facts = [self.settings, self._graph.name, self._graph_checksum(), chunking]
        return checksums.hash_piece(json.dumps(facts, sort_keys=True, default=repr).encode())


def _recipe(tensor: Tensor) -> list[list[object]]:
    """Return all that happens to its values."""
    return [[t.data_type, t.part, *[how for _, how in t.treatments]] for t in tensor.lineage()]


def _span(tensor: Tensor) -> range:
    offset = tensor.address.offset if tensor.address else 0
    return range(offset, offset + tensor.nbytes)


@cache
def _hash_of_zeros(count: int) -> str:
    return checksums.hash_piece(bytes(count))
