"""`<stem>.manifest.json`: an output's settings, files and checksums. See docs/formats.md."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from convert_large.pipeline.errors import OutputError, os_errors_as
from convert_large.pipeline.numbers.sizes import GIB, MIB
from convert_large.pipeline.report import Finding
from convert_large.pipeline.storage import Location, checksums, file_names, read_small
from convert_large.pipeline.storage.records import from_json, to_json

FORMAT, VERSION = "convert-large manifest", 1
_MAX_SIZE = 256 * MIB  # Room for over a million tensors.
_MIN_CHUNK, _MAX_CHUNK = 64, 16 * GIB


@dataclass(frozen=True)
class TensorEntry:
    name: str
    offset: int
    length: int
    chunk_bytes: int
    checksum: str

    @property
    def span(self) -> range:
        return range(self.offset, self.offset + self.length)


@dataclass(frozen=True)
class FileEntry:
    name: str
    size: int
    rest_checksum: str
    """Covers every byte that no tensor does."""
    tensors: list[TensorEntry]
    version: int = 0
    """In an object store, a hash of the shard's ETag."""


@dataclass(frozen=True)
class Manifest:
    fingerprint: str
    """Of the source, the settings and the plan. Empty if a stage gave no identity."""
    settings: list[Any]
    files: list[FileEntry]
    """The .onnx file, then its shards."""
    findings: list[Finding]

    def encode(self) -> bytes:
        head = {"format": FORMAT, "version": VERSION, "checksum_algorithm": checksums.ALGORITHM}
        return (json.dumps(head | vars(self), default=to_json) + "\n").encode()

    @classmethod
    def read(cls, path: Location) -> Manifest:
        with os_errors_as(OutputError, "read", path):
            content = read_small(path, _MAX_SIZE)
        try:
            document = json.loads(content)
            if not isinstance(document, dict) or document.get("format") != FORMAT:
                raise OutputError(f"{path} is not a manifest of convert-large.")
            if from_json(int, document.get("version")) > VERSION:
                raise OutputError(f"{path} is from a later convert-large. Upgrade to read it.")
            manifest = from_json(cls, document)
            manifest._check(path.name.removesuffix(file_names.MANIFEST_SUFFIX))
        except (ValueError, RecursionError) as error:
            raise OutputError(f"{path} is damaged: {error}.") from None
        return manifest

    def _check(self, stem: str) -> None:
        """A manifest may be a stranger's, and its names decide what is read and removed."""
        if not self.files or self.files[0].name != file_names.model_name(stem):
            raise ValueError(f"it does not describe {file_names.model_name(stem)!r}")
        for file in self.files[1:]:
            if not file_names.is_shard_name(stem, file.name):
                raise ValueError(f"{file.name!r} is no shard of this model")
        for file in self.files:
            end = 0
            for tensor in file.tensors:
                smallest_chunk = max(1, min(tensor.length, _MIN_CHUNK))
                if not (
                    end <= tensor.offset < tensor.offset + tensor.length <= file.size
                    and smallest_chunk <= tensor.chunk_bytes <= _MAX_CHUNK
                ):
                    raise ValueError(f"the place of tensor {tensor.name!r} is impossible")
                end = tensor.offset + tensor.length
