"""Clip: bring float32 values into the range of FP16."""

from collections.abc import Iterable

import numpy as np
from onnx import TensorProto

from convert_large.pipeline import Chunk, Plan, Stage, Tensor
from convert_large.stages.limits import FP16_MAX, beyond, largest
from convert_large.stages.patterns import Patterns, place_names


class Clip(Stage):
    """Turn finite float32 values beyond ±65504 into ±65504, except in formula constants."""

    concurrency = None
    borrows = True
    takes_turns = True
    reports_changes = True
    edits_graph = False

    def __init__(self, keep: str | Iterable[str] = ()) -> None:
        self._keep = Patterns(keep)
        self.identity = {"keep": self._keep.texts}

    def plan(self, plan: Plan) -> None:
        names = (name for tensor in plan.tensors for name in place_names(tensor.place))
        plan.notices += self._keep.unmatched("--keep", names)

    def wants(self, tensor: Tensor) -> bool:
        return tensor.data_type == TensorProto.FLOAT

    def treatment(self, tensor: Tensor) -> str:
        return "leave" if self._reason_to_leave(tensor) else "clip"

    def process(self, chunk: Chunk) -> None:
        if not self.wants(chunk.tensor):
            return
        values = chunk.values
        for where in beyond(values, FP16_MAX):
            reason = self._reason_to_leave(chunk.tensor)
            action = "left alone" if reason else "clipped"
            chunk.report(action, where.size, largest(values[where]), reason=reason)
            if not reason:
                values[where] = np.copysign(FP16_MAX, values[where])

    def _reason_to_leave(self, tensor: Tensor) -> str:
        return "--keep" if self._keep.match_place(tensor.place) else tensor.place.formula
