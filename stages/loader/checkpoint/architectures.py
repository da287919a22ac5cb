"""Which checkpoints are taken: those whose graph was seen to compute what transformers does.

`scripts/checks/architectures.py` writes `architectures.json`. A graph has a "fused" form, with
onnxruntime's operators, and a "standard" one. For each form that is right for a model type, the
table holds the settings that it gets wrong, with the values that are safe.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from convert_large.pipeline import ModelError

Forms = dict[str, dict[str, list[Any]]]

TABLE = Path(__file__).with_name("architectures.json")
# Some times above any model's. The graph's size and the time to build it follow these.
_LIMITS = {
    r"layers?$": 1024,
    r"experts$": 4096,
    r"position|context|seq_len|n_ctx": 2**22,
    "head_dim": 4096,
}


def config_to_build(config: dict[str, Any]) -> dict[str, Any]:
    """Of Gemma 3's several parts, the language model works alone. No code is ever fetched."""
    if config.get("model_type") == "gemma3" and isinstance(text := config.get("text_config"), dict):
        shared = {
            k: v for k, v in config.items() if k.endswith(("quantization_config", "s_token_id"))
        }
        config = shared | text | {"model_type": "gemma3_text"}
    return {key: value for key, value in config.items() if key != "auto_map"}


def safe_settings(config: Mapping[str, Any], source: object, *, standard: bool) -> Forms:
    """Return the usable forms, best first, or raise if there is none."""
    if not isinstance(kind := config.get("model_type"), str):
        raise refusal(source, "its config.json has no model_type")
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        why = f"it is quantized already{f', with {method!r:.40}' if method else ''}"
        raise refusal(source, f"{why}. Start from the model that it was made from")
    for name, value in config.items():
        for pattern, most in _LIMITS.items():
            if isinstance(value, int | float) and value > most and re.search(pattern, name):
                raise refusal(source, f"its {name!r:.60} is {value:,}, but the limit is {most:,}")
    forms = known().get(kind, {})
    if not (forms := {f: forms[f] for f in ("fused", "standard")[standard:] if f in forms}):
        why = f"the architecture {kind!r:.60} is not one whose graph is known to be right"
        raise refusal(source, f"{why}. Export it with Optimum, and convert the .onnx file")
    return forms


@cache
def known() -> dict[str, Forms]:
    return dict(json.loads(TABLE.read_bytes()))


def refusal(source: object, why: str) -> ModelError:
    return ModelError(f"{source} cannot be converted: {why}.")
