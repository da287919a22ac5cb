"""The name patterns of `--keep` and its like."""

import fnmatch
import re
from collections.abc import Iterable

from convert_large.pipeline import Tensor


class Patterns:
    """Shell-style patterns for whole names. A name also matches itself, brackets and all."""

    def __init__(self, patterns: str | Iterable[str]) -> None:
        self.texts = sorted({patterns} if isinstance(patterns, str) else set(patterns))
        self._regexes = [
            re.compile(rf"{re.escape(text)}\Z|{fnmatch.translate(text)}") for text in self.texts
        ]

    def match(self, *names: str) -> bool:
        return any(regex.match(name) for regex in self._regexes for name in names)

    def match_tensor(self, tensor: Tensor) -> bool:
        return bool(self.texts) and self.match(*tensor_names(tensor))

    def unmatched(self, flag: str, names: Iterable[str]) -> list[str]:
        """Return a notice for each pattern that matches none of the names."""
        names = list(names) if self.texts else []
        return [
            f"{flag} {text!r} matches nothing. It must match a whole name; use * for the rest."
            for text, regex in zip(self.texts, self._regexes, strict=True)
            if not any(map(regex.match, names))
        ]


def tensor_names(tensor: Tensor) -> tuple[str, ...]:
    """Return the name that nodes use and, as viewers show it too, a Constant's own."""
    own = tensor.place.proto.name
    return (tensor.name, own) if own and isinstance(own, str) else (tensor.name,)
