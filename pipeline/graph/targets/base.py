"""The standard itself, which every other target narrows."""

import math
from functools import cache

from onnx import ModelProto

from convert_large.pipeline.errors import SettingsError
from convert_large.pipeline.graph.signatures import Signature
from convert_large.pipeline.graph.walk import Walk
from convert_large.pipeline.numbers.dtypes import NUMERIC_TYPES, byte_count


class Target:
    name = "onnx"
    max_tensor_bytes: int | None = None

    def __init__(self) -> None:
        self.supports = cache(self.look_up)

    def look_up(self, signature: Signature, variables: frozenset[str], data_type: int) -> bool:
        """Say whether an operator runs with the type in these slots. Ask through `supports`."""
        allowed = all(signature.allows(variable, data_type) for variable in variables)
        return allowed and self._runs(signature, variables, data_type)

    def takes(self, role: str, data_type: int) -> bool:
        """Say whether a graph's "constant", "input" or "output" may have the type."""
        return True

    def has_kernel(self, domain: str, op: str, data_type: int) -> bool:
        """Say whether it has an operator from outside the standard, for this float type."""
        return False

    def check_sizes(self, model: ModelProto) -> None:
        for place, _ in Walk(model).places if self.max_tensor_bytes else ():
            data_type, shape = place.describe()
            size = byte_count(data_type, math.prod(shape)) if data_type in NUMERIC_TYPES else 0
            if self.max_tensor_bytes and size > self.max_tensor_bytes:
                raise SettingsError(
                    f"tensor {place.name!r} would take {size:,} bytes, but the target {self.name} "
                    f"allows at most {self.max_tensor_bytes:,}."
                )

    def _runs(self, signature: Signature, variables: frozenset[str], data_type: int) -> bool:
        return True
