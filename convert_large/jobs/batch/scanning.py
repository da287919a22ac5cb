"""Look through one folder for its models, and the files that travel with them."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field

from convert_large.pipeline import ModelError, OutputError
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.storage import Location, file_names, parents
from convert_large.pipeline.storage.folders import visible_files
from convert_large.pipeline.storage.manifest import Manifest

_SIDE_SUFFIXES = (
    ".json", ".txt", ".model", ".spm", ".tiktoken", ".vocab", ".bpe", ".codes", ".jinja",
    ".yaml", ".yml", ".md", "license", "notice",
)  # fmt: skip
_NOT_SIDE_SUFFIXES = (file_names.MANIFEST_SUFFIX, ".safetensors.index.json", ".bin.index.json")


@dataclass
class Scan:
    models: list[Location] = field(default_factory=list)
    side_files: list[Location] = field(default_factory=list)
    earlier_outputs: list[Location] = field(default_factory=list)
    """Models that were converted from others in the folder."""
    problems: list[tuple[Location, str]] = field(default_factory=list)


def scan(root: Location, output: Location) -> Scan:
    found = Scan()
    with os_errors_as(ModelError, "list", root):
        files = list(visible_files(root, output, lambda *problem: found.problems.append(problem)))
    models = [file for file in files if file.name.lower().endswith(".onnx")]
    if not models and not found.problems:
        found.problems.append((root, "holds no .onnx file"))
    skipped = _earlier_outputs(models, set(files))
    found.models = [model for model in models if model not in skipped]
    found.earlier_outputs = [model for model in models if model in skipped]
    output_folders = {folder for model in skipped for folder in parents(model)}
    output_folders -= {folder for model in found.models for folder in parents(model)}
    found.side_files = [
        file
        for file in (files if models else ())
        if file.name.lower().endswith(_SIDE_SUFFIXES) and not file.name.endswith(_NOT_SIDE_SUFFIXES)
        if output_folders.isdisjoint(parents(file))
    ]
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
