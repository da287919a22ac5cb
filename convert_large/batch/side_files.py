"""Copy the config and tokenizer files that travel with a folder's models."""

from __future__ import annotations

import filecmp
import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from convert_large.pipeline import ModelError, OutputError
from convert_large.pipeline.errors import os_errors_as
from convert_large.stages.writer import checks, disk

CONFIG = "config.json"
_SECTION, _KEY = "transformers.js_config", "use_external_data_format"


def copy_side_file(
    source: Path, target: Path, shard_counts: Mapping[str, int], *, overwrite: bool, dry_run: bool
) -> None:
    """Copy a file, or with `shard_counts` a transformers.js config that is to hold them."""
    if not os.path.isfile(source):
        raise ModelError(f"{source} is not a regular file, so it was not copied.")
    checks.check_spares_source([target], [source])
    with os_errors_as(OutputError, "copy to", target):
        content = _config_with(source, shard_counts) if shard_counts else None
        if os.path.isfile(target):
            if content == target.read_bytes() if content else filecmp.cmp(source, target, False):
                return
            overwrite = overwrite or (target.name == CONFIG and _differ_in_counts(source, target))
        checks.check_way_is_clear([target], overwrite=overwrite)
        if not dry_run:
            _replace(target, source, content)


def _replace(target: Path, source: Path, content: bytes | None) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.copy")
    partial.unlink(missing_ok=True)
    with partial.open("xb") as copy, source.open("rb") as original:
        if content:
            copy.write(content)
        else:
            shutil.copyfileobj(original, copy)
        copy.flush()
        disk.sync(copy.fileno())
    partial.replace(target)
    disk.sync_folder(target.parent)


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(config, dict) or not isinstance(config.setdefault(_SECTION, {}), dict):
        raise ModelError(f"{path} is not a model's config, so it cannot hold the shard counts.")
    return config


def _config_with(path: Path, shard_counts: Mapping[str, int]) -> bytes:
    config = _read_config(path)
    earlier = config[_SECTION].get(_KEY)
    config[_SECTION][_KEY] = (earlier if isinstance(earlier, dict) else {}) | dict(shard_counts)
    return (json.dumps(config, indent=2) + "\n").encode()


def _differ_in_counts(*paths: Path) -> bool:
    """Whether configs are the same but for the counts, which grow as more models succeed."""
    with suppress(ModelError):
        first, second = configs = [_read_config(path) for path in paths]
        for config in configs:
            config[_SECTION].pop(_KEY, None)
        return first == second
    return False
