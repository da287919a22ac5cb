"""The Loader stage."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import Any

from onnx import ModelProto, TensorProto

from convert_large.pipeline import Chunk, Plan, Run, SettingsError, Source, Tensor
from convert_large.pipeline.numbers.sizes import KIB, PAGE, Size, parse_size
from convert_large.pipeline.plan import CHUNK_SIZE
from convert_large.pipeline.stage import Tuning
from convert_large.pipeline.storage import QUEUE_DEPTH, StrLocation, checksums, is_remote, locate
from convert_large.pipeline.storage.extents import Extent, SourceFile
from convert_large.pipeline.storage.local import Read
from convert_large.stages.loader.data_files import DataFiles
from convert_large.stages.loader.in_memory import InMemory, MemoryModel
from convert_large.stages.loader.model_file import ModelFile, check_model

_WORTH_SHARING = (
    256 * KIB
)  # Smaller chunks are quicker to write together, and would fragment a file.


class Loader(Source):
    """Stream a model from a file, or from a ModelProto, which is left as it is.

    `name` is the output's stem, by default the file's. `base_dir` is where a ModelProto's
    external data lies.
    """

    borrows = True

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
            name = "model" if isinstance(self._source, ModelProto) else self._source.stem
        self.path = None if isinstance(self._source, ModelProto) else self._source
        """The file, if it is one."""
        self.stem, self._direct_io = name, direct_io
        self._base_dir = None if base_dir is None else locate(base_dir)
        self._chunk_size = parse_size(chunk_size, "chunk_size", minimum=PAGE)
        if base_dir is not None and not isinstance(source, ModelProto):
            raise SettingsError("`base_dir` is for a ModelProto; a file's data lies beside it.")
        self._files: list[SourceFile] = []
        home = self._base_dir if isinstance(self._source, ModelProto) else self._source
        is_local = not (home and is_remote(home))
        self.concurrency = QUEUE_DEPTH if is_local else 11  # Hides the wait for each reply.
        self._tuning = Tuning(self._read, takes_turns=is_local)

    def plan(self, plan: Plan) -> None:
        source: ModelFile | MemoryModel
        if not isinstance(self._source, ModelProto):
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

        plan.load(source.model, self.stem, find)
        for tensor in plan.tensors:
            if tensor.origin is None:
                raise tensor.place.error("has no data")
        stamps = self._adopt(plan, [*files, *data_files.opened])
        if stamps and isinstance(source, ModelFile):
            self.identity = {"source": files[0].path.name, "stamps": stamps}

    def _adopt(self, plan: Plan, files: list[SourceFile]) -> str | None:
        """Return a hash that changes with the files, if one can be had."""
        self._files, plan.chunk_size = files, self._chunk_size
        plan.source_files = {file.path: file.stamp.size for file in files}
        versions = [file.version for file in files]
        text = f"[{', '.join(map(str, versions))}]"
        return None if None in versions else checksums.hash_piece(text.encode())

    def process(self, chunk: Chunk) -> None:
        self._read([chunk])

    def _read(self, chunks: Sequence[Chunk]) -> None:
        placed: list[tuple[Any, Chunk]] = [(chunk.tensor.origin, chunk) for chunk in chunks]
        for (kind, file), group in groupby(placed, lambda p: (type(p[0]), p[0].file)):
            with file.open(direct_io=self._direct_io) if file else nullcontext() as opened:
                (_read_raw if kind is Extent else kind.read)(opened, group)

    def finish(self, run: Run) -> None:
        # A file that changed after its last read would leave the output half old and half new.
        for file in self._files:
            file.check_unchanged()


def _read_raw(opened: Any, chunks: Iterable[tuple[Extent, Chunk]]) -> None:
    reads = []
    for extent, chunk in chunks:
        reads.append(Read(chunk.memory, offset := extent.offset + chunk.byte_start, chunk.nbytes))
        if chunk.nbytes >= _WORTH_SHARING:
            chunk.copy_of = Extent(extent.file, offset, chunk.nbytes)
    opened.read(reads)
