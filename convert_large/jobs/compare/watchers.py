"""Observers of a run, which find where a converted model first goes wrong."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache

import numpy as np

from convert_large.pipeline.execution.interpreter import describe
from convert_large.pipeline.graph.walk import Node
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.pipeline.numbers.limits import FP16_MAX

# Keeping all of the source's values would take more memory than its weights.
_SAMPLE, _ITERATIONS = 1021, 8
_DIVERGED = 0.1


class SourceValues:
    def __init__(self) -> None:
        self.samples: dict[tuple[str, int], tuple[tuple[int, ...], Array]] = {}
        self.non_finite: set[str] = set()
        self._seen: Counter[str] = Counter()

    def __call__(self, node: Node, name: str, value: Array, overflowed: bool) -> None:
        self._seen[name] += 1
        if self._seen[name] <= _ITERATIONS:
            self.samples[name, self._seen[name]] = value.shape, _sample(value)
        if not _is_finite(value):
            self.non_finite.add(name)


class FirstFaults:
    """Matches values by name, so nodes that only the converted model has can only overflow."""

    def __init__(self, source: SourceValues) -> None:
        self._source = source
        self._seen: Counter[str] = Counter()
        self.overflow: str | None = None
        self.divergence: str | None = None

    def __call__(self, node: Node, name: str, value: Array, overflowed: bool) -> None:
        self._seen[name] += 1
        was_finite = (name, 1) in self._source.samples and name not in self._source.non_finite
        if not self.overflow and (overflowed or (was_finite and not _is_finite(value))):
            self.overflow = describe(node)
        known = self._source.samples.get((name, self._seen[name]))
        if known and not self.divergence and _differ(known, value):
            self.divergence = describe(node)


def _differ(known: tuple[tuple[int, ...], Array], value: Array) -> bool:
    if known[0] != value.shape:
        return True
    with np.errstate(invalid="ignore"):
        expected, actual = known[1].astype(np.float64), _sample(value).astype(np.float64)
    # A mask is as good at -65504 as it was at float32's lowest value.
    usable = (
        np.isfinite(expected)
        & np.isfinite(actual)
        & ~((expected < -FP16_MAX) & (actual < -FP16_MAX / 2))
    )
    error = np.linalg.norm(expected[usable] - actual[usable])
    return not error <= _DIVERGED * np.linalg.norm(expected[usable]) + 1e-6


def _is_finite(value: Array) -> bool:
    if value.dtype == np.float16:  # numpy has no vector code for it.
        return bool((value.view(np.uint16) & 0x7FFF).max(initial=0) < 0x7C00)
    return bool(np.isfinite(value).all())


def _sample(value: Array) -> Array:
    with np.errstate(invalid="ignore", over="ignore"):
        return value.flat[_spread(value.size)].astype(np.float32)


@lru_cache(256)
def _spread(size: int) -> Array:
    return np.linspace(0, size - 1, min(size, _SAMPLE)).astype(np.intp)
