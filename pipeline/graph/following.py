"""Follow a value forwards: to the operators that first compute with it, and to where it ends."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import NamedTuple

from onnx import FunctionProto

from convert_large.pipeline.graph.walk import Node, Scope, Value, Walk

Calls = tuple[Node, ...]
"""The calls that led into a function. Exporters share one `Mul` between a mask and a price."""

# Past any of these a value counts as used in an unknown way, which spares it.
_MOST_OPERATORS, _MOST_CALLS, _MOST_STEPS_IN_CALLS = 64, 32, 1_000_000


class Use(NamedTuple):
    node: Node | None
    """None for an output of the model, or with a slot of -1 for an unknown use."""
    slot: int
    calls: Calls = ()
    looked_up: bool = False
    """Whether the values got here as rows of a table."""


class Ending(enum.Enum):
    SOFTMAX = enum.auto()
    CONTEST = enum.auto()
    """An operator in which very low values count for nothing, such as ArgMax or Exp."""
    OUTPUT = enum.auto()
    LAYER = enum.auto()
    COMPARISON = enum.auto()
    OTHER = enum.auto()


class End(NamedTuple):
    kind: Ending
    added: bool = False
    """Whether a variable was added on the way."""
    negated: bool = False
    comparison: tuple[Node, int] | None = None


_UNKNOWN_USE, _UNKNOWN_END = Use(None, -1), frozenset([End(Ending.OTHER)])


class Follower:
    def __init__(self, walk: Walk) -> None:
        self.watched: Container[Node] = ()
        """The comparisons that count as ends. Set it before asking for any."""
        self._constants = {value for _, value in walk.places}
        self._readers: dict[Value, list[tuple[Node | Scope, int]]] = defaultdict(list)
        for scope in walk.scopes:
            for node in scope.nodes:
                for slot, name in enumerate(node.inputs):
                    self._readers[scope.resolve(name)].append((node, slot))
            for slot, name in enumerate(scope.outputs):
                self._readers[scope.resolve(name)].append((scope, slot))
        for node, parameter in walk.attribute_parameters:
            if node.op != "ConstantOfShape":
                self._readers[parameter].append((node, -1))
        self._supplied: dict[Value, list[Value]] = defaultdict(list)
        for value, parameters in walk.handed_on.items():
            for parameter in parameters:
                self._supplied[parameter].append(value)
        self._ends: dict[tuple[Node, Calls], frozenset[End]] = {}
        self._steps_left = _MOST_STEPS_IN_CALLS

    def uses(self, start: Value, calls: Calls = ()) -> list[Use]:
        """Return the first uses, beyond subgraphs, functions and operators that move values."""
        uses, pending, seen = [], [(start, calls, False)], set()
        while pending:
            if (position := pending.pop()) in seen:
                continue
            seen.add(position)
            value, calls, looked_up = position
            self._steps_left -= bool(calls)
            if calls and (self._steps_left < 0 or len(calls) > _MOST_CALLS):
                return [_UNKNOWN_USE]
            pending += ((other, calls, looked_up) for other in self._supplied.get(value, ()))
            for user, slot in self._readers.get(value, ()):
                if isinstance(user, Node) and slot in user.facts.ignored:
                    continue
                as_rows = looked_up or (isinstance(user, Node) and user.facts.looks_up)
                onward = [(*step, as_rows) for step in _onward(user, slot, calls)]
                pending += onward
                if onward:
                    continue
                if isinstance(user, Node):
                    uses.append(Use(user, slot, calls, looked_up))
                else:
                    uses.append(_UNKNOWN_USE if user.parent else Use(None, slot))
        return uses

    def ends(self, use: Use, depth: int = 0) -> frozenset[End]:
        """Return where a use leads, through the arithmetic that a mask goes through."""
        node, slot = use.node, use.slot
        if slot < 0 or depth > _MOST_OPERATORS:
            return _UNKNOWN_END
        if node is None:
            return frozenset([End(Ending.OUTPUT)])
        if node.facts.compares:
            watched = node in self.watched
            return frozenset([End(Ending.COMPARISON, comparison=(node, slot))] * watched)
        if slot == node.facts.mask:
            return frozenset([End(Ending.SOFTMAX, added=True)])
        if node.facts.softmax:
            return frozenset([End(Ending.SOFTMAX)])
        if node.facts.heavy or node.facts.norm:
            return frozenset([End(Ending.LAYER)])
        if slot in node.facts.carries or slot in node.facts.fills:
            return self._carried(node, slot, self._ends_after(node, use.calls, depth))
        # What it makes of a mask could still be compared.
        later = self._ends_after(node, use.calls, depth) if self.watched else ()
        kind = Ending.CONTEST if node.facts.contest else Ending.OTHER
        return frozenset([End(kind), *(e._replace(added=True) for e in later if e.comparison)])

    def _ends_after(self, node: Node, calls: Calls, depth: int) -> frozenset[End]:
        if (node, calls) not in self._ends:
            self._ends[node, calls] = _UNKNOWN_END  # For a loop that leads back here.
            uses = (use for name in node.outputs for use in self.uses((node.scope, name), calls))
            self._ends[node, calls] = frozenset().union(*[self.ends(u, depth + 1) for u in uses])
        return self._ends[node, calls]

    def _carried(self, node: Node, slot: int, ends: frozenset[End]) -> frozenset[End]:
        others = (name for index, name in enumerate(node.inputs) if index != slot)
        with_variable = any(node.scope.resolve(name) not in self._constants for name in others)
        adds = node.op in ("Add", "Sub", "Sum") and with_variable
        negates = node.op == "Neg" or (node.op, slot) == ("Sub", 1)
        rescales = node.op == "Div" or (node.op == "Mul" and not with_variable)
        return frozenset(
            End(
                Ending.CONTEST if rescales and end.kind is Ending.SOFTMAX else end.kind,
                end.added or adds or (rescales and end.comparison is not None),
                end.negated != negates,
                end.comparison,
            )
            for end in ends
        )


def _onward(user: Node | Scope, slot: int, calls: Calls) -> Iterator[tuple[Value, Calls]]:
    """Yield the values that hold the same numbers as this input of a node, or output of a graph."""
    if isinstance(user, Node):
        if user.callee:
            yield from ((value, (*calls, user)) for value in _input(user.callee, slot))
        elif user.op in ("Loop", "Scan"):
            yield from ((value, calls) for body in user.subgraphs for value in _input(body, slot))
        elif user.passes_on(slot):
            yield from (((user.scope, name), calls) for name in user.outputs if name)
    elif isinstance(user.body, FunctionProto):
        for call in calls[-1:] or user.callers:
            yield from (((call.scope, name), calls[:-1]) for name in call.outputs[slot:][:1])
    elif (owner := user.owner) and owner.op in ("If", "Loop", "Scan"):
        # A Loop's body takes a count and a condition first, and returns a condition first.
        shift = int(owner.op == "Loop")
        yield from (((owner.scope, name), calls) for name in owner.outputs[slot - shift :][:1])
        if owner.op != "If":
            yield from ((value, calls) for value in _input(user, slot + shift))


def _input(scope: Scope, slot: int) -> list[Value]:
    return [(scope, getattr(i, "name", i)) for i in scope.body.input[slot : slot + 1]]
