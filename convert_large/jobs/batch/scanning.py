"""Look through one folder for its models, and the files that travel with them."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, field

from convert_large.jobs.folders.side_files import is_side_file, named_by_genai
from convert_large.jobs.sources import is_checkpoint
from convert_large.pipeline import ModelError, OutputError
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.storage import Location, file_names, parents
from convert_large.pipeline.storage.folders import visible_files
from convert_large.pipeline.storage.manifest import Manifest
from convert_large.stages.loader.model_file import files_named_by

_DATA = re.compile(r"\.onnx[._]data(_\d+)?$|\.manifest\.json$")


@dataclass
class Scan:
    models: list[Location] = field(default_factory=list)
    checkpoints: list[Location] = field(default_factory=list)
    side_files: list[Location] = field(default_factory=list)
    earlier_outputs: list[Location] = field(default_factory=list)
    """Models that were converted from others in the folder."""
    left_out: list[Location] = field(default_factory=list)
    problems: list[tuple[Location, str]] = field(default_factory=list)


def scan(root: Location, output: Location) -> Scan:
    found = Scan()
    with os_errors_as(ModelError, "list", root):
        files = list(visible_files(root, output, lambda *problem: found.problems.append(problem)))
    models = [file for file in files if file.name.lower().endswith(".onnx")]
    if not models:  # Beside an export, a checkpoint is only what that was made from.
        folders = (file.parent for file in files if file.name == "config.json")
        found.checkpoints = list(filter(is_checkpoint, folders))
    if not (models or found.checkpoints or found.problems):
        found.problems.append((root, "holds no .onnx file and no checkpoint"))
    skipped = _earlier_outputs(models, set(files))
    found.models = [model for model in models if model not in skipped]
    found.earlier_outputs = [model for model in models if model in skipped]
    output_folders = {folder for model in skipped for folder in parents(model)}
    output_folders -= {folder for model in found.models for folder in parents(model)}
    others = [f for f in files if models and not f.name.lower().endswith(".onnx")]
    others = [file for file in others if output_folders.isdisjoint(parents(file))]
    named = {n for file in others if file.name == "genai_config.json" for n in named_by_genai(file)}
    unknown = {file for file in others if not is_side_file(file) and not _DATA.search(file.name)}
    for model in models:
        unknown -= files_named_by(model) if unknown else set()
    found.side_files = [
        file for file in others if is_side_file(file) or (file in unknown and file in named)
    ]
    found.left_out = [file for file in others if file in unknown and file not in named]
    return found


def _earlier_outputs(models: list[Location], files: set[Location]) -> set[Location]:
    """Return those whose manifest names a source that is here: an original, or one higher up."""
    made_from = {model: _source_name(model, files) for model in models}

    def rank(model: Location) -> int:
        return sum(1 for _ in parents(model)) if made_from[model] else 0

    best: dict[str, int] = {}
    for model in models:
        best[model.name] = min(best.get(model.name, rank(model)), rank(model))
    return {model for model in models if best.get(made_from[model], rank(model)) < rank(model)}


def _source_name(model: Location, files: set[Location]) -> str:
    if (path := model.with_name(file_names.manifest_name(model.stem))) in files:
        with suppress(OutputError, LookupError, TypeError):
            return str(Manifest.read(path).settings[0]["identity"]["source"])
    return ""
