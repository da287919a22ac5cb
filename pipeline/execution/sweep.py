"""Run many batches through a model, a layer at a time, so that each weight is read once.

Memory holds one batch and one band of one matrix, however deep the model and long the data.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from convert_large.pipeline.errors import ModelError
from convert_large.pipeline.execution.held import Held
from convert_large.pipeline.execution.interpreter import (
    Execution,
    Observer,
    Values,
    blaming,
    describe,
)
from convert_large.pipeline.execution.kernels import widen
from convert_large.pipeline.execution.lazy_model import LazyModel
from convert_large.pipeline.execution.route import Leg, Route, input_of, result_of
from convert_large.pipeline.graph.sites import Kind, Site
from convert_large.pipeline.graph.walk import Node
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.pipeline.numbers.sizes import MIB
from convert_large.pipeline.storage.checksums import cut

BAND = 128 * MIB

OnBand = Callable[[Site, int, Array], None]
"""Gets some columns of a product's matrix, as `[inputs, outputs]`, and the index of the first."""
Spent = Callable[[float], None]
"""Is told of each so many operations, and may raise to stop the work."""


class Sweep:
    def __init__(
        self,
        model: LazyModel,
        route: Route,
        held: Held,
        batches: int,
        observe: Observer,
        spent: Spent,
    ) -> None:
        self._model, self._route, self._held, self.spent = model, route, held, spent
        self._batches = range(batches)
        self._execution = Execution(model, observe, lambda node: spent(0))

    def inputs(self, site: Site) -> Iterator[Array]:
        """Yield each batch's input to a product, as rows."""
        for batch in self._batches:
            values = self._input(site, batch)
            yield values.reshape(-1, values.shape[-1])

    def rows(self, name: str) -> Iterator[Array]:
        for batch in self._batches:
            values = widen(self._held.get(name, batch))
            yield values.reshape(-1, values.shape[-1])

    def run_alone(self, node: Node, inputs: list[Any]) -> Any:
        """Return a node's first result for other inputs than its own."""
        self.spent(0)
        with blaming(node):
            return self._execution.kernels.run(node, inputs, [None] * len(inputs), [None])[0]

    def take(self, leg: Leg, on_band: OnBand) -> None:
        for site in leg.sites:
            if site.kind is Kind.TABLE:
                self._look_up(site)
            else:
                self._multiply(site, on_band)
        self._execution.constant = cache(self._model.constant)
        for batch in self._batches if leg.nodes else ():
            self._run(leg, batch)
        self._execution.constant = self._model.constant
        self._held.keep_only(leg.needed_after)

    def _input(self, site: Site, batch: int) -> Array:
        values = widen(self._held.get(input_of(site), batch))
        values = values.T if site.node.attribute("transA", 0) else values
        if values.shape[-1:] != ((inner := self._model.graph.shapes[site.weight][site.axis]),):
            raise ModelError(f"{describe(site.node)} needs {inner} inputs, not {values.shape}.")
        return np.asarray(values, np.float32)

    def _multiply(self, site: Site, on_band: OnBand) -> None:
        for first, band in self._bands(site):
            on_band(site, first, band)
            for batch in self._batches if site.node in self._route.finished else ():
                values = self._input(site, batch)
                with np.errstate(all="ignore"):
                    result = values.reshape(-1, len(band)) @ band
                self._held.add(
                    result_of(site), batch, result.reshape(*values.shape[:-1], band.shape[1])
                )
                self.spent(2 * result.size * len(band))

    def _look_up(self, site: Site) -> None:
        shape = self._model.graph.shapes[site.weight]
        count, indices = (
            shape[1 - site.axis],
            [self._held.get(input_of(site), b) for b in self._batches],
        )
        if wrong := [i for some in indices for i in some[(some < -count) | (some >= count)][:1]]:
            raise ModelError(
                f"{describe(site.node)} has {count:,} rows, but gets the index {wrong[0]:,}."
            )
        wanted = np.unique(np.concatenate([np.ravel(some) % count for some in indices]))
        rows = np.empty((len(wanted), shape[site.axis]), np.float32)
        for start, part in self._rows(site):
            if site.axis:
                here = slice(*np.searchsorted(wanted, [start, start + len(part)]))
                rows[here] = part[wanted[here] - start]
            else:
                rows[:, start : start + len(part)] = part[:, wanted].T
        for batch, some in enumerate(indices):
            self._held.add(result_of(site), batch, rows[np.searchsorted(wanted, some % count)])

    def _rows(self, site: Site) -> Iterator[tuple[int, Array]]:
        """Yield a matrix as it is stored, some rows at a time."""
        graph = self._model.graph
        rows, columns = graph.shapes[site.weight]
        for span in cut(range(rows), max(BAND // 4 // columns, 1)):
            values = range(span.start * columns, span.stop * columns)
            self.spent(0)
            (part,) = self._model.sample([(graph.constants[site.weight], values)])
            yield span.start, part.reshape(-1, columns)

    def _bands(self, site: Site) -> Iterator[tuple[int, Array]]:
        inner, outer = self._model.graph.shapes[site.weight]
        if site.axis or 4 * inner * outer <= BAND:
            yield from ((first, part.T if site.axis else part) for first, part in self._rows(site))
            return
        # Each band needs every row, so the rows are dealt out first.
        spans = list(cut(range(outer), max(BAND // 4 // inner, 1)))
        for _, part in self._rows(site):
            for number, span in enumerate(spans):
                self._held.add("", number, part[:, span.start : span.stop].flatten())
        del part
        for number, span in enumerate(spans):
            band = self._held.get("", number).reshape(inner, -1)
            self._held.drop("", number)
            yield span.start, band

    def _run(self, leg: Leg, batch: int) -> None:
        values: Values = ChainMap({}, {})
        last = {name: node for node in leg.nodes for name in self._route.reads(node)}
        made: set[str] = set()
        for node in leg.nodes:
            self.spent(0)
            for name in (names := set(self._route.reads(node))) - values.keys():
                values[name] = self._held.get(name, batch)
                if name not in leg.needed_after:
                    self._held.drop(name, batch)
            self._run_node(node, values)
            made.update(node.outputs)
            for name in (names | set(node.outputs)) - leg.needed_after:
                if last.get(name, node) is node:
                    values.pop(name, None)
        for name in sorted(made & leg.needed_after):
            self._held.drop(name, batch)  # A branch may use the names of its If's results.
            self._held.add(name, batch, values.pop(name))

    def _run_node(self, node: Node, values: Values) -> None:
        def fetch(name: str) -> Any:
            return self._execution.fetch(branch or node.scope, name, values)

        if branch := self._route.branches.get(node):
            values.update(zip(node.outputs, list(map(fetch, branch.outputs)), strict=False))
        elif site := self._route.sites.get(node):
            result = values[result_of(site)]
            if (alpha := node.attribute("alpha", 1.0)) != 1:
                result = result * np.float32(alpha)
            for bias in filter(None, node.inputs[2:]):
                result = result + np.float32(node.attribute("beta", 1.0)) * widen(fetch(bias))
            values[node.outputs[0]] = self._execution.store(node, node.outputs[0], result, None)
        else:
            self._execution.run_node(node, values)
