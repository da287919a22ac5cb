"""The name patterns of `keep` and its like."""

import fnmatch
import itertools
import re
from collections.abc import Iterable

from convert_large.pipeline.errors import without_secrets
from convert_large.pipeline.graph.place import Place
from convert_large.pipeline.graph.walk import Node, Walk


class Patterns:
    """Shell-style patterns for whole names. A name also matches itself, brackets and all."""

    def __init__(self, patterns: str | Iterable[str]) -> None:
        self.texts = sorted({patterns} if isinstance(patterns, str) else set(patterns))
        self._regexes = [
            re.compile(rf"{re.escape(text)}\Z|{fnmatch.translate(text)}") for text in self.texts
        ]

    def match(self, *names: str) -> bool:
        return any(regex.match(str(name)) for regex in self._regexes for name in names)

    def match_place(self, place: Place) -> bool:
        return bool(self.texts) and self.match(*place_names(place))

    def unmatched(self, flag: str, names: Iterable[str]) -> list[str]:
        """Return a notice for each pattern that matches none of the names."""
        names = list(map(str, names)) if self.texts else []
        return [
            f"{flag} {without_secrets(text)!r} matches nothing. "
            "It must match a whole name; use * for the rest."
            for text, regex in zip(self.texts, self._regexes, strict=True)
            if not any(map(regex.match, names))
        ]


class Keep:
    """`keep` and `keep_op`, for the stages that rewrite nodes."""

    def __init__(self, patterns: str | Iterable[str] = (), ops: str | Iterable[str] = ()) -> None:
        self.names = Patterns(patterns)
        self.ops = frozenset([ops] if isinstance(ops, str) else ops)
        self.identity = {"keep": self.names.texts, "keep_op": sorted(self.ops)}

    def holds(self, node: Node, *places: Place) -> bool:
        return (
            node.op in self.ops
            or self.names.match(node.proto.name, *node.outputs)
            or any(map(self.names.match_place, places))
        )

    def unmatched(self, walk: Walk) -> list[str]:
        nodes = [node.proto for scope in walk.scopes for node in scope.nodes]
        names = itertools.chain(
            (name for place, _ in walk.places for name in place_names(place)),
            (name for scope in walk.scopes for name in scope.definitions),
            (node.name for node in nodes),
        )
        missing = self.ops - {node.op_type for node in nodes} if self.ops else ()
        notices = [f"`keep_op` {op!r} matches no operator." for op in sorted(missing)]
        return self.names.unmatched("`keep`", names) + notices


def place_names(place: Place) -> tuple[str, ...]:
    """Return the name that nodes use and, as viewers show it too, a Constant's own."""
    return (place.name, place.proto.name) if place.proto.name else (place.name,)
