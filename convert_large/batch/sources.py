"""Find a batch's models and side files, and give each a place in the output."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from convert_large.pipeline import ConversionError, ModelError, OutputError
from convert_large.pipeline.errors import os_errors_as
from convert_large.stages import names
from convert_large.stages.storage import Location, Url, is_folder
from convert_large.stages.storage.boundary import Boundary

_SIDE_SUFFIXES = (
    ".json", ".txt", ".model", ".spm", ".tiktoken", ".vocab", ".bpe", ".codes", ".jinja",
    ".yaml", ".yml", ".md", "license", "notice",
)  # fmt: skip
_NOT_SIDE_SUFFIXES = (names.MANIFEST_SUFFIX, ".safetensors.index.json", ".bin.index.json")


@dataclass
class Entry:
    source: Location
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


def find_entries(paths: Sequence[Location], output: Location) -> list[Entry]:
    unique = {_parts(path): path for path in paths}
    # What lies in a folder of the batch is converted with that folder.
    folders = {absolute for absolute in unique if is_folder(unique[absolute])}
    scans = {absolute: list(_scan(unique[absolute], output)) for absolute in folders}
    covered = {
        _parts(entry.source)
        for entries in scans.values()
        for entry in entries
        if entry.error is None
    }
    sources = []
    for absolute, path in unique.items():
        if absolute in folders:
            depth = min(len(unique) > 1, len(absolute))
            sources.append(_Source(absolute, depth, scans[absolute]))
        elif absolute not in covered:
            entry = Entry(path, Path(names.model_name(path.stem)))
            sources.append(_Source(absolute[:-1], 0, [entry]))
    return _set_apart(sources)


def _parts(location: Location) -> tuple[str, ...]:
    """Return the names on the way to a source, which identify it."""
    if isinstance(location, Url):
        return tuple(part for part in re.split(r"[:/\\]+", str(location)) if part.strip("."))
    return Path(os.path.abspath(location)).parts[1:]


def _scan(root: Location, output: Location) -> Iterator[Entry]:
    problems: list[tuple[Location, str]] = []
    files = list(_walk(root, output, problems) if isinstance(root, Path) else _list(root, output))
    models = [file for file in files if file.name.lower().endswith(".onnx")]
    if not models and not problems:
        problems.append((root, "holds no .onnx file"))
    links = [model for model in models if isinstance(model, Path)]
    boundary = Boundary(root, links) if isinstance(root, Path) else ()

    def relative(file: Location) -> Path:
        return Path(*_parts(file)[len(_parts(root)) :])

    for file in models:
        yield Entry(file, relative(file).with_suffix(".onnx"))
    for file in files if models else ():
        if file.name.lower().endswith(_SIDE_SUFFIXES) and not file.name.endswith(
            _NOT_SIDE_SUFFIXES
        ):
            if isinstance(file, Path) and file not in boundary:
                problems.append((file, "is a link out of its folder, so it was not copied"))
            else:
                yield Entry(file, relative(file), is_model=False)
    for file, problem in problems:
        yield Entry(file, relative(file), False, ModelError(f"{file} {problem}."))


def _walk(root: Path, output: Location, problems: list[tuple[Location, str]]) -> Iterator[Location]:
    def unreadable(error: OSError) -> None:
        problems.append((Path(error.filename), f"cannot be read: {error.strerror}"))

    real_output = os.path.realpath(str(output))
    for folder, subfolders, files in os.walk(root, onerror=unreadable):
        subfolders[:] = [
            name
            for name in sorted(subfolders)
            if not name.startswith(".") and os.path.realpath(Path(folder, name)) != real_output
        ]
        for path in (Path(folder, name) for name in subfolders):
            if path.is_symlink() and any(path.glob("*.onnx")):
                problems.append((path, "is a link to a folder. Name it as a source of its own"))
        yield from (Path(folder, name) for name in sorted(files) if not name.startswith("."))


def _list(root: Url, output: Location) -> Iterator[Location]:
    with os_errors_as(ModelError, "list", root):
        files = sorted(root.files_below(), key=str)
    for file in files:
        is_hidden = any(part.startswith(".") for part in file.path.relative_to(root.path).parts)
        is_output = str(output).startswith(f"{root}/") and str(file).startswith(f"{output}/")
        if not is_hidden and not is_output:
            yield file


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
