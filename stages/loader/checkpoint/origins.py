"""Where each initializer of a built graph gets its values from."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from convert_large.pipeline.numbers.dtypes import Array
from convert_large.pipeline.numbers.sizes import MIB
from convert_large.pipeline.plan import CHUNK_SIZE
from convert_large.stages.loader.checkpoint.architectures import refusal
from convert_large.stages.loader.checkpoint.folder import Folder
from convert_large.stages.loader.checkpoint.graphs import Built
from convert_large.stages.loader.checkpoint.views import Fetch, Joined, View, rows_of

_MOST_HELD = 16 * MIB  # Values, to read one chunk.


@dataclass(frozen=True, eq=False)
class Computed:
    """Values that the library worked out."""

    data: bytes
    offset: int

    def read(self, start: int, out: Array, fetch: Fetch) -> None:
        out[:] = np.frombuffer(self.data, out.dtype, out.size, self.offset + start * out.itemsize)


@dataclass(frozen=True, eq=False)
class Waves:
    """A table of rotary angles' cosines or sines, with a row for each position."""

    wave: str
    rates: list[float]
    scale: float

    def read(self, start: int, out: Array, fetch: Fetch) -> None:
        rows, skipped = rows_of((0, len(self.rates)), start, out.size)
        positions = np.arange(rows.start, rows.stop, dtype=np.float32)
        angles = np.outer(positions, np.array(self.rates, np.float32)).reshape(-1)
        (np.cos if self.wave == "cos" else np.sin)(angles[skipped : skipped + out.size], out=out)
        out *= np.float32(self.scale)


Origin = View | Computed | Waves


class Origins:
    def __init__(self, folder: Folder, graph: Built) -> None:
        self._folder, answer = folder, graph.answer
        self.used: set[str] = set()
        """The names of the checkpoint's tensors that are read."""
        self.by_name: dict[str, Origin] = {
            **{name: Computed(graph.constants, at) for name, at in answer["constants"].items()},
            **{name: Waves(**fields) for name, fields in answer["waves"].items()},
            **{name: self._streamable(name, fields) for name, fields in answer["views"].items()},
        }

    def _streamable(self, name: str, fields: dict[str, Any]) -> View:
        view = self._view(name, fields)
        if view.reach(min(CHUNK_SIZE // 4, math.prod(view.shape))) > _MOST_HELD:
            raise refusal(self._folder.path, f"{name!r} lies in an order that cannot be streamed")
        return view

    def _view(self, name: str, fields: dict[str, Any]) -> View:
        path, base = self._folder.path, fields["base"]
        layout = fields["offset"], tuple(fields["shape"]), tuple(fields["strides"])
        if isinstance(base, str):
            self.used.add(base)
            if not (stored := self._folder.tensors[base]).data_type:
                raise refusal(path, f"{base!r} is {stored.kind}, so it is quantized already")
            return View(stored, *layout)
        if how := base.get("computed"):
            raise refusal(path, f"{name!r} is computed with {how}, which cannot be streamed")
        parts = tuple(self._view(name, part) for part in base["parts"])
        return View(Joined(parts, base["axis"], base["times"], base["plus"]), *layout)
