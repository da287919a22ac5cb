"""What transformers.js needs in a folder's configs: counts of data files, and the chat template."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from convert_large.pipeline import ModelError

CONFIG, TOKENIZER_CONFIG, TEMPLATE = "config.json", "tokenizer_config.json", "chat_template.jinja"
_SECTION, _KEY = "transformers.js_config", "use_external_data_format"


@dataclass
class Counts:
    """Of the models at or below a config's folder, by file name."""

    for_browser: bool
    """Whether their data files are named as transformers.js expects."""
    converted: dict[str, int] = field(default_factory=dict)
    failed: list[str] = field(default_factory=list)


def with_counts(source: bytes, present: bytes | None, counts: Counts, path: object) -> bytes:
    """Return the source's config for the output. `present` is the one that is there now."""
    if not counts.for_browser and all(_KEY.encode() not in c for c in (source, present or b"")):
        return source
    config, entries = _parse(source, path), dict[str, Any]()
    if isinstance(earlier := config[_SECTION].pop(_KEY, None), dict):
        entries |= earlier
    # What this run did not convert stays as it is, and so does its count.
    with suppress(ModelError):
        earlier = _parse(present or b"", path)[_SECTION].get(_KEY) or {}
        entries |= earlier if isinstance(earlier, dict) else dict.fromkeys(counts.failed, earlier)
    # transformers.js looks for the file's name, then for its stem, and takes neither for 0.
    stale = {*counts.converted, *(name.removesuffix(".onnx") for name in counts.converted)}
    entries = {name: count for name, count in entries.items() if name not in stale}
    if entries := entries | (counts.converted if counts.for_browser else {}):
        config[_SECTION][_KEY] = dict(sorted(entries.items()))
    return (json.dumps(config, indent=2) + "\n").encode()


def with_template(tokenizer_config: bytes, template: bytes) -> bytes:
    """transformers saves the template as a file of its own, where transformers.js does not look."""
    with suppress(ValueError, RecursionError, TypeError):
        if "chat_template" not in (config := json.loads(tokenizer_config)):
            return json.dumps(config | {"chat_template": template.decode()}, indent=2).encode()
    return tokenizer_config


def differ_only_in_counts(*contents: bytes) -> bool:
    with suppress(ModelError):
        first, second = configs = [_parse(content, CONFIG) for content in contents]
        for config in configs:
            config[_SECTION].pop(_KEY, None)
        return first == second
    return False


def _parse(content: bytes, path: object) -> dict[str, Any]:
    try:
        config = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(config, dict) or not isinstance(config.setdefault(_SECTION, {}), dict):
        raise ModelError(f"{path} is not a model's config, so it cannot hold the shard counts.")
    return config
