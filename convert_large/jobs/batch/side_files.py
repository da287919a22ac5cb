"""Copy the config and tokenizer files that travel with a folder's models."""

from __future__ import annotations

from pathlib import Path

from convert_large.jobs.batch.configs import CONFIG, Counts, differ_only_in_counts, with_counts
from convert_large.pipeline import ModelError, OutputError
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.numbers.sizes import MIB
from convert_large.pipeline.storage import Location, Url, disk, read_small
from convert_large.pipeline.storage.access import Access
from convert_large.stages.writer import checks

_MAX_SIZE = 128 * MIB  # The largest tokenizers have 35 MB.


def copy_side_file(
    source: Location,
    target: Location,
    counts: Counts | None,
    *,
    overwrite: bool,
    dry_run: bool,
) -> None:
    """Copy a file, or with `counts` a transformers.js config that is to hold them."""
    checks.check_spares_source([target], [source])
    original = _read(source)
    with os_errors_as(OutputError, "copy to", target):
        is_there = target.is_file() if isinstance(target, Path) else target.exists()
        present = _read(target) if is_there else None
        content = with_counts(original, present, counts, source) if counts else original
        if present is not None:
            if present == content:
                return
            overwrite |= target.name == CONFIG and differ_only_in_counts(original, present)
        checks.check_way_is_clear([target], overwrite=overwrite)
        if not dry_run:
            _replace(target, content, Access.of([source, target]))


def _read(location: Location) -> bytes:
    with os_errors_as(ModelError, "read", location):
        return read_small(location, _MAX_SIZE)


def _replace(target: Location, content: bytes, access: Access) -> None:
    if isinstance(target, Url):
        target.write_bytes(content)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.copy")
    partial.unlink(missing_ok=True)
    access.create(partial)
    disk.write_file(partial, content)
    partial.replace(target)
    disk.sync_folder(target.parent)
