"""An observer of a run that notes how large each value gets."""

import math

import numpy as np

from convert_large.pipeline.execution.kernels import widen
from convert_large.pipeline.graph.walk import Node
from convert_large.pipeline.numbers.dtypes import Array


class Peaks(dict[str, float]):
    """The largest finite magnitude in each value, on the inputs that have a certain digest."""

    def __init__(self, inputs: str) -> None:
        self.inputs = inputs

    def __call__(self, node: Node, name: str, value: Array, overflowed: bool) -> None:
        self.note(name, value)

    def note(self, name: str, value: Array) -> None:
        wide = widen(value)
        if not math.isfinite(peak := float(max(wide.max(initial=0), -wide.min(initial=0)))):
            peak = float(np.abs(wide).max(initial=0, where=np.isfinite(wide)))
        self[name] = max(self.get(name, 0), peak)
