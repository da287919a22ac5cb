"""The Checkpoint stage."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any, cast

from onnx import ModelProto

from convert_large.pipeline import Chunk, Finding, Plan
from convert_large.pipeline.numbers.dtypes import Bytes
from convert_large.pipeline.numbers.sizes import Size
from convert_large.pipeline.plan import CHUNK_SIZE
from convert_large.pipeline.storage import StrLocation, checksums, locate
from convert_large.pipeline.storage.extents import SourceFile
from convert_large.stages.loader.checkpoint.architectures import (
    config_to_build,
    safe_settings,
)
from convert_large.stages.loader.checkpoint.folder import CONFIG, Folder
from convert_large.stages.loader.checkpoint.graphs import built
from convert_large.stages.loader.checkpoint.origins import Origin, Origins
from convert_large.stages.loader.checkpoint.products import read_as_stored
from convert_large.stages.loader.stage import Loader

_UNUSED = "not being used by the graph"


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
        origins, model = Origins(folder, graph), ModelProto.FromString(graph.graph)
        self._transposes = {
            node.name
            for node in model.graph.node
            if node.op_type == "Transpose"
            and len(graph.answer["views"].get(node.input[0], {}).get("shape", ())) == 2
        }
        plan.load(
            model,
            self.stem,
            lambda t: origins.by_name.get(t.name) if t.place.is_initializer else None,
        )
        if stamps := self._adopt(plan, folder.files):
            made = checksums.combine(
                map(
                    checksums.hash_piece,
                    [
                        graph.constants,
                        json.dumps([graph.answer[k] for k in ("views", "waves")]).encode(),
                    ],
                )
            )
            self.identity = {"source": CONFIG, "stamps": stamps, "built": made}
        self.runtime_files = _for_genai(graph.answer["files"], generation, self.stem)
        unused = [tensor for name, tensor in folder.tensors.items() if name not in origins.used]
        plan.findings += (
            Finding(t.name, "left out", math.prod(t.shape), 0.0, _UNUSED) for t in unused
        )

    def _last_edit(self, plan: Plan) -> None:
        read_as_stored(plan.model.graph, self._transposes)

    def _read(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            origin = cast(Origin, chunk.tensor.origin)
            origin.read(chunk.start, chunk.values, self._fetch)

    def _fetch(self, file: SourceFile, memory: Bytes, offset: int, size: int) -> None:
        with file.open(direct_io=self._direct_io) as opened:
            opened.read_into(memory, offset, size)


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
