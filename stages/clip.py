"""Clip: bring float32 values into the range of FP16."""

from collections.abc import Iterable

import numpy as np
from onnx import TensorProto

from convert_large.pipeline import Chunk, Plan, Stage, Tensor
from convert_large.stages.limits import FP16_MAX, beyond
from convert_large.stages.patterns import Patterns, tensor_names


class Clip(Stage):
    """Turn finite float32 values beyond ±65504 into ±65504, except in formula constants."""

    concurrency = None
    borrows = True
    edits_graph = False

    def __init__(self, keep: str | Iterable[str] = ()) -> None:
        self._keep = Patterns(keep)
        self.identity = {"keep": self._keep.texts}

    def plan(self, plan: Plan) -> None:
        names = (name for tensor in plan.tensors for name in tensor_names(tensor))
        plan.notices += self._keep.unmatched("--keep", names)

    def wants(self, tensor: Tensor) -> bool:
        return tensor.data_type == TensorProto.FLOAT

    def treatment(self, tensor: Tensor) -> str:
        return "leave" if self._reason_to_leave(tensor) else "clip"

    def process(self, chunk: Chunk) -> None:
        if not self.wants(chunk.tensor):
            return
        for block, outside in beyond(chunk.values, FP16_MAX):
            outliers = block[outside]
            largest = outliers[np.abs(outliers).argmax()]
            reason = self._reason_to_leave(chunk.tensor)
            chunk.report(
                "left alone" if reason else "clipped", outliers.size, largest, reason=reason
            )
            if not reason:
                block[outside] = np.copysign(FP16_MAX, outliers)

    def _reason_to_leave(self, tensor: Tensor) -> str:
        return "--keep" if self._keep.match_tensor(tensor) else tensor.place.formula
