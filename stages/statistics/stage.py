"""The Statistics stage."""

from __future__ import annotations

import threading
from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from convert_large.pipeline import Chunk, Plan, Sink, Tensor
from convert_large.pipeline.numbers import dtypes
from convert_large.pipeline.numbers.casts import widened
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.pipeline.numbers.sizes import MIB
from convert_large.pipeline.stage import Tuning
from convert_large.stages.statistics.concerns import concern
from convert_large.stages.statistics.measures import Figures, measure, merge
from convert_large.stages.statistics.pictures import Painter, Picture, Sketch

_BLOCK = 2**19  # Stays in cache for all its passes.


class Statistics(Sink):
    """Fills `figures` and, for that many of the most suspicious weights, `pictures`."""

    concurrency = None
    borrows = True
    _tuning = Tuning(takes_turns=True, scratch=12 * MIB)

    def __init__(self, pictures: int = 0) -> None:
        self._wanted_pictures = pictures
        self._lock = threading.Lock()
        self.figures: dict[Tensor, Figures] = {}
        self.pictures: dict[Tensor, Picture] = {}
        self._blocks: dict[Tensor, dict[int, tuple[Figures, Sketch | None]]] = {}
        self._values_left: dict[Tensor, int] = {}

    def plan(self, plan: Plan) -> None:
        plan.merge_ties(self.wants)
        self.figures, self.pictures, self._blocks = {}, {}, {}
        self._values_left = {tensor: tensor.size for tensor in plan.tensors}

    def wants(self, tensor: Tensor) -> bool:
        return tensor.dtype.kind != "c"

    def process(self, chunk: Chunk) -> None:
        tensor = chunk.tensor
        painter = Painter(tensor.shape) if self._wanted_pictures and tensor.is_weight else None
        is_float = (
            "FLOAT" in TensorProto.DataType.Name(tensor.data_type) or tensor.dtype.kind == "f"
        )
        with np.errstate(all="ignore"):
            blocks = {
                start: (
                    measure(values, is_float=is_float),
                    painter and painter.sketch(values, start),
                )
                for start, values in _blocks(chunk)
            }
            with self._lock:
                self._blocks.setdefault(tensor, {}).update(blocks)  # type: ignore[arg-type]
                self._values_left[tensor] -= chunk.stop - chunk.start
                if not self._values_left[tensor]:
                    self._conclude(tensor, painter)

    def _conclude(self, tensor: Tensor, painter: Painter | None) -> None:
        # In order, so that the sums do not depend on timing.
        blocks = [block for _, block in sorted(self._blocks.pop(tensor).items())]
        figures = merge(figures for figures, _ in blocks)
        self.figures.update(dict.fromkeys((tensor, *tensor.ties), figures))
        if painter:
            self.pictures[tensor] = painter.finish([sketch for _, sketch in blocks if sketch])
            ranked = sorted(self.pictures, key=self._rank, reverse=True)
            self.pictures = {t: self.pictures[t] for t in ranked[: self._wanted_pictures]}

    def _rank(self, tensor: Tensor) -> tuple[tuple[float, ...], str]:
        return concern(tensor, self.figures[tensor])[0], tensor.name


def _blocks(chunk: Chunk) -> Iterator[tuple[int, Array]]:
    """Yield a chunk's values in the narrowest of float32 and float64 that holds them."""
    data_type = chunk.tensor.data_type
    for start in range(0, chunk.stop - chunk.start, _BLOCK):
        count = min(_BLOCK, chunk.stop - chunk.start - start)
        data = chunk.data[dtypes.byte_count(data_type, start) :][
            : dtypes.byte_count(data_type, count)
        ]
        values = dtypes.unpack(data, data_type, (count,))
        is_wide = values.dtype.itemsize > 2 and values.dtype != np.float32
        yield chunk.start + start, values.astype(np.float64) if is_wide else widened(values)
