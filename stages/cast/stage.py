"""The Cast stage."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np

from convert_large.pipeline import Chunk, Plan, SettingsError, Stage, Tensor, dtypes
from convert_large.pipeline.place import Place
from convert_large.pipeline.plan import MAX_READ_SIZE
from convert_large.pipeline.walk import Value
from convert_large.stages.cast.flow import Flow
from convert_large.stages.cast.policy import Policy, Wishes
from convert_large.stages.cast.rewrite import Rewrite
from convert_large.stages.graph.annotations import mend_value_info
from convert_large.stages.graph.editing import body
from convert_large.stages.graph.inlining import inlined
from convert_large.stages.graph.signatures import BFLOAT16, FLOAT16
from convert_large.stages.graph.types import TypedGraph
from convert_large.stages.limits import LARGEST, SMALLEST_NORMAL
from convert_large.stages.narrowing import cast_chunk
from convert_large.stages.patterns import Patterns, place_names
from convert_large.stages.targets import Target, load_target

HALF_TYPES = {"fp16": FLOAT16, "bf16": BFLOAT16}
_OLDEST_OPSET = 7  # Broadcasting, which the added Muls need, began there.


class Cast(Stage):
    """Convert to `dtype`, "fp16" or "bf16". The arguments are the command line's.

    `peaks` holds the largest magnitude that calibration saw in each value.
    """

    concurrency = None
    borrows = True

    def __init__(
        self,
        dtype: str = "fp16",
        *,
        weights_only: bool = False,
        convert_io: bool | str | Iterable[str] = False,
        keep: str | Iterable[str] = (),
        keep_op: str | Iterable[str] = (),
        target: str | os.PathLike[str] | Target = "onnx",
        peaks: Mapping[str, float] | None = None,
    ) -> None:
        if dtype not in HALF_TYPES:
            raise SettingsError(f"--dtype must be {' or '.join(HALF_TYPES)}, not {dtype!r}.")
        if isinstance(convert_io, bool):
            convert_io = "*" if convert_io else ()
        keep_ops = frozenset([keep_op] if isinstance(keep_op, str) else keep_op)
        io, kept = Patterns(convert_io), Patterns(keep)
        self._wishes = Wishes(HALF_TYPES[dtype], weights_only, io, kept, keep_ops, peaks or {})
        self._target = target
        # What the target and the peaks decide is in the planned graph, which the journal covers.
        self.identity = {
            "dtype": dtype,
            "weights_only": weights_only,
            "convert_io": io.texts,
            "keep": kept.texts,
            "keep_op": sorted(keep_ops),
            "target": target.name if isinstance(target, Target) else os.path.basename(target),
            "calibrated": bool(peaks),
        }

    def plan(self, plan: Plan) -> None:
        wishes = self._wishes
        target = self._target if isinstance(self._target, Target) else load_target(self._target)
        graph = TypedGraph(inlined(plan.model, wishes.keep_ops))
        if graph.opsets.get("", _OLDEST_OPSET) < _OLDEST_OPSET:
            raise SettingsError(
                f"--dtype needs opset {_OLDEST_OPSET} or later, not {graph.opsets['']}."
            )
        plan.notices += self._unmatched(graph)
        flow = Flow(graph)
        policy = Policy(flow, wishes, target, partial(self._misfits, plan, graph))
        if policy.refused:
            ops = ", ".join(sorted({step.op for step in policy.refused}))
            plan.notices.append(f"{ops} stays float32, as the target {target.name} requires.")

        def retype(place: Place, data_type: int) -> None:
            plan.retype(place, dtypes.numpy_dtype(data_type))

        rewrite = Rewrite(flow, policy.typing, wishes.half, retype)
        if rewrite.changes_anything():
            rewrite.apply()
            plan.model = graph.model
            if any(body(scope).value_info for scope in graph.order):
                mend_value_info(plan.model)
        else:
            plan.notices.append(
                f"Nothing in this model is left to convert to {self.identity['dtype']}."
            )
        target.check_sizes(plan.model)

    def wants(self, tensor: Tensor) -> bool:
        return False  # Only those that it retypes.

    def treatment(self, tensor: Tensor) -> str:
        return "cast"

    def process(self, chunk: Chunk) -> None:
        for output in chunk.outputs:
            cast_chunk(chunk, output)

    def _misfits(self, plan: Plan, graph: TypedGraph, value: Value) -> bool:
        """Say whether a small constant is too large for the type, or all but vanishes in it."""
        place = graph.places.get(value)
        tensor = plan.tensor_at(place) if place else None
        if tensor is None or tensor.root.nbytes > MAX_READ_SIZE:
            return False
        with np.errstate(invalid="ignore"):
            magnitudes = np.abs(plan.read(tensor).astype(np.float64))
        peak = magnitudes[np.isfinite(magnitudes)].max(initial=0)
        return bool(
            peak > LARGEST[self._wishes.half] or 0 < peak < SMALLEST_NORMAL[self._wishes.half]
        )

    def _unmatched(self, graph: TypedGraph) -> list[str]:
        wishes, main = self._wishes, body(graph.main)
        nodes = [node for scope in graph.walk.scopes for node in scope.nodes]
        names = itertools.chain(
            (name for place, _ in graph.walk.places for name in place_names(place)),
            (name for scope in graph.order for name in scope.definitions),
            (node.proto.name for node in nodes),
        )
        ops = {node.proto.op_type for node in nodes} if wishes.keep_ops else set()
        return [
            *wishes.keep.unmatched("--keep", names),
            *wishes.convert_io.unmatched(
                "--convert-io", (i.name for i in [*main.input, *main.output])
            ),
            *(f"--keep-op {op!r} matches no operator." for op in sorted(wishes.keep_ops - ops)),
        ]
