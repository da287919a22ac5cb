"""What a product's inputs are like: how large each is, and how they vary together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from convert_large.pipeline.execution.sweep import Spent
from convert_large.pipeline.graph.signatures import BFLOAT16
from convert_large.pipeline.numbers.casts import rounded_to
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.pipeline.storage.checksums import cut

PANEL, SAMPLE = 512, 256
_SAMPLE_SHARE = 16
_DAMPING, _PRIOR_ROWS, _PRIOR_EXAMPLES = 0.01, 4, 16
_LEAST_DOUBT, _ROWS_PER_INPUT = 0.2, 4
_EVENING = 0.15


class Feedback(NamedTuple):
    order: Array
    """The inputs by rising importance, with each block's together. The last is rounded first."""
    panels: list[Array]
    """How much of each one's error those before it make up for: the lower half of a Cholesky
    factor with a unit diagonal, as panels of columns."""
    costs: Array
    """What is left of the cost of each one's squared error."""


class Moments:
    """With few rows it tends to equal, unrelated inputs, for which plain rounding is the best."""

    def __init__(
        self, batches: Callable[[], Iterable[Array]], width: int, spent: Spent, examples: float
    ) -> None:
        self._batches, self.spent = batches, spent
        with np.errstate(all="ignore"):
            self._lengths = [np.sqrt(np.einsum("ij,ij->i", rows, rows)) for rows in batches()]
        usable = np.concatenate([some[np.isfinite(some) & (some > 0)] for some in self._lengths])
        self._unit = usable.max(initial=1e-30)  # So that no sum overflows.
        self._stride, self.count = max(usable.size // SAMPLE, _SAMPLE_SHARE), 0
        self._stride |= 1  # Or it would meet the same positions in each sequence.
        squares, sample = np.zeros(width), [np.empty((0, width), np.float32)]
        for studied, set_aside in self._rows():
            squares += np.einsum("ij,ij->j", studied, studied)
            sample.append(set_aside)
            self.count += len(studied)
        self.sample = np.concatenate(sample)
        """Rows that the statistics do not know, on which to judge the result."""
        squares = squares / max(self.count, 1) if squares.any() else np.ones(width)
        usual = np.median(squares[squares > 0])  # A few features outweigh all others in the mean.
        # One picture's rows are alike, so a feature that a few leave idle may matter in the next.
        damping = np.clip(_PRIOR_EXAMPLES / examples, _DAMPING, 1)
        self.squares = squares + usual * (damping + _PRIOR_ROWS / max(self.count, 1))

    def factors(self) -> Array:
        """Return what to multiply the inputs by, so that the large ones get finer weights.

        None is above 1, so nothing can overflow, and each is exact in every float type.
        """
        factors = (self.squares.min() / self.squares) ** _EVENING
        return rounded_to(factors.astype(np.float32), BFLOAT16)

    def feedback(self, factors: Array, block: int) -> Feedback:
        """Factorise the second moments of the inputs, once those have their `factors`."""
        sizes, blocks = np.sqrt(self.squares) * factors, np.arange(len(factors)) // block
        ranks = np.bincount(blocks, sizes**2)
        ranks[-1] += np.inf if len(blocks) % block else 0  # So that no block lies in two panels.
        order = np.lexsort([sizes, blocks, ranks[blocks]])
        panels = self._correlations(order)
        for number, panel in enumerate(panels):
            width = panel.shape[1]
            for earlier in panels[:number]:
                below = earlier[-len(panel) :]
                panel -= below @ below[:width].T
                self.spent(2 * below.size * width)
            corner = np.linalg.cholesky(panel[:width].astype(np.float64))
            panel[width:] = panel[width:] @ np.linalg.inv(corner).T.astype(np.float32)
            panel[:width] = corner
        sizes, pivots = (sizes[order] / sizes.max()).astype(np.float32), []
        for panel in panels:
            panel *= sizes[-len(panel) :, None]
            pivots.append(panel.diagonal().copy())
            panel /= pivots[-1]
        return Feedback(order, panels, np.concatenate(pivots) ** 2)

    def _correlations(self, order: Array) -> list[Array]:
        width, count = len(order), max(self.count, 1)
        spans = list(cut(range(width), PANEL))
        panels = [np.zeros((width - span.start, len(span)), np.float32) for span in spans]
        # Chance makes up correlations, the more so the fewer rows there are for each input.
        trust = (1 - _LEAST_DOUBT) * count / (count + width / _ROWS_PER_INPUT)
        units = np.sqrt(trust / count / self.squares[order]).astype(np.float32)
        for rows, _ in self._rows():
            rows = np.take(rows, order, axis=1)
            rows *= units
            for span, panel in zip(spans, panels, strict=True):
                panel += rows[:, span.start :].T @ rows[:, span.start : span.stop]
                self.spent(2 * len(rows) * panel.size)
        for panel in panels:
            np.fill_diagonal(panel, 1)
        return panels

    def _rows(self) -> Iterator[tuple[Array, Array]]:
        """Yield each batch's rows to study, and those to set aside."""
        seen = 0
        for rows, lengths in zip(self._batches(), self._lengths, strict=True):
            usable = np.flatnonzero(np.isfinite(lengths) & (lengths > 0))
            aside = (np.arange(len(usable)) + seen) % self._stride == self._stride // 2
            seen += len(usable)
            studied, set_aside = rows[usable[~aside]], rows[usable[aside]]
            studied /= self._unit
            set_aside /= self._unit
            self.spent(0)
            yield studied, set_aside
