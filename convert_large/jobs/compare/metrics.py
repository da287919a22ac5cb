"""How far a converted model's output is from its source's."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from convert_large.pipeline.numbers.casts import widened
from convert_large.pipeline.numbers.dtypes import Array

_BLOCK = 2**16  # Its float64 copies stay in the cache.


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
    wrong: float | None = None
    """If it holds whole numbers, such as ids or labels: the share that differ."""
    perplexity: tuple[float | None, float | None] | None = None
    """Of the given tokens, before and after. None stands for no finite one."""
    is_cache: bool = False

    def importance(self) -> tuple[bool, bool, float]:
        """A key that sorts logits first and caches last, and otherwise the worst first."""
        return self.top1 is None, self.is_cache, self.cosine


def agreement(name: str, source: Array, converted: Array, *, logits: bool) -> Agreement:
    width = source.shape[-1] if logits else 1
    rows = source.reshape(-1, width), converted.reshape(-1, width)
    sums, largest, non_finite = np.zeros(6), 0.0, 0
    wrong = sound_rows = 0
    step = max(_BLOCK // width, 1)
    for start in range(0, len(rows[0]), step):
        with np.errstate(invalid="ignore"):
            a, b = (side[start : start + step].astype(np.float64) for side in rows)
        finite = np.isfinite(a) & np.isfinite(b)
        if is_sound := finite.all():
            wrong += int(np.count_nonzero(a != b))
            sides = a, b
        else:
            differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
            non_finite += int(np.count_nonzero(broken := differs & ~finite))
            wrong += int(np.count_nonzero(differs))
            sound = ~broken.any(1)  # A row with a new NaN predicts nothing.
            sides = np.where(finite, a, -1e30)[sound], np.where(finite, b, -1e30)[sound]
        if logits:
            sums[4:] += _logit_sums(*sides)
            sound_rows += len(sides[0])
        a, b = (a.ravel(), b.ravel()) if is_sound else (a[finite], b[finite])
        # Unlike `@`, these wake no threads.
        sums[:4] += [np.einsum("i,i", x, y) for x, y in ((a, b), (a, a), (b, b), (a - b,) * 2)]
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
        kl_divergence=max(divergence / sound_rows, 0) if sound_rows else None,
        wrong=wrong / source.size if source.size and not logits and _are_ids(source) else None,
    )


def _are_ids(values: Array) -> bool:
    """Bytes are pixels, and every float from 2²³ on is whole."""
    if values.dtype.kind in "biu":
        return values.dtype.kind == "b" or values.dtype.itemsize > 2
    with np.errstate(invalid="ignore"):
        whole = values.dtype == np.float32 and not (values % 1).any()
    return bool(whole and values.size >= 8 and np.abs(values).max() < 2**23 and np.ptp(values))


def perplexity(logits: Array, tokens: Array, scored: Array) -> float | None:
    """`scored` says which positions' predictions of the next token count."""
    total = 0.0
    with np.errstate(all="ignore"):
        for row, position in zip(*np.nonzero(scored), strict=True):
            values = widened(logits[row, position])
            values = values - values.max()
            total += (
                np.log(np.exp(values).sum(dtype=np.float64)) - values[tokens[row, position + 1]]
            )
        result = float(np.exp(total / scored.sum()))
    return result if math.isfinite(result) else None


def _logit_sums(source: Array, converted: Array) -> tuple[float, float]:
    p, q = (side - side.max(1, keepdims=True) for side in (source, converted))
    shares = np.exp(p)
    totals = shares.sum(1)
    divergences = np.einsum("ij,ij->i", shares, p - q) / totals + np.log(np.exp(q).sum(1) / totals)
    return float((source.argmax(1) == converted.argmax(1)).sum()), float(divergences.sum())
