"""Stand-ins for a tensor's `raw_data`, which lead back to the real thing."""

import os
from typing import Generic, TypeVar

T = TypeVar("T")


class Markers(Generic[T]):
    def __init__(self) -> None:
        self._prefix = os.urandom(16)  # No model can hold a marker by chance or by design.
        self._targets: list[T] = []

    def add(self, target: T) -> bytes:
        self._targets.append(target)
        return self._prefix + (len(self._targets) - 1).to_bytes(8)

    def find(self, raw_data: bytes) -> T | None:
        if not raw_data.startswith(self._prefix):
            return None
        return self._targets[int.from_bytes(raw_data[16:24])]
