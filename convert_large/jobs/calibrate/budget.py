"""What a calibration will take: operations, memory and disk, from the graph and the data alone."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from convert_large.pipeline import SettingsError
from convert_large.pipeline.execution.held import IN_MEMORY
from convert_large.pipeline.execution.made_up import token_input
from convert_large.pipeline.execution.route import Leg, Route
from convert_large.pipeline.execution.samples import Samples
from convert_large.pipeline.execution.sweep import BAND
from convert_large.pipeline.graph.sites import Kind, Site
from convert_large.pipeline.graph.types import TypedGraph
from convert_large.pipeline.numbers.sizes import MIB, format_size
from convert_large.stages.quantize.calibration.moments import PANEL, SAMPLE
from convert_large.stages.quantize.scheme import Scheme

_LIBRARIES = 550 * MIB  # With what the allocator holds back, which varies from run to run.
_BANDS_AT_ONCE, _VALUES_AT_ONCE = 5, 5
_EXPERTS_A_TOKEN = 4
_PER_VALUE, _PER_WEIGHT = 3000, 3000
"""The passes over each input value and each weight take as long as so many operations."""
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Cost(NamedTuple):
    products: int
    """The operations in matrix products."""
    total: int
    """With as many more as take the time of all else."""


class Budget:
    def __init__(
        self,
        graph: TypedGraph,
        route: Route,
        samples: Samples,
        schemes: Mapping[Site, Sequence[Scheme]],
    ) -> None:
        """`schemes` are those of the matrices to round."""
        self._graph, self._route, self._schemes = graph, route, schemes
        self._feeds_back = not samples.is_random
        rows = [self._rows_in(batch) for batch in samples.batches]
        self._rows, self._batch_rows = sum(rows), max(rows)
        self.costs = {leg: self._work(leg) for leg in route.legs}
        data = sum(array.nbytes for batch in samples.batches for array in batch.values())
        products = [
            s for leg in route.legs for s in (*leg.sites, *leg.experts) if s.kind is not Kind.TABLE
        ]
        widest = max((self._shape(site)[0] for site in products), default=0)
        results = [
            [
                self._shape(s)[1]
                for s in leg.sites
                if s.node in route.finished and s.kind is Kind.PRODUCT
            ]
            for leg in route.legs
        ]
        widths = [width for some in results for width in some]
        # A Gather of stacked experts copies some whole matrices for each token.
        copied = [
            _EXPERTS_A_TOKEN * math.prod(graph.shapes[s.weight][1:])
            for s in route.all_sites
            if s.kind is Kind.TABLE and len(graph.shapes[s.weight]) > 2
        ]
        batch = (
            4
            * self._batch_rows
            * max([_VALUES_AT_ONCE * widest, *(2 * w for w in widths + copied)])
        )
        waiting = 4 * self._rows * (2 * widest + max(map(sum, results), default=0)) + data
        work = [max(batch + 2 * leg.constant_bytes, self._memory(leg)) for leg in route.legs]
        self.memory = _LIBRARIES + 2 * data + min(waiting, IN_MEMORY) + max(work, default=0)
        largest = max((4 * math.prod(self._shape(site)) for site in products), default=0)
        stored = sum(scheme.nbytes for some in schemes.values() for scheme in some)
        self.disk = math.ceil(1.15 * stored) + 2 * waiting + largest

    def describe(self) -> str:
        seconds = sum(cost.total for cost in self.costs.values()) / _operations_a_second()
        return (
            f"Calibration takes about {timedelta(seconds=math.ceil(seconds))} here, in at most "
            f"{format_size(self.memory)} of memory and {format_size(self.disk)} of disk."
        )

    def check_memory(self) -> None:
        available = psutil.virtual_memory().available + psutil.Process().memory_info().rss
        for path in _CGROUP_LIMITS:  # In a container, psutil reports the host's.
            with suppress(OSError, ValueError):
                available = min(available, int(Path(path).read_text("ascii")))
        if self.memory > available:
            raise SettingsError(
                f"calibrating this model needs {format_size(self.memory)} of memory, but "
                f"{format_size(available)} is available. Free some, or leave out `calibrate`."
            )

    def _shape(self, site: Site) -> tuple[int, int]:
        """Return a matrix's inputs and outputs, or those of one expert."""
        shape = self._graph.shapes[site.weight][-2:]
        return shape[site.axis], shape[1 - site.axis]

    def _rows_in(self, batch: Mapping[str, np.ndarray]) -> int:
        """Tokens or, for other data, as many rows as would hold it in the first product."""
        if (tokens := token_input(self._graph)) and tokens.name in batch:
            return math.prod(batch[tokens.name].shape[:2])
        widths = (self._shape(s)[0] for s in self._route.sites.values() if s.kind is Kind.PRODUCT)
        return max(sum(array.size for array in batch.values()) // next(widths, 1), 1)

    def _work(self, leg: Leg) -> Cost:
        products, passes, rows = 0, len(leg.nodes) * 10**6, self._rows
        for site in (site for site in leg.sites if site.kind is Kind.PRODUCT):
            inner, outer = self._shape(site)
            if site.node in self._route.finished:
                products += 2 * rows * inner * outer
                passes += _PER_VALUE // 4 * rows * outer
            if site in self._schemes:
                products += (inner + PANEL) * inner * outer * self._feeds_back
                passes += (8 * SAMPLE + _PER_WEIGHT) * inner * outer
        studied = [(1, rows, inner)] if (inner := self._studied_width(leg)) else []
        for site in leg.experts:
            (inner, outer), count = self._shape(site), self._graph.shapes[site.weight][0]
            studied.append((count, rows * site.node.attribute("k", 1), inner))
            products += count * (inner + PANEL) * inner * outer
            passes += (count * _PER_WEIGHT + 4 * studied[-1][1]) * inner * outer
        for count, rows, inner in studied:
            products += (rows * (inner + PANEL) + count * inner**2 // 3) * inner * self._feeds_back
            passes += _PER_VALUE * rows * inner
        return Cost(products, products + passes)

    def _memory(self, leg: Leg) -> int:
        if leg.experts:
            inner, k = (
                max(self._shape(s)[0] for s in leg.experts),
                leg.experts[0].node.attribute("k", 1),
            )
            one = sum(4 * math.prod(self._shape(site)) for site in leg.experts)
            return 2 * inner * (inner + PANEL) + 16 * self._rows * inner + (k + 3) * one
        inner, outer = max(map(self._shape, leg.sites), key=math.prod, default=(0, 0))
        band, batch = min(4 * inner * outer, BAND), 4 * self._batch_rows * inner
        if leg.sites and leg.sites[0].kind is Kind.TABLE:
            return 2 * band + 4 * min(self._rows, outer) * inner + batch
        moments = 2 * (width := self._studied_width(leg)) * (width + PANEL) + 16 * SAMPLE * width
        return moments + max(_BANDS_AT_ONCE * band, band + 4 * batch)

    def _studied_width(self, leg: Leg) -> int:
        return next((self._shape(site)[0] for site in leg.sites if site in self._schemes), 0)


def _operations_a_second() -> float:
    matrix, seconds = np.ones((1024, 1024), np.float32), []
    for _ in range(4):
        start = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - start)
    return 0.8 * 2 * 1024**3 / min(seconds)  # Narrow and transposed products are slower.
