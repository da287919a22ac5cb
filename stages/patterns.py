"""The name patterns of `--keep` and its like."""

import fnmatch
import re
from collections.abc import Iterable

from convert_large.pipeline.place import Place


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
            f"{flag} {text!r} matches nothing. It must match a whole name; use * for the rest."
            for text, regex in zip(self.texts, self._regexes, strict=True)
            if not any(map(regex.match, names))
        ]


def place_names(place: Place) -> tuple[str, ...]:
    """Return the name that nodes use and, as viewers show it too, a Constant's own."""
    return (place.name, place.proto.name) if place.proto.name else (place.name,)
