"""Which tensors deserve attention, and why."""

from convert_large.pipeline import Tensor
from convert_large.stages.statistics.measures import Figures

_MANY_ZEROS = 0.01
# The peak of a billion normal values is 6 times their RMS.
_OUTLIER = 20


def concern(tensor: Tensor, figures: Figures) -> tuple[tuple[float, ...], str]:
    """Return how suspicious a tensor is, for sorting, and in words if it is worth saying."""
    spread = figures.peak / figures.rms if figures.rms and tensor.is_weight else 0
    zeros = figures.zero_in_fp16 / tensor.size
    faults = [
        (figures.nan, f"{figures.nan:,} NaN"),
        (figures.infinite, f"{figures.infinite:,} infinite"),
        (figures.beyond_fp16, f"{figures.beyond_fp16:,} beyond FP16"),
        (zeros > _MANY_ZEROS, f"{zeros:.0%} would round to zero in FP16"),
        (spread > _OUTLIER, f"peak is {spread:,.0f} times the RMS, which coarsens int4"),
    ]
    found = [bool(present) for present, _ in faults]
    words = "; ".join(text for present, text in faults if present)
    if words and not tensor.is_weight:
        words += (
            f" (a constant for {tensor.place.formula})" if tensor.place.formula else " (a constant)"
        )
    # Masks and epsilons are extreme on purpose, so weights come first.
    return (found[0], any(found) and tensor.is_weight, *found, spread), words
