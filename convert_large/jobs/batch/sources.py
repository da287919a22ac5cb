"""Find a batch's models and side files, and give each a place in the output."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from convert_large.jobs.batch.scanning import Scan, scan
from convert_large.jobs.folders.browser import browser_stem, for_browser, models_folder
from convert_large.jobs.options import Options
from convert_large.jobs.sources import is_checkpoint
from convert_large.pipeline import ConversionError, ModelError, OutputError
from convert_large.pipeline.storage import Location, file_names, is_folder
from convert_large.pipeline.storage.folders import name_parts


@dataclass
class BatchFile:
    source: Location
    target: Path
    """Relative to the batch's output."""
    is_model: bool = True
    error: ConversionError | None = None
    root: Location | None = None
    """The folder that it was found in."""


@dataclass(eq=False)
class _Argument:
    parents: tuple[str, ...]
    """The folder names that can set it apart from a namesake, outermost first."""
    depth: int
    entries: list[BatchFile] = field(default_factory=list)

    def target(self, entry: BatchFile) -> Path:
        return Path(*self.parents[len(self.parents) - self.depth :], entry.target)


def find_entries(
    paths: Sequence[Location], output: Location, options: Options
) -> tuple[list[BatchFile], list[Location], list[Location]]:
    """Return what is to be converted or copied, the models passed over, and the files left out."""
    unique = {name_parts(path): path for path in paths}
    scans = {key: scan(path, output) for key, path in unique.items() if _is_folder(path)}
    # What lies in a folder of the batch is converted with that folder.
    covered = {name_parts(file) for s in scans.values() for file in (*s.models, *s.side_files)}
    namesakes = Counter(parts for parts, _ in unique)
    sources, seen = [], Counter[tuple[str, ...]]()
    for key, path in unique.items():
        parts = key[0]
        seen[parts] += 1
        if key in scans:
            depth = min(len(unique) > 1, len(parts))
            sources.append(_Argument(parts, depth, list(_entries(path, scans[key], options))))
        elif is_checkpoint(path):  # On a web server, which lists no folder.
            found = Scan(checkpoints=[path])
            sources.append(
                _Argument(parts, int(len(unique) > 1), list(_entries(path, found, options)))
            )
        elif key not in covered:
            # URLs that differ only in their query are numbered, since a query may be secret.
            number = (str(seen[parts]),) if namesakes[parts] > 1 else ()
            entry = BatchFile(path, _placed(Path(file_names.model_name(path.stem)), options))
            sources.append(_Argument((*parts[:-1], *number), 0, [entry]))
    skipped = [model for s in scans.values() for model in s.earlier_outputs]
    skipped = [model for model in skipped if name_parts(model) not in unique]
    return _set_apart(sources), skipped, [file for s in scans.values() for file in s.left_out]


def _placed(model: Path, options: Options) -> Path:
    if not for_browser(options):
        return model
    return models_folder(model.parent) / file_names.model_name(browser_stem(model.stem, options))


def _is_folder(location: Location) -> bool:
    with suppress(OSError):  # Its conversion will say why it cannot be read.
        return is_folder(location)
    return False


def _entries(root: Location, found: Scan, options: Options) -> Iterator[BatchFile]:
    def relative(file: Location) -> Path:
        return Path(*name_parts(file)[0][len(name_parts(root)[0]) :])

    targets = {file: _placed(relative(file).with_suffix(".onnx"), options) for file in found.models}
    # model.onnx makes a better model_fp16.onnx than the one beside it does.
    originals = {
        (file.parent, target) for file, target in targets.items() if file.stem != target.stem
    }
    for file, target in targets.items():
        if file.stem == target.stem and (file.parent, target) in originals:
            found.earlier_outputs.append(file)
        else:
            yield BatchFile(file, target, root=root)
    for folder in found.checkpoints:
        yield BatchFile(folder, _placed(relative(folder) / file_names.model_name("model"), options))
    for file in found.side_files:
        yield BatchFile(file, relative(file), is_model=False, root=root)
    for file, problem in found.problems:
        yield BatchFile(file, relative(file), False, ModelError(f"{file} {problem}."))


def _set_apart(sources: list[_Argument]) -> list[BatchFile]:
    """Put namesakes below as many of their parent folders' names as it takes."""
    while True:
        claims: dict[str, list[tuple[_Argument, BatchFile]]] = defaultdict(list)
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
        replace(entry, target=source.target(entry))
        for source in sources
        for entry in source.entries
    ]
