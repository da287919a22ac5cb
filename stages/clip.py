"""Clip: bring masks and stray weights into the range of FP16."""

import math
from collections.abc import Hashable, Iterable
from functools import cache

import numpy as np
from onnx import TensorProto

from convert_large.pipeline import Chunk, Finding, Plan, Stage, Tensor
from convert_large.pipeline.graph.patterns import Patterns, place_names
from convert_large.pipeline.graph.place import Place, Role
from convert_large.pipeline.graph.roles import find_roles
from convert_large.pipeline.numbers.casts import widened
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.pipeline.numbers.limits import FP16_MAX, Float32Array, beyond, largest
from convert_large.pipeline.plan import MAX_READ_SIZE
from convert_large.pipeline.stage import Tuning

_FEWEST_VALUES = 100
_NEAR_THE_LIMIT = FP16_MAX / np.float32(16)
_NO_STRAYS = "weights whose large values are no strays"


class Clip(Stage):
    """Turn finite float32 values beyond ±65504 into ±65504, in masks and as strays in weights.

    With `everything`, only formula constants and those in `keep` are left.
    """

    concurrency = None
    borrows = True
    _tuning = Tuning(takes_turns=True, reports_changes=True, edits_graph=False)

    def __init__(self, keep: str | Iterable[str] = (), *, everything: bool = False) -> None:
        self._keep, self._everything = Patterns(keep), everything
        self.identity = {"keep": self._keep.texts} | ({} if everything else {"by_role": True})

    def plan(self, plan: Plan) -> None:
        names = (name for tensor in plan.tensors for name in place_names(tensor.place))
        plan.notices += self._keep.unmatched("`keep`", names)
        floats = {tensor.place: tensor for tensor in plan.tensors if self.wants(tensor)}
        spared = {place: self._reason_to_leave(tensor) for place, tensor in floats.items()}
        ties: dict[Hashable, list[Place]] = {}
        for place, tensor in floats.items():
            if tensor.stored_at and not spared[place]:
                ties.setdefault(tensor.stored_at, []).append(place)

        @cache
        def large_values(place: Place) -> Array | None:
            if floats[place].root.nbytes > MAX_READ_SIZE:
                return None
            values = widened(plan.read(floats[place]))
            return np.concatenate([values[:0], *(values[at] for at in beyond(values, FP16_MAX))])

        for place, role in find_roles(plan.walk, spared, ties.values(), large_values).items():
            place.role = role

    def wants(self, tensor: Tensor) -> bool:
        return tensor.data_type == TensorProto.FLOAT

    def treatment(self, tensor: Tensor) -> str:
        return "leave" if self._reason_to_leave(tensor) else "clip"

    def process(self, chunk: Chunk) -> None:
        if not self.wants(chunk.tensor):
            return
        values, place, are_strays = chunk.values, chunk.tensor.place, None
        role = place.role or Role("")

        def settle(where: np.ndarray, kind: str, reason: str) -> None:
            if where.size:
                action = "left alone" if reason else "clipped"
                peak = largest(values[where])
                chunk.findings.append(
                    Finding(place.name, action, where.size, peak, reason, role=kind)
                )
                if not reason:
                    values[where] = np.copysign(FP16_MAX, values[where])

        for where in beyond(values, FP16_MAX):
            reason = reason_for_rest = self._reason_to_leave(chunk.tensor)
            if place.role and not (reason or self._everything):
                if are_strays is None:
                    are_strays = role.is_weight and _are_strays(values, chunk.tensor.size, role)
                reason_for_rest = "" if are_strays else _NO_STRAYS if role.is_weight else role.use
            masks = role.masks(values[where])
            settle(where[masks], "mask", reason)
            settle(where[~masks], "weight" if role.is_weight else "", reason_for_rest)

    def _reason_to_leave(self, tensor: Tensor) -> str:
        return "`keep`" if self._keep.match_place(tensor.place) else tensor.place.formula


def _are_strays(values: Float32Array, tensor_size: int, role: Role) -> bool:
    """Say whether a chunk's large values are a few, far from the rest.

    More of them, or a whole row or column, are the layer's scale or that of one feature.
    """
    # A tensor's last chunk may be very short.
    allowed = min(math.sqrt(max(values.size, _FEWEST_VALUES)) / 4, values.size / 2)
    for where in beyond(values, _NEAR_THE_LIMIT):
        allowed -= where.size - np.count_nonzero(role.masks(values[where]))
        if allowed < 0:
            return False
    return tensor_size >= _FEWEST_VALUES
