"""Tables of rotary angles, which for a long context take more memory than all the rest."""
# The libraries are not installed where the types are checked.
# mypy: ignore-errors

from contextlib import contextmanager
from unittest import mock

import numpy as np
import onnx_ir as ir
from mobius.components import _rotary_embedding

_LARGE = 8192  # The library folds no constant of more values.


@contextmanager
def deferred(config):
    """Have the library describe its large tables, and yield the descriptions by array.

    It has no public way to do so, which is one reason why its version is fixed.
    """
    rope, found = getattr(config, "rope_parameters", None) or {}, {}
    compute = _rotary_embedding._get_cos_sin_cache

    def describe(positions, rates, scale=1.0):
        if rope.get("rope_type") == "yarn":  # It overlooks settings such as gpt-oss's `truncate`.
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

            rates, scale = ROPE_INIT_FUNCTIONS["yarn"](config)
            rates = rates.numpy()
        if positions * len(rates) <= _LARGE or rope.get("rope_type") == "longrope":  # It joins two.
            return compute(positions, rates, scale)
        tables = [np.broadcast_to(np.float32("nan"), (positions, len(rates))) for _ in range(2)]
        for wave, table in zip(("cos", "sin"), tables, strict=True):
            found[id(table)] = table, {"wave": wave, "rates": rates.tolist(), "scale": float(scale)}
        return tables

    with mock.patch.object(_rotary_embedding, "_get_cos_sin_cache", describe):
        yield found


def waves_in(graph, found):
    """Return the descriptions by the names of their initializers."""
    tensors = {name: value.const_value for name, value in graph.initializers.items()}
    arrays = {name: id(t.raw) for name, t in tensors.items() if isinstance(t, ir.Tensor)}
    return {name: found[array][1] for name, array in arrays.items() if array in found}
