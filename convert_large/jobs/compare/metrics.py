"""How far a converted model's output is from its source's."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from convert_large.pipeline.numbers.dtypes import Array

_BLOCK = 2**20


@dataclass(frozen=True)
class Agreement:
    """Over the places where both are finite."""

    name: str
    cosine: float
    relative_error: float
    """The length of the difference over that of the source's output."""
    largest_error: float
    non_finite: int
    """Values that are NaN or infinite in one model, and not the same in the other."""
    top1: float | None = None
    kl_divergence: float | None = None
    """The mean over positions, in nats."""


def agreement(name: str, source: Array, converted: Array, *, logits: bool) -> Agreement:
    width = source.shape[-1] if logits else 1
    rows = source.reshape(-1, width), converted.reshape(-1, width)
    sums, largest, non_finite = np.zeros(6), 0.0, 0
    step = max(_BLOCK // width, 1)
    for start in range(0, len(rows[0]), step):
        with np.errstate(invalid="ignore"):
            a, b = (side[start : start + step].astype(np.float64) for side in rows)
        finite = np.isfinite(a) & np.isfinite(b)
        non_finite += int(np.count_nonzero(~finite & (a != b) & ~(np.isnan(a) & np.isnan(b))))
        if logits:
            sums[4:] += _logit_sums(np.where(finite, a, -1e30), np.where(finite, b, -1e30))
        a, b = a[finite], b[finite]
        sums[:4] += a @ b, a @ a, b @ b, (a - b) @ (a - b)
        largest = max(largest, float(np.abs(a - b).max(initial=0)))
    dot, source_square, converted_square, error_square, same_top, divergence = sums.tolist()
    lengths = math.sqrt(source_square) * math.sqrt(converted_square)
    return Agreement(
        name,
        cosine=min(dot / lengths, 1) if lengths else float(not error_square and not non_finite),
        relative_error=math.sqrt(error_square / (source_square or error_square or 1)),
        largest_error=largest,
        non_finite=non_finite,
        top1=same_top / len(rows[0]) if logits else None,
        kl_divergence=max(divergence / len(rows[0]), 0) if logits else None,
    )


def _logit_sums(source: Array, converted: Array) -> tuple[float, float]:
    p, q = _log_softmax(source), _log_softmax(converted)
    return float((source.argmax(1) == converted.argmax(1)).sum()), float(
        (np.exp(p) * (p - q)).sum()
    )


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    return result
