"""Each constant's role: a learned weight, a mask, or anything else. See docs/converting.md.

Lists of what to spare keep missing cases, so a constant has a role only if each of its uses is
known to fit it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import reduce
from operator import and_
from typing import NamedTuple

import numpy as np

from convert_large.pipeline.graph.following import End, Ending, Follower, Use
from convert_large.pipeline.graph.place import Place, Role
from convert_large.pipeline.graph.walk import Node, Scope, Walk
from convert_large.pipeline.numbers.dtypes import Array

# The less certain it is that a use masks, the larger a value must be to count as infinity.
_ANY, _HUGE, _ABSURD = 65504.0, 1e9, 1e30
_OUTCOMES = {
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}
_MEANINGS = {
    **dict.fromkeys(_OUTCOMES, "a threshold or marker"),
    "Where": "a value that may be data",
    **dict.fromkeys(("Clip", "Min", "Max"), "a bound"),
    **dict.fromkeys(("Add", "Sub", "Sum"), "an offset"),
    "Mul": "a factor",
    "BatchNormalization": "a statistic",
}


class _Compared(NamedTuple):
    place: Place
    slot: int
    altered: bool = False
    """Whether it arrives changed, as when it is added to scores."""


def find_roles(
    walk: Walk,
    spared: Mapping[Place, str],
    ties: Collection[list[Place]],
    large_values: Callable[[Place], Array | None],
) -> dict[Place, Role]:
    """Return a role for each place in `spared`, which may give a reason to change nothing in it.

    `large_values` gives a place's finite values beyond ±65504, or None if they are not known.
    """
    follower = Follower(walk)
    uses = {p: follower.uses(value) if value else [] for p, value in walk.places if p in spared}
    compared: dict[Node, list[_Compared]] = defaultdict(list)
    for place in uses:
        for node, slot, *_ in uses[place]:
            if node and node.facts.compares:
                compared[node].append(_Compared(place, slot))

    def fits(place: Place) -> bool:
        return (values := large_values(place)) is not None and not values.size

    # Against a value within the range, a mask compares the same whether it is clipped or not.
    compared = {node: cs for node, cs in compared.items() if not any(fits(c.place) for c in cs)}
    follower.watched = compared
    roles: dict[Place, Role] = {}
    for place in uses:
        others = [u for u in uses[place] if not (u.node and u.node.facts.compares)]
        if spared[place] or not uses[place]:
            roles[place] = Role(spared[place] or "nothing reads it")
        elif others:
            roles[place] = _role(place, others, follower)
        for use in others if compared else ():
            for end in follower.ends(use):
                if end.comparison:
                    node, slot = end.comparison
                    compared[node].append(_Compared(place, slot, end.added or end.negated))
    _share_among_ties(ties, roles)
    _keep_comparisons_true(compared, roles, large_values)
    for place in uses:
        roles[place] = roles.get(place) or Role(_describe(uses[place][0]))
    _share_among_ties(ties, roles)
    return roles


def _share_among_ties(ties: Iterable[list[Place]], roles: dict[Place, Role]) -> None:
    """Give tied weights what all their uses allow, so that they stay tied."""
    for places in ties:
        if len(known := [roles[place] for place in places if place in roles]) > 1:
            roles.update(dict.fromkeys(places, reduce(and_, known)))


def _role(place: Place, uses: list[Use], follower: Follower) -> Role:
    is_matrix = sum(size > 1 for size in place.proto.dims) > 1
    is_table = is_matrix and any(
        end.kind is Ending.LAYER for use in uses if use.looked_up for end in follower.ends(use)
    )
    roles = []
    for use in uses:
        is_weight = use.node is not None and (
            is_table if use.looked_up else _is_learned(use.node, use.slot)
        )
        below, above = _mask_bounds(use, follower, may_be_bias=is_weight and not is_matrix)
        roles.append(Role(_describe(use), is_weight, below, above))
    return reduce(and_, roles)


def _is_learned(node: Node, slot: int) -> bool:
    if node.facts.heavy or slot in node.facts.learned:
        return slot != node.facts.mask
    if node.op not in ("Add", "Mul") or len(node.inputs) != 2 or slot < 0:
        return False
    other = _maker(node.scope, node.inputs[1 - slot])
    if other is None or node.op == "Mul":
        return _normalises(other)  # A norm's gain.
    is_gain = other.op == "Mul" and any(_normalises(_maker(other.scope, n)) for n in other.inputs)
    return is_gain or other.facts.heavy  # A bias.


def _normalises(node: Node | None) -> bool:
    if node is None or node.op not in ("Div", "Mul"):
        return node is not None and node.facts.norm
    makers = [_maker(node.scope, name) for name in node.inputs]
    makers += [_maker(m.scope, m.inputs[-1]) for m in makers if m and m.op == "Div" and m.inputs]
    return any(maker and maker.op in ("Sqrt", "Reciprocal") for maker in makers)


def _maker(scope: Scope, name: str) -> Node | None:
    """Return the node that computes a value, before a few casts and reshapes."""
    for _ in range(8):
        scope = scope.resolve(name)[0]
        node = scope.definitions.get(name)
        if not isinstance(node, Node):
            break
        if not (node.inputs and node.passes_on(0)):
            return node
        name = node.inputs[0]
    return None


def _mask_bounds(use: Use, follower: Follower, *, may_be_bias: bool) -> tuple[float, float]:
    """Return the values below and above which a constant with this use stands for infinity."""
    node, slot = use.node, use.slot
    if node is None or node.op == "Div":
        return -math.inf, math.inf
    if not any(
        slot in slots for slots in (node.facts.carries, node.facts.fills, [node.facts.mask])
    ):
        return -math.inf, math.inf
    ends = [end for end in follower.ends(use) if not end.comparison]
    fills = slot in node.facts.fills
    limits = [_limits(node.op, end, fills=fills, may_be_bias=may_be_bias) for end in ends]
    below, above = map(max, zip(*limits or [(_HUGE, _ABSURD)], strict=True))
    return -below, above


def _limits(op: str, end: End, *, fills: bool, may_be_bias: bool) -> tuple[float, float]:
    """Return the magnitudes from which negative and positive values mask, for one end."""
    to_softmax = end.kind is Ending.SOFTMAX
    harmless = to_softmax or end.kind in (Ending.CONTEST, Ending.OUTPUT)
    if op in ("Min", "Max", "Clip"):
        limits = _HUGE if to_softmax else math.inf, math.inf
    elif to_softmax and (fills or end.added) and not may_be_bias:
        limits = _ANY, _HUGE
    elif fills:
        limits = _HUGE, _ABSURD if end.kind is Ending.OUTPUT else math.inf
    elif end.added and (to_softmax or (harmless and op == "Mul")):
        limits = _HUGE, math.inf
    else:
        limits = _ABSURD, math.inf
    return limits[::-1] if end.negated else limits


def _keep_comparisons_true(
    compared: dict[Node, list[_Compared]],
    roles: dict[Place, Role],
    large_values: Callable[[Place], Array | None],
) -> None:
    """Clip what a mask is compared with along with it or, if that changes an outcome, neither."""
    own, involving = dict(roles), defaultdict(list)
    for node, members in compared.items():
        for place, slot, _ in members:
            involving[place].append(node)
            partners = [own[m.place] for m in members if m.slot != slot and m.place in own]
            if place not in own:
                shared = reduce(and_, partners) if partners else Role("")
                role = replace(shared, use=_describe(Use(node, slot)), is_weight=False)
                roles[place] = roles.get(place, role) & role
    pending = list(compared)
    while pending:
        node = pending.pop()
        if not _outcomes_stay(node, compared[node], roles, large_values):
            for place, slot, _ in compared[node]:
                if roles[place] != (spared := Role(roles[place].use)):
                    roles[place] = replace(spared, use=_describe(Use(node, slot)))
                    pending += involving[place]


def _outcomes_stay(
    node: Node,
    members: list[_Compared],
    roles: dict[Place, Role],
    large_values: Callable[[Place], Array | None],
) -> bool:
    sides = [[m.place for m in members if m.slot == slot] for slot in (0, 1)]
    known = {m.place: large_values(m.place) for m in members}
    sides = [[p for p in side if (v := known[p]) is None or v.size] for side in sides]
    read = [values for values in known.values() if values is not None]
    if not all(sides) or any(m.altered and m.place in sides[m.slot] for m in members):
        return False
    # A table that is too large to read may hold the very value that it is compared with.
    if not read or (len(read) < len(known) and node.op != "Equal"):
        return False

    def before_and_after(places: Iterable[Place]) -> Array:
        pairs = []
        for place in places:
            values = np.concatenate(read) if (own := known[place]) is None else own
            clipped = np.where(roles[place].masks(values), np.copysign(_ANY, values), values)
            pairs.append(np.stack([values, clipped]))
        return np.unique(np.concatenate(pairs, axis=1), axis=1)

    first, second = map(before_and_after, sides)
    if max(first.size, second.size) > 64:  # So many large values are no mask.
        return False
    outcomes = _OUTCOMES[node.op](first[:, :, None], second[:, None, :])
    return bool((outcomes[0] == outcomes[1]).all())


def _describe(use: Use) -> str:
    if use.node is None:
        return "an unknown use" if use.slot < 0 else "being an output"
    op = use.node.proto.op_type
    where = f"{op} input {use.slot}" if use.slot >= 0 else f"{op} attribute"
    meaning = "a table of values" if use.looked_up else _MEANINGS.get(use.node.op)
    return f"{meaning} ({where})" if meaning else f"being read by {op}"
