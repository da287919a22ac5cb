"""Put in what the library overlooks in the configs of popular models."""
# The libraries are not installed where the types are checked.
# mypy: ignore-errors

import numpy as np
import onnx_ir as ir


def mend(graph, config):
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "yarn":
        _take_angles_from_transformers(graph, config)
    if scalar := getattr(config, "query_pre_attn_scalar", None):  # Gemma 3 27B's is not usual.
        for node in (n for n in graph if n.op_type in ("Attention", "GroupQueryAttention")):
            node.attributes["scale"] = ir.AttrFloat32("scale", scalar**-0.5)


def _take_angles_from_transformers(graph, config):
    """YaRN has more settings than the library reads, such as gpt-oss's `truncate`."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rates, scale = ROPE_INIT_FUNCTIONS["yarn"](config)
    for name, value in graph.initializers.items():
        if wave := {"cos_cache": np.cos, "sin_cache": np.sin}.get(name.rpartition(".")[2]):
            angles = np.outer(np.arange(value.shape[0], dtype=np.float32), rates.numpy())
            value.const_value = ir.tensor(wave(angles) * np.float32(scale), name=name)
