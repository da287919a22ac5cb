"""Find a batch's models and side files, and give each a place in the output."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from convert_large.pipeline import ConversionError, ModelError, OutputError
from convert_large.stages import names
from convert_large.stages.boundary import Boundary

_SIDE_SUFFIXES = (
    ".json", ".txt", ".model", ".spm", ".tiktoken", ".vocab", ".bpe", ".codes", ".jinja",
    ".yaml", ".yml", ".md", "license", "notice",
)  # fmt: skip
_NOT_SIDE_SUFFIXES = (names.MANIFEST_SUFFIX, ".safetensors.index.json", ".bin.index.json")


@dataclass
class Entry:
    source: Path
    target: Path
    """Relative to the batch's output."""
    is_model: bool = True
    error: ConversionError | None = None


@dataclass(eq=False)
class _Source:
    parents: tuple[str, ...]
    """The folder names that can set it apart from a namesake, outermost first."""
    depth: int
    entries: list[Entry] = field(default_factory=list)

    def target(self, entry: Entry) -> Path:
        return Path(*self.parents[len(self.parents) - self.depth :], entry.target)


def find_entries(paths: Sequence[Path], output: Path) -> list[Entry]:
    unique = {Path(os.path.abspath(path)): path for path in paths}
    # What lies in a folder of the batch is converted with that folder.
    folders = {absolute for absolute in unique if os.path.isdir(absolute)}
    scans = {absolute: list(_scan(unique[absolute], output)) for absolute in folders}
    covered = {
        Path(os.path.abspath(entry.source))
        for entries in scans.values()
        for entry in entries
        if entry.error is None
    }
    sources = []
    for absolute, path in unique.items():
        if absolute in folders:
            depth = min(len(unique) > 1, len(absolute.parts) - 1)
            sources.append(_Source(absolute.parts[1:], depth, scans[absolute]))
        elif absolute not in covered:
            entry = Entry(path, Path(names.model_name(path.stem)))
            sources.append(_Source(absolute.parts[1:-1], 0, [entry]))
    return _set_apart(sources)


def _scan(root: Path, output: Path) -> Iterator[Entry]:
    models, others, problems = [], [], []

    def unreadable(error: OSError) -> None:
        problems.append((Path(error.filename), f"cannot be read: {error.strerror}"))

    real_output = os.path.realpath(output)
    for folder, subfolders, files in os.walk(root, onerror=unreadable):
        subfolders[:] = [
            name
            for name in sorted(subfolders)
            if not name.startswith(".") and os.path.realpath(Path(folder, name)) != real_output
        ]
        for path in (Path(folder, name) for name in subfolders):
            if path.is_symlink() and any(path.glob("*.onnx")):
                problems.append((path, "is a link to a folder. Name it as a source of its own"))
        for name in sorted(name for name in files if not name.startswith(".")):
            if name.lower().endswith(".onnx"):
                models.append(Path(folder, name))
            elif name.lower().endswith(_SIDE_SUFFIXES) and not name.endswith(_NOT_SIDE_SUFFIXES):
                others.append(Path(folder, name))
    if not models:
        others.clear()
        problems = problems or [(root, "holds no .onnx file")]
    for path in models:
        yield Entry(path, path.relative_to(root).with_suffix(".onnx"))
    boundary = Boundary(root, models)
    for path in others:
        outside = ModelError(f"{path} is a link out of its folder, so it was not copied.")
        yield Entry(path, path.relative_to(root), False, None if path in boundary else outside)
    for path, problem in problems:
        yield Entry(path, path.relative_to(root), False, ModelError(f"{path} {problem}."))


def _set_apart(sources: list[_Source]) -> list[Entry]:
    """Put namesakes below as many of their parent folders' names as it takes."""
    while True:
        claims: dict[str, list[tuple[_Source, Entry]]] = defaultdict(list)
        for source in sources:
            for entry in source.entries:
                # Macs and Windows take names that differ in case for one.
                claims[str(source.target(entry)).casefold()].append((source, entry))
        deeper = {
            source
            for claimants in claims.values()
            if len({source.parents for source, _ in claimants}) > 1
            for source, _ in claimants
            if source.depth < len(source.parents)
        }
        if not deeper:
            break
        for source in deeper:
            source.depth += 1
    for (_, first), *later in claims.values():
        for _, entry in later:
            entry.error = OutputError(f"{entry.source} would get the same name as {first.source}.")
    return [
        Entry(entry.source, source.target(entry), entry.is_model, entry.error)
        for source in sources
        for entry in source.entries
    ]
