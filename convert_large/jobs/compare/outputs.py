"""Pair two models' outputs, and measure them at the positions that somebody reads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from convert_large.jobs.compare.metrics import Agreement, agreement, perplexity
from convert_large.pipeline.execution.inputs import sizes_of
from convert_large.pipeline.execution.made_up import is_cache, token_input
from convert_large.pipeline.graph.editing import body
from convert_large.pipeline.graph.patterns import Patterns
from convert_large.pipeline.graph.types import TypedGraph
from convert_large.pipeline.numbers.dtypes import Array


class Expected:
    """The source's outputs."""

    def __init__(
        self,
        graph: TypedGraph,
        inputs: Mapping[str, Array],
        outputs: Mapping[str, Any],
        logits: Patterns,
        *,
        is_text: bool,
    ) -> None:
        self._outputs, self._logits = outputs, logits
        self._declared = {info.name: sizes_of(info) for info in body(graph.main).output}
        info = token_input(graph)
        tokens = inputs[info.name] if info and "decoder_input_ids" not in inputs else np.empty(0)
        mask = inputs.get("attention_mask", np.ones(tokens.shape[:2])) != 0
        fits = tokens.ndim > 1 and mask.ndim == 2 and len(mask) == len(tokens)
        self._real = mask if fits and mask.shape[1] >= tokens.shape[1] else None
        self._tokens = tokens
        # A model with token types fills gaps, rather than predicting the next token.
        self._predicts = is_text and tokens.ndim == 2 and "token_type_ids" not in inputs

    def against(self, actual: Mapping[str, Any]) -> tuple[list[Agreement], list[str]]:
        """Return the measures, and a message for each output that cannot be measured."""
        measured, mismatches = [], []
        for name, before, after in _pairs(self._outputs, actual):
            if before is None or after is None or before.shape != after.shape:
                shapes = [getattr(array, "shape", "missing") for array in (before, after)]
                mismatches.append(f"output {name!r} was {shapes[0]} and is {shapes[1]}.")
            elif before.dtype.kind in "OSUc":
                mismatches += [] if np.array_equal(before, after) else [f"output {name!r} differs."]
            else:
                measured.append(self._measure(name, before, after))
        return measured, mismatches

    def _measure(self, name: str, before: Array, after: Array) -> Agreement:
        is_logits = self._logits.match(name) and before.ndim > 0 and before.size > 0
        sides = [self._without_padding(name, side, is_logits) for side in (before, after)]
        result = agreement(name, sides[0], sides[1], logits=is_logits and sides[0].size > 0)
        result = replace(result, is_cache=self._real is not None and is_cache(name, before.ndim))
        tokens, real = self._tokens, self._real
        if is_logits and self._predicts and real is not None and before.shape[:-1] == tokens.shape:
            real = real[:, -tokens.shape[1] :]
            scored = real[:, :-1] & real[:, 1:]
            if scored.any() and 0 <= tokens.min() <= tokens.max() < before.shape[-1]:
                both = perplexity(before, tokens, scored), perplexity(after, tokens, scored)
                return replace(result, perplexity=both)
        return result

    def _without_padding(self, name: str, values: Array, is_logits: bool) -> Array:
        real, declared = self._real, self._declared.get(name, [])
        axis = 2 if values.ndim == 4 else 1
        if real is None or real.all() or not 2 <= values.ndim <= 4 or len(values) != len(real):
            return values
        if (length := values.shape[axis]) not in (real.shape[1], self._tokens.shape[1]):
            return values
        real = real[:, -length:]
        if values.ndim > 2:
            kept: Array = np.moveaxis(values, axis, 1)[real]
            return kept
        # A pooled output's width may equal the length by chance, but is then a fixed one.
        if declared[1:] != [0]:
            return values
        return np.where(real, values, -np.inf) if is_logits else values[real]


def _pairs(
    expected: Mapping[str, Any], actual: Mapping[str, Any]
) -> Iterator[tuple[str, Any, Any]]:
    """Yield the arrays to compare, looking into sequences and maps."""
    for name, before in expected.items():
        after = actual.get(name)
        if (
            isinstance(before, list | dict)
            and isinstance(after, list | dict)
            and len(before) == len(after)
        ):
            items = [
                side.items() if isinstance(side, dict) else enumerate(side)
                for side in (before, after)
            ]
            yield from _pairs(*({f"{name}[{key}]": item for key, item in side} for side in items))
        elif isinstance(before, list | dict):
            yield name, np.empty(len(before)), None if after is None else np.empty((len(after), 0))
        elif before is not None or after is not None:
            sides = [None if side is None else np.asarray(side) for side in (before, after)]
            yield name, sides[0], sides[1]
