"""One calibration: a sweep through the source, which notes its peaks and rounds its matrices."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable
from functools import partial

from convert_large.jobs.calibrate.budget import Budget, Cost
from convert_large.jobs.calibrate.workspace import Checkpoint, Workspace
from convert_large.pipeline import Advanced, Ended, Started
from convert_large.pipeline.execution.held import Held
from convert_large.pipeline.execution.lazy_model import LazyModel
from convert_large.pipeline.execution.peaks import Peaks
from convert_large.pipeline.execution.route import Leg, Route
from convert_large.pipeline.execution.samples import Samples
from convert_large.pipeline.execution.sweep import Sweep
from convert_large.pipeline.graph.anatomy import Anatomy
from convert_large.pipeline.graph.flow import Flow
from convert_large.pipeline.graph.sites import find_sites
from convert_large.pipeline.storage.checksums import hash_piece
from convert_large.stages.quantize import Quantize
from convert_large.stages.quantize.calibration.matrices import Matrices

LABEL = "calibration"
CHECKPOINT_SECONDS, _LONGEST_LAYER = 2.0, 4
_VERSION = 1
"""Raised whenever the arithmetic changes, so that unfinished work starts over."""


class Work:
    def __init__(
        self, model: LazyModel, samples: Samples, quantize: Quantize | None, half: int | None
    ) -> None:
        """`half` is the type that the model is to compute in, for which its peaks are needed."""
        self._model, self._samples, self._half = model, samples, half
        self.matrices = matrices = Matrices(model, samples)
        graph, choice = model.graph, quantize and quantize._choose(model, model.graph)
        sites = choice.sites if choice else find_sites(Anatomy(Flow(graph)))
        route = partial(Route, graph, sites, samples.batches)
        if choice:
            matrices.choose(choice, route((), to_the_end=True), half)
        self._route = route(matrices.judged.keys(), to_the_end=half is not None)
        self.budget = Budget(graph, self._route, samples, matrices.rounded)

    def key(self, source: object) -> str:
        facts = _VERSION, source, self._samples.digest, self._half, self.matrices.identity
        return hash_piece(json.dumps([*facts, len(self._route.legs)]).encode()) if source else ""

    def run(self, workspace: Workspace, state: Checkpoint, emit: Callable[..., None]) -> None:
        """Go on from the `state`, and bring it to the end."""
        legs, costs = self._route.legs, self.budget.costs
        held, peaks = Held(workspace.path, state.values), Peaks("")
        peaks.update(zip(state.peak_names, state.peaks, strict=True))
        if not state.legs_done:
            self._feed(held, peaks)
        meter = _Meter(emit)
        observe = peaks if self._half else lambda *_: None
        sweep = Sweep(
            self._model, self._route, held, len(self._samples.batches), observe, meter.spend
        )
        done = sum(costs[leg].total for leg in legs[: state.legs_done])
        emit(Started(LABEL, sum(cost.total for cost in costs.values()), done, unit="operation"))
        saved_at, since = time.monotonic(), 0
        for number, leg in list(enumerate(legs, 1))[state.legs_done :]:
            meter.begin(costs[leg], self.matrices.name(leg.sites[0]) if leg.sites else "")
            state.matrices += self.matrices.take(leg, sweep, workspace.path)
            meter.spend(math.inf)
            since += bool(leg.sites or leg.experts)
            is_cheap = self._narrows(leg) or since >= _LONGEST_LAYER
            is_due = is_cheap and time.monotonic() - saved_at >= CHECKPOINT_SECONDS
            if (is_due or number == len(legs)) and (values := held.save()) is not None:
                state.legs_done, state.values = number, values
                state.peak_names, state.peaks = list(peaks), list(peaks.values())
                workspace.save(state)
                held.forget_all_but(values)
                saved_at, since = time.monotonic(), 0
        emit(Ended(LABEL))

    def _feed(self, held: Held, peaks: Peaks) -> None:
        for number, batch in enumerate(self._samples.batches):
            for name, array in batch.items():
                if name in self._route.needed:
                    held.add(name, number, array)
                if array.dtype.kind == "f" and self._half:
                    peaks.note(name, array)

    def _narrows(self, leg: Leg) -> bool:
        """After a layer's last product, the fewest values are waiting."""
        shapes = [(self._model.graph.shapes[site.weight], site.axis) for site in leg.sites]
        return any(sum(s[1 - a] for s, a in shapes) <= shape[axis] for shape, axis in shapes)


class _Meter:
    """Reports each leg's progress, up to exactly what was planned for it."""

    def __init__(self, emit: Callable[..., None]) -> None:
        self._emit, self._left, self._scale, self._name = emit, 0, 1.0, ""

    def begin(self, cost: Cost, name: str) -> None:
        self._left, self._name = cost.total, name or self._name
        self._scale = max(cost.total, 1) / max(cost.products, 1)

    def spend(self, operations: float) -> None:
        self._left -= (step := int(min(operations * self._scale, self._left)))
        self._emit(*[Advanced(LABEL, step, self._name, None)] * bool(step))
