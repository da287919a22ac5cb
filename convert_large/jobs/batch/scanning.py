"""Look through one folder for its models, and the files that travel with them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from convert_large.pipeline import ModelError, OutputError
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.storage import Location, Url, file_names, parents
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
    files = list(_walk(root, output, found) if isinstance(root, Path) else _list(root, output))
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


def _walk(root: Path, output: Location, found: Scan) -> Iterator[Location]:
    def unreadable(error: OSError) -> None:
        found.problems.append((Path(error.filename), f"cannot be read: {error.strerror}"))

    real_output = os.path.realpath(output) if isinstance(output, Path) else None
    for folder, subfolders, files in os.walk(root, onerror=unreadable):
        subfolders[:] = [
            name
            for name in sorted(subfolders)
            if not name.startswith(".") and os.path.realpath(Path(folder, name)) != real_output
        ]
        for path in (Path(folder, name) for name in subfolders):
            if path.is_symlink() and any(path.glob("*.onnx")):
                problem = "is a link to a folder. Name it as a source of its own"
                found.problems.append((path, problem))
        yield from (Path(folder, name) for name in sorted(files) if not name.startswith("."))


def _list(root: Url, output: Location) -> Iterator[Location]:
    with os_errors_as(ModelError, "list", root):
        files = sorted(root.files_below(), key=str)
    output_is_inside = root in parents(output)
    for file in files:
        is_hidden = "/." in file.path.removeprefix(root.path)
        if not is_hidden and not (output_is_inside and output in parents(file)):
            yield file
