"""The values that wait between a sweep's steps: in memory while they fit, and then in files."""

from __future__ import annotations

import os
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from convert_large.pipeline.numbers import dtypes
from convert_large.pipeline.numbers.sizes import MIB
from convert_large.pipeline.storage import checksums, disk

IN_MEMORY = 256 * MIB


@dataclass
class Filed:
    """An array in a file."""

    name: str
    batch: int
    file: str
    data_type: int
    shape: list[int]
    hash: str = ""


@dataclass
class _Part:
    value: Any = None
    filed: Filed | None = None


class Held:
    """A value may come in several parts, which are joined along its last axis."""

    def __init__(self, folder: Path, saved: list[Filed]) -> None:
        self._folder, self._saved, self._in_memory = folder, saved, 0
        self._parts: dict[str, dict[int, list[_Part]]] = {}
        for filed in saved:
            self._parts_of(filed.name, filed.batch).append(_Part(filed=filed))

    def add(self, name: str, batch: int, value: Any) -> None:
        if _size(value) and self._in_memory + value.nbytes > IN_MEMORY:
            part = _Part(filed=self._write(name, batch, value))
        else:
            part = _Part(value)
            self._in_memory += _size(value)
        self._parts_of(name, batch).append(part)

    def get(self, name: str, batch: int) -> Any:
        parts = self._parts[name][batch]
        if len(parts) == 1:
            return self._read(parts[0])
        shapes = [part.filed.shape if part.filed else part.value.shape for part in parts]
        whole = np.empty((*shapes[0][:-1], sum(shape[-1] for shape in shapes)), np.float32)
        ends = np.cumsum([shape[-1] for shape in shapes[:-1]])
        for part, place in zip(parts, np.split(whole, ends, -1), strict=True):
            place[...] = self._read(part)
        return whole

    def drop(self, name: str, batch: int) -> None:
        for part in self._parts.setdefault(name, {}).pop(batch, ()):
            self._in_memory -= _size(part.value)
            if part.filed and not part.filed.hash:  # Those with one belong to a checkpoint.
                (self._folder / part.filed.file).unlink()
        if not self._parts[name]:
            del self._parts[name]

    def keep_only(self, names: Container[str]) -> None:
        for name in [name for name in self._parts if name not in names]:
            for batch in list(self._parts[name]):
                self.drop(name, batch)

    def save(self) -> list[Filed] | None:
        """Put all values durably into files, unless one is a sequence or holds strings."""
        parts = [
            (name, batch, part)
            for name, batches in self._parts.items()
            for batch, parts in batches.items()
            for part in parts
        ]
        if not all(part.filed or _is_plain(part.value) for _, _, part in parts):
            return None
        for name, batch, part in parts:
            part.filed = part.filed or self._write(name, batch, part.value)
            if not part.filed.hash:
                part.filed.hash = checksums.hash_file(self._folder / part.filed.file)
                disk.sync_file(self._folder / part.filed.file)
        return [part.filed for _, _, part in parts if part.filed]

    def forget_all_but(self, saved: list[Filed]) -> None:
        """Remove the files of the checkpoint before, now that another stands."""
        for file in {filed.file for filed in self._saved} - {filed.file for filed in saved}:
            (self._folder / file).unlink()
        self._saved = saved

    def _parts_of(self, name: str, batch: int) -> list[_Part]:
        return self._parts.setdefault(name, {}).setdefault(batch, [])

    def _write(self, name: str, batch: int, value: dtypes.Array) -> Filed:
        file = f"value-{os.urandom(8).hex()}"
        (self._folder / file).write_bytes(np.ravel(value).view(np.uint8).data)
        return Filed(name, batch, file, dtypes.data_type_of(value.dtype), list(value.shape))

    def _read(self, part: _Part) -> Any:
        if part.filed is None or part.value is not None:
            return part.value
        dtype = dtypes.value_dtype(part.filed.data_type)
        data = np.fromfile(self._folder / part.filed.file, np.uint8)
        return data.view(dtype).reshape(part.filed.shape)


def _is_plain(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OSU"


def _size(value: Any) -> int:
    return value.nbytes if _is_plain(value) else 0
