"""Copy the config and tokenizer files that travel with a folder's models."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from convert_large.pipeline import ModelError, OutputError
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.sizes import MIB
from convert_large.stages.storage import Location, Url, disk, read_small
from convert_large.stages.writer import checks

CONFIG = "config.json"
_MAX_SIZE = 128 * MIB  # The largest tokenizers have 35 MB.
_SECTION, _KEY = "transformers.js_config", "use_external_data_format"


def copy_side_file(
    source: Location,
    target: Location,
    shard_counts: Mapping[str, int],
    *,
    overwrite: bool,
    dry_run: bool,
) -> None:
    """Copy a file, or with `shard_counts` a transformers.js config that is to hold them."""
    checks.check_spares_source([target], [source])
    content = original = _read(source)
    if shard_counts:
        content = _config_with(original, source, shard_counts)
    with os_errors_as(OutputError, "copy to", target):
        if target.is_file() if isinstance(target, Path) else target.exists():
            if (present := _read(target)) == content:
                return
            overwrite = overwrite or (
                target.name == CONFIG and _differ_in_counts(original, present)
            )
        checks.check_way_is_clear([target], overwrite=overwrite)
        if not dry_run:
            _replace(target, content)


def _read(location: Location) -> bytes:
    with os_errors_as(ModelError, "read", location):
        return read_small(location, _MAX_SIZE)


def _replace(target: Location, content: bytes) -> None:
    if isinstance(target, Url):
        target.write_bytes(content)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.copy")
    partial.unlink(missing_ok=True)
    disk.write_file(partial, content)
    partial.replace(target)
    disk.sync_folder(target.parent)


def _read_config(content: bytes, path: object) -> dict[str, Any]:
    try:
        config = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(config, dict) or not isinstance(config.setdefault(_SECTION, {}), dict):
        raise ModelError(f"{path} is not a model's config, so it cannot hold the shard counts.")
    return config


def _config_with(content: bytes, path: Location, shard_counts: Mapping[str, int]) -> bytes:
    config = _read_config(content, path)
    earlier = config[_SECTION].get(_KEY)
    config[_SECTION][_KEY] = (earlier if isinstance(earlier, dict) else {}) | dict(shard_counts)
    return (json.dumps(config, indent=2) + "\n").encode()


def _differ_in_counts(*contents: bytes) -> bool:
    """Whether configs are the same but for the counts, which grow as more models succeed."""
    with suppress(ModelError):
        first, second = configs = [_read_config(content, CONFIG) for content in contents]
        for config in configs:
            config[_SECTION].pop(_KEY, None)
        return first == second
    return False
