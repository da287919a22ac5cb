"""`convert_batch()`: run a batch's conversions, and let no failure stop the rest."""

from __future__ import annotations

import os
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from convert_large.batch.lists import read_list
from convert_large.batch.side_files import CONFIG, copy_side_file
from convert_large.batch.sources import Entry, find_entries
from convert_large.blocking import blocking
from convert_large.conversion import convert_one, shareable
from convert_large.garbage import Collector
from convert_large.options import Options
from convert_large.pipeline import (
    ConversionError,
    Ended,
    Event,
    Pipeline,
    Queued,
    Report,
    SettingsError,
)
from convert_large.pipeline.events import Listener
from convert_large.pipeline.threads import task_group
from convert_large.recipe import middle_stages
from convert_large.resources import Resources, with_resources
from convert_large.stages import Loader
from convert_large.stages.storage import Location, StrLocation, Url
from convert_large.stages.writer import checks

# One model plans or commits while the other streams. Each more would cost a graph's memory.
_AT_ONCE, _AT_ONCE_ON_A_CLUSTER = 2, 16


@dataclass(frozen=True)
class BatchItem:
    source: Location
    target: Location
    report: Report | None = None
    error: Exception | None = None


@dataclass(frozen=True)
class BatchReport:
    models: tuple[BatchItem, ...]
    other_files: tuple[BatchItem, ...]
    """Config and tokenizer files, and folders that could not be used."""

    @property
    def failed(self) -> tuple[BatchItem, ...]:
        return tuple(item for item in self.models + self.other_files if item.error)

    @property
    def ok(self) -> bool:
        return not self.failed


async def convert_batch(
    sources: StrLocation | Iterable[StrLocation],
    output: StrLocation,
    *,
    from_file: StrLocation | Iterable[StrLocation] = (),
    listeners: Iterable[Listener] = (),
    **options: Any,
) -> BatchReport:
    """Convert model files and folders, and those that the `from_file` lists name.

    `options` are the fields of `Options`. A model's failure is in the report, and is not raised.
    """
    settings = Options(**options)

    async def job(resources: Resources) -> BatchReport:
        batch = await resources.threads.run(_Batch, output, settings, resources)
        return await batch.run(_several(sources), _several(from_file))

    return await with_resources(settings, listeners, job)


class _Batch:
    def __init__(self, output: StrLocation, options: Options, resources: Resources) -> None:
        self._output, self.options, self._resources = shareable(output, options), options, resources
        # Bad options are one error, not one per model.
        Pipeline(*middle_stages(options), workers=options.workers)

    async def run(self, sources: list[StrLocation], lists: list[StrLocation]) -> BatchReport:
        threads = self._resources.threads
        entries = await threads.run(self._find, sources, lists)
        models = await self._convert([e for e in entries if e.is_model], self._resources.listeners)
        others = [entry for entry in entries if not entry.is_model]
        counts = self._shard_counts(models, others)
        copies = [await threads.run(self._copy, entry, counts) for entry in others]
        return BatchReport(tuple(models), tuple(copies))

    def _find(self, sources: list[StrLocation], lists: list[StrLocation]) -> list[Entry]:
        sources += [source for path in lists for source in read_list(Path(str(path)))]
        paths = [shareable(source, self.options) for source in sources]
        if not paths:
            raise SettingsError("the batch has no sources. Name some, and the output folder last.")
        if isinstance(self._output, Path):
            checks.check_room(self._output, 0)
        entries = find_entries(paths, self._output)
        # Each Writer spares its own source, but knows nothing of the other models.
        inputs = checks.inodes(entry.source for entry in entries)
        for entry in entries:
            for inode, target in checks.inodes([self._output / entry.target]).items():
                if inode in inputs and not entry.error:
                    entry.error = checks.replaces_source(target, inputs[inode])
        return entries

    async def _convert(self, entries: list[Entry], listeners: list[Listener]) -> list[BatchItem]:
        items: dict[int, BatchItem] = {}
        remaining, garbage = enumerate(entries), Collector()

        async def work() -> None:
            for index, entry in remaining:
                items[index] = await self._convert_entry(entry, listeners)
                await self._resources.threads.run(garbage.collect)

        for listener in listeners:
            for entry in entries:
                listener(Queued(str(entry.target)))
        async with task_group() as tasks:
            for _ in range(_AT_ONCE_ON_A_CLUSTER if self._resources.cluster else _AT_ONCE):
                tasks.start_soon(work)
        return [items[index] for index in range(len(entries))]

    async def _convert_entry(self, entry: Entry, listeners: Sequence[Listener]) -> BatchItem:
        def relabel(event: Event) -> None:
            event = replace(event, model=str(entry.target))
            for listener in listeners:
                listener(event)

        target = self._output / entry.target
        item = BatchItem(entry.source, target, error=entry.error)
        if entry.error:
            relabel(Ended(""))
            return item
        loader = Loader(entry.source, direct_io=self.options.direct_io)
        try:
            resources = replace(self._resources, listeners=[relabel] if listeners else [])
            report = await convert_one(loader, target.parent, self.options, resources)
        except Exception as error:
            # Its frames hold the model's graph, for as long as the report lives.
            traceback.clear_frames(error.__traceback__)
            return replace(item, error=error)
        return replace(item, report=report)

    def _shard_counts(
        self, models: list[BatchItem], others: list[Entry]
    ) -> dict[Location, dict[str, int]]:
        """Return, for each config, the file counts of the models at or below its folder."""
        counts: dict[Location, dict[str, int]] = defaultdict(dict)
        configs = {entry.source for entry in others if entry.source.name == CONFIG}
        for item in models if self.options.naming == "transformers-js" else ():
            above = (folder / CONFIG for folder in _parents(item.source))
            if item.report and (config := next(filter(configs.__contains__, above), None)):
                counts[config][item.target.name] = len(item.report.files) - 1
        return counts

    def _copy(self, entry: Entry, counts: dict[Location, dict[str, int]]) -> BatchItem:
        item = BatchItem(entry.source, self._output / entry.target, error=entry.error)
        if entry.error:
            return item
        try:
            copy_side_file(
                item.source,
                item.target,
                counts.get(item.source, {}),
                overwrite=self.options.overwrite,
                dry_run=self.options.dry_run,
            )
        except ConversionError as error:
            return replace(item, error=error)
        return item


def _several(paths: StrLocation | Iterable[StrLocation]) -> list[StrLocation]:
    return [paths] if isinstance(paths, str | os.PathLike | Url) else list(paths)


def _parents(location: Location) -> Iterator[Location]:
    while location != location.parent:
        yield (location := location.parent)


convert_batch_sync = blocking(convert_batch)
