"""Tied weights: tensors that come from the same bytes and end as the same."""

from collections.abc import Callable, Hashable

from convert_large.pipeline import Tensor


def merge_ties(tensors: list[Tensor], can_share: Callable[[Tensor], bool]) -> list[Tensor]:
    """Return the first tensor of each tie, with the others as its `ties`."""
    groups: dict[Hashable, list[Tensor]] = {}
    for tensor in tensors:
        origin = tensor.root.origin
        key = (origin, tensor.recipe()) if origin is not None and can_share(tensor) else tensor
        groups.setdefault(key, []).append(tensor)
    for first, *others in groups.values():
        first.ties = tuple(others)
    return [group[0] for group in groups.values()]
