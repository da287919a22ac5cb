"""The Checkpoint stage."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto

from convert_large.pipeline import Chunk, Finding, Plan
from convert_large.pipeline.numbers.dtypes import Bytes
from convert_large.pipeline.numbers.sizes import MIB, Size
from convert_large.pipeline.plan import CHUNK_SIZE
from convert_large.pipeline.storage import StrLocation, checksums, locate
from convert_large.pipeline.storage.extents import SourceFile
from convert_large.stages.loader.checkpoint.architectures import (
    config_to_build,
    refusal,
    safe_settings,
)
from convert_large.stages.loader.checkpoint.folder import CONFIG, Folder
from convert_large.stages.loader.checkpoint.graphs import Built, built
from convert_large.stages.loader.checkpoint.products import read_as_stored
from convert_large.stages.loader.checkpoint.views import Joined, View
from convert_large.stages.loader.stage import Loader

_CHUNK_VALUES, _MOST_HELD = CHUNK_SIZE // 4, 16 * MIB


class Checkpoint(Loader):
    """Stream a Hugging Face checkpoint, a folder or URL, as a float32 model with a KV cache.

    With `standard`, the graph has none of onnxruntime's own operators.
    """

    def __init__(
        self,
        source: StrLocation,
        *,
        name: str = "model",
        standard: bool = False,
        chunk_size: Size = CHUNK_SIZE,
        direct_io: bool = True,
    ) -> None:
        super().__init__(source, name=name, chunk_size=chunk_size, direct_io=direct_io)
        self.folder, self.path, self._standard = locate(source), None, standard
        self.runtime_files: dict[str, Any] = {}
        """Once planned: the JSON files that onnxruntime-genai needs beside the model, by name."""
        self._transposes: set[str] = set()

    def plan(self, plan: Plan) -> None:
        folder = Folder(self.folder)
        config = config_to_build(folder.config)
        request = {
            "safe": safe_settings(config, self.folder, standard=self._standard),
            "config": config,
            "tokenizer_config": folder.optional("tokenizer_config.json"),
            "shapes": {name: tensor.shape for name, tensor in sorted(folder.tensors.items())},
        }
        generation, graph = folder.optional("generation_config.json"), built(request, self.folder)
        views, model = _Views(folder), ModelProto.FromString(graph.graph)
        origins = _origins(graph, views)
        self._transposes = {
            node.name
            for node in model.graph.node
            if node.op_type == "Transpose"
            and len(graph.answer["views"].get(node.input[0], {}).get("shape", ())) == 2
        }
        plan.load(
            model, self.stem, lambda t: origins.get(t.name) if t.place.is_initializer else None
        )
        if stamps := self._adopt(plan, folder.files):
            made = checksums.combine(
                map(
                    checksums.hash_piece,
                    [graph.constants, json.dumps(graph.answer["views"]).encode()],
                )
            )
            self.identity = {"source": CONFIG, "stamps": stamps, "built": made}
        self.runtime_files = _for_genai(graph.answer["files"], generation, self.stem)
        unused = [tensor for name, tensor in folder.tensors.items() if name not in views.used]
        plan.findings += (
            Finding(t.name, "left out", math.prod(t.shape), 0.0, _UNUSED) for t in unused
        )

    def _last_edit(self, plan: Plan) -> None:
        read_as_stored(plan.model.graph, self._transposes)

    def _read(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            if isinstance(origin := chunk.tensor.origin, View):
                origin.read(chunk.start, chunk.values, self._fetch)
            else:
                assert isinstance(origin, _Constant)
                chunk.data[:] = np.frombuffer(
                    origin.data, np.uint8, chunk.nbytes, origin.offset + chunk.byte_start
                )

    def _fetch(self, file: SourceFile, memory: Bytes, offset: int, size: int) -> None:
        with file.open(direct_io=self._direct_io) as opened:
            opened.read_into(memory, offset, size)


_UNUSED = "not being used by the graph"


@dataclass(frozen=True, eq=False)
class _Constant:
    """Values that the library computed, such as a table of rotary angles."""

    data: bytes
    offset: int


class _Views:
    def __init__(self, folder: Folder) -> None:
        self._folder, self.used = folder, set[str]()

    def of(self, name: str, fields: dict[str, Any]) -> View:
        view = self._view(name, fields)
        if view.reach(min(_CHUNK_VALUES, math.prod(view.shape))) > _MOST_HELD:
            raise refusal(
                self._folder.path, f"{name!r} is stored in an order that cannot be streamed"
            )
        return view

    def _view(self, name: str, fields: dict[str, Any]) -> View:
        layout = fields["offset"], tuple(fields["shape"]), tuple(fields["strides"])
        if isinstance(base := fields["base"], str):
            self.used.add(base)
            if not (stored := self._folder.tensors[base]).data_type:
                raise refusal(
                    self._folder.path, f"{base!r} is {stored.kind}, so it is quantized already"
                )
            return View(stored, *layout)
        if "computed" in base:
            raise refusal(
                self._folder.path,
                f"{name!r} is computed with {base['computed']}, which cannot be streamed",
            )
        parts = tuple(self._view(name, part) for part in base["parts"])
        return View(Joined(parts, base["axis"], base["times"], base["plus"]), *layout)


def _origins(graph: Built, views: _Views) -> dict[str, View | _Constant]:
    constants = {n: _Constant(graph.constants, at) for n, at in graph.answer["constants"].items()}
    return {**constants, **{name: views.of(name, v) for name, v in graph.answer["views"].items()}}


def _for_genai(files: dict[str, Any], generation: dict[str, Any], stem: str) -> dict[str, Any]:
    if config := files.get("genai_config.json"):
        about = config["model"]
        about["decoder"]["filename"] = f"{stem}.onnx"
        # A chat model names the token that ends its turn only there.
        about |= {
            k: v
            for k in ("bos_token_id", "eos_token_id", "pad_token_id")
            if (v := generation.get(k)) is not None
        }
    return files
