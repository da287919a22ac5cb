"""The Loader stage."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path
from typing import Any

from onnx import ModelProto, TensorProto

from convert_large.pipeline import Chunk, Plan, Run, SettingsError, Source, Tensor
from convert_large.pipeline.numbers.sizes import PAGE, Size, parse_size
from convert_large.pipeline.plan import CHUNK_SIZE
from convert_large.pipeline.storage import QUEUE_DEPTH, StrLocation, Url, checksums, locate
from convert_large.pipeline.storage.extents import Extent, SourceFile
from convert_large.stages.loader.data_files import DataFiles
from convert_large.stages.loader.in_memory import InMemory, MemoryModel
from convert_large.stages.loader.model_file import ModelFile, check_model


class Loader(Source):
    """Stream a model from a file, or from a ModelProto, which is left as it is.

    `name` is the output's stem, by default the file's. `base_dir` is where a ModelProto's
    external data lies.
    """

    concurrency = QUEUE_DEPTH
    borrows = True
    reports_changes = True

    def __init__(
        self,
        source: StrLocation | ModelProto,
        *,
        name: str | None = None,
        base_dir: StrLocation | None = None,
        chunk_size: Size = CHUNK_SIZE,
        direct_io: bool = True,
    ) -> None:
        self._source = source if isinstance(source, ModelProto) else locate(source)
        if name is None:
            name = self._source.stem if isinstance(self._source, Path | Url) else "model"
        self._name, self._direct_io = name, direct_io
        self._base_dir = None if base_dir is None else locate(base_dir)
        self._chunk_size = parse_size(chunk_size, "chunk_size", minimum=PAGE)
        if base_dir is not None and isinstance(self._source, Path | Url):
            raise SettingsError("base_dir is for a ModelProto; a file's data lies beside it.")
        self._files: list[SourceFile] = []
        self.takes_turns = not isinstance(self._base_dir or self._source, Url)
        if isinstance(self._source, Url):
            self.concurrency = 11  # Hides the wait for each reply.

    def plan(self, plan: Plan) -> None:
        source: ModelFile | MemoryModel
        if isinstance(self._source, Path | Url):
            source, label = ModelFile(self._source), str(self._source)
            data_files, files = DataFiles(self._source.parent, self._source), [source.file]
        else:
            source, label = MemoryModel(self._source), "the ModelProto"
            data_files, files = DataFiles(self._base_dir), []
        check_model(source.model, label)

        def find(tensor: Tensor) -> Extent | InMemory | None:
            if origin := source.locate(tensor):
                return origin
            is_external = tensor.place.proto.data_location == TensorProto.EXTERNAL
            return data_files.locate(tensor) if is_external else None

        plan.load(source.model, self._name, find)
        for tensor in plan.tensors:
            if tensor.held is None and tensor.origin is None:
                raise tensor.place.error("has no data")
        self._files = [*files, *data_files.opened]
        plan.source_files = {file.path: file.stamp.size for file in self._files}
        plan.chunk_size = self._chunk_size
        # A server that gives no ETag or date cannot show that its file is still the same.
        is_known = all(isinstance(f.path, Path) or f.stamp.modified for f in self._files)
        if isinstance(source, ModelFile) and is_known:
            stamps = repr([tuple(file.stamp) for file in self._files]).encode()
            if isinstance(self._source, Url):  # A web server's ETag may be just a date and a size.
                stamps += self._source.path.encode(errors="replace")
            self.identity = {
                "source": source.file.path.name,
                "stamps": checksums.hash_piece(stamps),
            }

    def process_batch(self, chunks: Sequence[Chunk]) -> None:
        for (kind, file), group in groupby(chunks, _kind_and_file):
            with file.open(direct_io=self._direct_io) if file else nullcontext() as opened:
                kind.read(opened, [(chunk.tensor.origin, chunk) for chunk in group])

    def finish(self, run: Run) -> None:
        # A file that changed after its last read would leave the output half old and half new.
        for file in self._files:
            file.check_unchanged()


def _kind_and_file(chunk: Chunk) -> tuple[Any, SourceFile | None]:
    origin = chunk.tensor.origin
    return type(origin), origin.file if isinstance(origin, Extent) else None
