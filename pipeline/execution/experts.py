"""What goes into each expert's matrices, inside a fused MoE that a sweep has reached."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from convert_large.pipeline.execution.lazy_model import LazyModel
from convert_large.pipeline.execution.sweep import BAND, Sweep
from convert_large.pipeline.graph.sites import EXPERT_SLOTS, Site
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.pipeline.storage.checksums import cut

_LAST_LAYER = EXPERT_SLOTS[1]


class Experts:
    def __init__(self, model: LazyModel, sweep: Sweep, site: Site) -> None:
        self._model, self._sweep, self._site, self._node = model, sweep, site, site.node
        self._shape = model.graph.shapes[site.weight]
        self._k = self._node.attribute("k", 1)

    def inputs(self, expert: int) -> list[Array]:
        """Return, for each batch, the rows that the site's matrix of one expert multiplies."""
        routed = []
        for rows, scores in zip(*map(self._sweep.rows, self._node.inputs[:2]), strict=True):
            chosen = np.argsort(-scores, axis=1, kind="stable")[:, : self._k]
            routed.append(rows[(chosen == expert).any(1)])
        return self._hidden(routed, expert) if self._site.operand.slot == _LAST_LAYER else routed

    def bands(self, expert: int) -> Iterator[tuple[int, Array]]:
        """Yield one expert's matrix as a sweep would, counting the outputs of all."""
        _, outer, inner = self._shape
        place = self._model.graph.constants[self._site.weight]
        for span in cut(range(expert * outer, (expert + 1) * outer), max(BAND // 4 // inner, 1)):
            (values,) = self._model.sample([(place, range(span.start * inner, span.stop * inner))])
            yield span.start, values.reshape(-1, inner).T

    def _hidden(self, routed: list[Array], expert: int) -> list[Array]:
        """Have the operator itself apply its activation: its last layer only picks features."""
        _, outer, inner = self._shape
        if not len(rows := np.concatenate(routed)):
            return [np.empty((0, inner), np.float32)]
        # Copies of the expert share each row out evenly, and so act as one.
        inputs: list[Array | None] = [rows, np.zeros((len(rows), self._k), np.float32)]
        inputs += [self._own(slot, expert) for slot in range(2, len(self._node.inputs))]
        hidden = np.empty((len(rows), inner), np.float32)
        for span in cut(range(inner), outer):
            picker = np.eye(outer, inner, span.start, np.float32)
            inputs[_LAST_LAYER] = np.tile(picker, (self._k, 1, 1))
            picked = self._sweep.run_alone(self._node, inputs)
            hidden[:, span.start : span.stop] = picked[:, : len(span)]
        return [hidden]

    def _own(self, slot: int, expert: int) -> Array | None:
        graph, values_at = self._model.graph, {o.slot: o.value for o in self._site.step.inputs}
        if (value := values_at.get(slot)) is None or slot == _LAST_LAYER:
            return None
        size = math.prod(shape := graph.shapes[value][1:])
        (values,) = self._model.sample(
            [(graph.constants[value], range(expert * size, (expert + 1) * size))]
        )
        return np.repeat(values.reshape(1, *shape) * (slot != _LAST_LAYER + 1), self._k, 0)
