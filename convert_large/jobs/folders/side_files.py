"""The configs, tokenizers, adapters and voices that travel with a folder's models."""

from __future__ import annotations

import json
from contextlib import suppress

from convert_large.jobs.folders.configs import (
    CONFIG,
    TOKENIZER_CONFIG,
    Counts,
    differ_only_in_counts,
    with_counts,
    with_template,
)
from convert_large.pipeline import ModelError, OutputError
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.numbers.sizes import MIB
from convert_large.pipeline.storage import Location, checks, file_names, is_file, read_small
from convert_large.pipeline.storage.access import Access
from convert_large.pipeline.storage.folders import replace_file

_MAX_SIZE = 128 * MIB  # The largest tokenizers have 35 MB.
_SUFFIXES = (
    ".json", ".txt", ".model", ".spm", ".tiktoken", ".vocab", ".bpe", ".codes", ".jinja",
    ".yaml", ".yml", ".md", "license", "notice", ".onnx_adapter",
)  # fmt: skip
_NOT_SUFFIXES = (file_names.MANIFEST_SUFFIX, ".safetensors.index.json", ".bin.index.json")


def is_side_file(file: Location) -> bool:
    name = file.name.lower()
    is_known = name.endswith(_SUFFIXES) or file.parent.name == "voices"
    return is_known and not name.endswith(_NOT_SUFFIXES) and not name.startswith(".")


def named_by_genai(config: Location) -> set[Location]:
    """Return every file that an onnxruntime-genai config may name, in whichever of its fields."""
    texts: list[object] = []
    with suppress(ModelError, ValueError, RecursionError):
        json.loads(read_side_file(config), object_hook=lambda fields: texts.extend(fields.values()))
    return {config.parent / text for text in texts if isinstance(text, str) and text}


def copy_side_file(
    source: Location,
    target: Location,
    counts: Counts | None,
    *,
    overwrite: bool,
    dry_run: bool,
    template: Location | None = None,
) -> None:
    """Copy a file, or with `counts` a transformers.js config that is to hold them.

    A chat `template` goes into a tokenizer's config.
    """
    checks.check_spares_source([target], [source])
    original = read_side_file(source)
    with os_errors_as(OutputError, "copy to", target):
        present = read_side_file(target) if is_file(target) else None
        content = with_counts(original, present, counts, source) if counts else original
        if template and target.name == TOKENIZER_CONFIG:
            content = with_template(content, read_side_file(template))
            overwrite |= present == original
        if present is not None:
            if present == content:
                return
            overwrite |= target.name == CONFIG and differ_only_in_counts(original, present)
        checks.check_no_conflict([target], overwrite=overwrite)
        if not dry_run:
            replace_file(target, content, Access.of([source, target]))


def read_side_file(location: Location) -> bytes:
    with os_errors_as(ModelError, "read", location):
        return read_small(location, _MAX_SIZE)
