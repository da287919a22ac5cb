"""Round some columns of a matrix, letting the weights still to come make up for each error.

This is GPTQ in the form that needs one Cholesky factor and no inverse. Each block is rounded with
several scales when its turn comes, and keeps the one that happens to fit best.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from convert_large.pipeline.execution.sweep import Spent
from convert_large.pipeline.graph.signatures import FLOAT16
from convert_large.pipeline.numbers.casts import rounded_to
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.stages.quantize.calibration.moments import Feedback
from convert_large.stages.quantize.scheme import Scheme

_SHRINKS = {4: np.linspace(1.04, 0.86, 8), 8: np.linspace(1.02, 1, 2)}
_IN_CACHE = 2**18  # Values.


def round_in_turn(
    errors: Array, feedback: Feedback, scheme: Scheme, spent: Spent
) -> tuple[Array, Array, Array]:
    """Return the codes, scales and zero points, with a row for each input or block.

    `errors` comes in as the weights, in the feedback's order, and leaves as what each has lost.
    """
    block, columns = scheme.block, errors.shape[1]
    codes = np.empty((scheme.blocks * block, columns), np.uint8)
    scales, zeros = (np.empty((scheme.blocks, columns), kind) for kind in (np.float32, np.uint8))

    def round_block(corner: Array, targets: Array, first: int) -> None:
        rows = slice(first, first + len(targets))
        inputs, costs = feedback.order[rows], feedback.costs[rows]
        number, step = inputs[0] // block, _IN_CACHE // block // len(_SHRINKS[scheme.bits])
        for part in (slice(at, at + step) for at in range(0, columns, step)):
            steps, scale, zero = _best_of(
                corner, costs, targets[:, part], errors[rows, part], scheme
            )
            scales[number, part], zeros[number, part] = scale, zero
            codes[number * block :][:block, part] = zeros[number, part]  # For the padding.
            codes[inputs, part] = steps + zero
            errors[rows, part] -= steps * scale

    for panel in reversed(feedback.panels):
        start, width = len(errors) - len(panel), panel.shape[1]
        targets = panel[width:].T @ errors[start + width :]
        targets += errors[start : start + width]
        _last_first(panel, targets, errors, start, block, round_block)
        spent(2 * panel.size * columns)
    return codes, scales, zeros


def _last_first(
    feedback: Array,
    targets: Array,
    errors: Array,
    first: int,
    size: int,
    settle: Callable[[Array, Array, int], None],
) -> None:
    """Have `size` rows at a time settled. Halving leaves the feedback to matrix products."""
    if (count := len(targets)) <= size:
        return settle(feedback[:count, :count], targets, first)
    half = -(-count // size) // 2 * size
    _last_first(feedback[half:, half:], targets[half:], errors, first + half, size, settle)
    shares, later = feedback[half:count, :half].T, errors[first + half : first + count]
    targets[:half] += shares * later if len(later) == 1 else shares @ later
    return _last_first(feedback, targets[:half], errors, first, size, settle)


def _best_of(
    corner: Array, costs: Array, targets: Array, weights: Array, scheme: Scheme
) -> tuple[Array, Array, Array]:
    """Return one block's steps from its zero point, its scale and that zero point."""
    top, shrinks = np.float32(2**scheme.bits - 1), _SHRINKS[scheme.bits].astype(np.float32)
    low, high = targets.min(0, initial=0), targets.max(0, initial=0)
    reach = np.maximum(high / (top / 2 - 0.5), -low / (top / 2 + 0.5))
    scales = np.outer(shrinks, reach if scheme.symmetric else high / top - low / top)
    smallest = np.float32(2.0**-24 if scheme.scale_type == FLOAT16 else 2.0**-123)
    scales = rounded_to(np.maximum(scales, smallest), scheme.scale_type)
    zeros = np.rint(top / 2 - (low / 2 + high / 2) / scales).clip(0, top)
    zeros = np.full_like(zeros, (top + 1) / 2) if scheme.symmetric else zeros
    # All is in units of each scale, with the tries side by side.
    wanted, errors = ((x[:, None] / scales).reshape(len(x), -1) for x in (targets, weights))
    steps, lowest, highest = np.empty_like(wanted), -zeros.ravel(), top - zeros.ravel()

    def settle(_: Array, target: Array, row: int) -> None:
        step = np.rint(target[0], out=steps[row])
        errors[row] -= np.minimum(np.maximum(step, lowest, out=step), highest, out=step)

    _last_first(corner, wanted, errors, 0, 1, settle)
    wanted -= steps
    losses = (costs @ np.square(wanted, out=wanted)).reshape(scales.shape) * (
        scales / scales[0]
    ) ** 2
    best = losses.argmin(0) * len(low) + np.arange(len(low))
    return steps[:, best], np.where(low < high, scales.flat[best], 0), zeros.flat[best]
