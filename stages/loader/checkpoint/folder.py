"""A checkpoint's folder: its config, and the tensors in its shards."""

from __future__ import annotations

from contextlib import suppress
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from convert_large.pipeline import ModelError
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.storage import Location, is_file
from convert_large.pipeline.storage.boundary import Boundary
from convert_large.pipeline.storage.extents import SourceFile
from convert_large.stages.loader.checkpoint.header import LARGEST_HEADER, json_object, read_header
from convert_large.stages.loader.checkpoint.views import Stored

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_MOST_SHARDS, _MOST_TENSORS = 10_000, 1_000_000  # The largest have some hundreds, and 140,000.


def holds_checkpoint(folder: Location) -> bool:
    """Also if its weights are pickled, so that the user is told so."""
    with suppress(OSError):  # Loading it as a model will say why it cannot be read.
        return is_file(folder / CONFIG) and any(
            is_file(folder / name) for name in (WEIGHTS, INDEX, *_PICKLES)
        )
    return False


class Folder:
    def __init__(self, path: Location) -> None:
        self.path, self.files = path, list[SourceFile]()
        # The config shows which of the Hub's caches the folder belongs to, once it has parsed.
        self.boundary = Boundary(path, [path / CONFIG])
        self.config = self._json(CONFIG)
        self.tensors: dict[str, Stored] = {}
        with os_errors_as(ModelError, "read", path):
            places = self._places()
        for shard in sorted(set(places.values())) or [WEIGHTS]:
            for name, tensor in read_header(self._open(shard)).items():
                # Some shards repeat a tied weight, or keep a stale one. The index decides.
                if places.get(name, shard) == shard:
                    self.tensors.setdefault(name, tensor)
            if len(self.tensors) > _MOST_TENSORS:
                raise ModelError(f"{path} has more than {_MOST_TENSORS:,} tensors.")
        for name in sorted(places.keys() - self.tensors.keys()):
            raise ModelError(f"{path / places[name]} lacks {name!r}, which {INDEX} puts there.")

    def optional(self, name: str) -> dict[str, Any]:
        with os_errors_as(ModelError, "read", self.path / name):
            return self._json(name) if is_file(self.path / name) else {}

    def _places(self) -> dict[str, str]:
        """Return each tensor's shard, or nothing for a single file, which transformers prefers."""
        if is_file(self.path / WEIGHTS):
            return {}
        if not is_file(self.path / INDEX):
            if any(is_file(self.path / name) for name in _PICKLES):
                raise ModelError(
                    f"{self.path} has its weights in pickle files, which can run code as they "
                    "load. If you trust them, save the model again as safetensors."
                )
            raise ModelError(f"{self.path} has neither {WEIGHTS} nor {INDEX}.")
        places = self._json(INDEX).get("weight_map")
        if not places or not isinstance(places, dict) or {*map(type, places.values())} != {str}:
            raise ModelError(f"{self.path / INDEX} has no weight_map of tensors to files.")
        if len(set(places.values())) > _MOST_SHARDS:
            raise ModelError(f"{self.path / INDEX} names more than {_MOST_SHARDS:,} files.")
        return places

    def _json(self, name: str) -> dict[str, Any]:
        file = self._open(name)
        if file.stamp.size > LARGEST_HEADER:
            raise ModelError(f"{file.path} is larger than 100 MB.")
        return json_object(file.read(0, file.stamp.size), file.path)

    def _open(self, name: str) -> SourceFile:
        path = self.path / name
        is_plain = (
            name.isprintable()
            and "://" not in name
            and not any(
                kind.anchor or ".." in kind.parts
                for kind in (PurePosixPath(name), PureWindowsPath(name))
            )
        )
        with os_errors_as(ModelError, "read", path):
            if not is_plain or path not in self.boundary:
                raise ModelError(
                    f"{name!r} leads outside {self.path}. That could copy a private file into "
                    "the output, so put the file itself there."
                )
        try:
            self.files.append(SourceFile(path))
        except ModelError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                raise ModelError(
                    f"{path} is missing. The download is probably incomplete."
                ) from None
            raise
        return self.files[-1]
