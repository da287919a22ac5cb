"""The folder that transformers.js loads: `config.json`, a tokenizer and `onnx/model_q4.onnx`."""

from __future__ import annotations

import re
import threading
from pathlib import Path
from typing import TypeVar

from convert_large.jobs.folders.configs import CONFIG, TEMPLATE, Counts, with_counts
from convert_large.jobs.folders.side_files import copy_side_file, is_side_file, read_side_file
from convert_large.jobs.options import Options
from convert_large.pipeline import OutputError, Report
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.storage import Location, exists, is_file, is_remote
from convert_large.pipeline.storage.access import Access
from convert_large.pipeline.storage.boundary import Boundary
from convert_large.pipeline.storage.folders import replace_file

MODELS = "onnx"
_SUFFIX = re.compile(r"_(fp16|u?int8|quantized|bnb4|q[124](f16)?)$")
_Folder = TypeVar("_Folder", Path, Location)
_merging = threading.Lock()


def for_browser(options: Options) -> bool:
    return options["naming"] == "transformers-js"


def models_folder(folder: _Folder) -> _Folder:
    return folder if folder.name == MODELS else folder / MODELS


def browser_stem(stem: str, options: Options) -> str:
    """Return the stem with the suffix that transformers.js's `dtype` looks for."""
    had = match[1] if (match := _SUFFIX.search(stem)) else ""
    is_half = "fp16" in (options["dtype"], options["compute"], had)
    if had in ("", "fp16"):
        plain = "_fp16" if is_half else ""
        suffix = {"int4": "_q4f16" if is_half else "_q4", "int8": "_int8"}.get(
            options["dtype"] or "", plain
        )
        return _SUFFIX.sub("", stem) + suffix
    return stem + "f16" * (is_half and had in ("q1", "q2", "q4"))


def complete_folder(source: Location | None, report: Report) -> None:
    """Put one model's count of data files in the config, and add the files that are missing."""
    root = _root(report.model)
    home = _root(source) if source and not is_remote(source) else None
    files = sorted(home.iterdir()) if home and is_file(home / CONFIG) else []  # type: ignore[union-attr]
    boundary = Boundary(home, [source]) if home and source else ()
    files = [file for file in files if is_side_file(file) and is_file(file) and file in boundary]
    template = next((file for file in files if file.name == TEMPLATE), None)
    with _merging, os_errors_as(OutputError, "write to", root):
        for file in (file for file in files if not exists(root / file.name)):
            copy_side_file(
                file, root / file.name, None, overwrite=False, dry_run=False, template=template
            )
        present = read_side_file(root / CONFIG) if is_file(root / CONFIG) else b"{}"
        counts = Counts(True, {report.model.name: len(report.files) - 1})
        if (content := with_counts(present, present, counts, root / CONFIG)) != present:
            replace_file(root / CONFIG, content, Access.of([root / CONFIG]))


def _root(model: Location) -> Location:
    return model.parent.parent if model.parent.name == MODELS else model.parent
