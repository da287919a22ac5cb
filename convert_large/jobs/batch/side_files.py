"""Copy the config and tokenizer files that travel with a folder's models."""

from __future__ import annotations

from convert_large.jobs.batch.configs import CONFIG, Counts, differ_only_in_counts, with_counts
from convert_large.pipeline import ModelError, OutputError
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.numbers.sizes import MIB
from convert_large.pipeline.storage import Location, checks, is_file, read_small
from convert_large.pipeline.storage.access import Access
from convert_large.pipeline.storage.folders import replace_file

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
        present = _read(target) if is_file(target) else None
        content = with_counts(original, present, counts, source) if counts else original
        if present is not None:
            if present == content:
                return
            overwrite |= target.name == CONFIG and differ_only_in_counts(original, present)
        checks.check_no_conflict([target], overwrite=overwrite)
        if not dry_run:
            replace_file(target, content, Access.of([source, target]))


def _read(location: Location) -> bytes:
    with os_errors_as(ModelError, "read", location):
        return read_small(location, _MAX_SIZE)
