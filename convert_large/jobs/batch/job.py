"""`convert_batch()`: run a batch's conversions, and let no failure stop the rest."""

from __future__ import annotations

import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Unpack

from convert_large.jobs.batch.lists import read_list
from convert_large.jobs.batch.sources import BatchFile, find_entries
from convert_large.jobs.blocking import blocking
from convert_large.jobs.convert import convert_one, shareable
from convert_large.jobs.folders.browser import MODELS, complete_folder, for_browser
from convert_large.jobs.folders.configs import CONFIG, TEMPLATE, TOKENIZER_CONFIG, Counts
from convert_large.jobs.folders.side_files import copy_side_file
from convert_large.jobs.garbage import Collector
from convert_large.jobs.options import Options, with_defaults
from convert_large.jobs.recipe import middle_stages
from convert_large.jobs.resources import Resources, with_resources
from convert_large.jobs.sources import loader_for
from convert_large.pipeline import (
    ConversionError,
    Ended,
    Event,
    ModelError,
    OutputError,
    Pipeline,
    Queued,
    Report,
    SettingsError,
)
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.events import Listener
from convert_large.pipeline.running.threads import task_group
from convert_large.pipeline.storage import (
    Location,
    StrLocation,
    checks,
    exists,
    is_file,
    is_remote,
    locate,
    parents,
)
from convert_large.pipeline.storage.access import Access
from convert_large.pipeline.storage.boundary import Boundary
from convert_large.pipeline.storage.folders import make_folder
from convert_large.stages.loader.model_file import files_named_by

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
    skipped: tuple[Location, ...] = ()
    """Models in a source folder that were converted from others there."""
    left_out: tuple[Location, ...] = ()
    """Other files there that were not copied."""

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
    **options: Unpack[Options],
) -> BatchReport:
    """Convert model files and folders, and those that the `from_file` lists name.

    A model's failure is in the report, and is not raised.
    """
    settings = with_defaults(options)

    async def job(resources: Resources) -> BatchReport:
        batch = await resources.threads.run(_Batch, output, settings, resources)
        return await batch.run(_several(sources), _several(from_file))

    return await with_resources(settings, listeners, job)


class _Batch:
    def __init__(self, output: StrLocation, options: Options, resources: Resources) -> None:
        self._output, self.options, self._resources = shareable(output, options), options, resources
        # Bad options are one error, not one per model.
        Pipeline(*middle_stages(options), workers=options["workers"])

    async def run(self, sources: list[StrLocation], lists: list[StrLocation]) -> BatchReport:
        threads = self._resources.threads
        entries, skipped, left_out = await threads.run(self._find, sources, lists)
        models = [entry for entry in entries if entry.is_model]
        items = await self._convert(models, self._resources.listeners)
        others = [entry for entry in entries if not entry.is_model]
        counts = self._shard_counts(items, others)
        converted: dict[Location | None, list[Location]] = defaultdict(list)
        for entry, item in zip(models, items, strict=True):
            converted[entry.root] += [entry.source] if item.report else []
        copies = [
            await threads.run(self._copy, entry, converted[entry.root], counts.get(entry.source))
            for entry in others
            # With none of its models converted, a folder's output stays as it was.
            if entry.error or converted[entry.root]
        ]
        return BatchReport(tuple(items), tuple(copies), tuple(skipped), tuple(left_out))

    def _find(
        self, sources: list[StrLocation], lists: list[StrLocation]
    ) -> tuple[list[BatchFile], list[Location], list[Location]]:
        sources += [source for path in lists for source in read_list(locate(path))]
        paths = [shareable(source, self.options) for source in sources]
        if not paths:
            raise SettingsError("the batch has no sources. Name some, and the output folder last.")
        checks.check_writable(self._output)
        checks.check_room(self._output, 0)
        entries, skipped, left_out = find_entries(paths, self._output, self.options)
        # Each Writer spares its own source, but knows nothing of the other models.
        files = [entry.source for entry in entries]
        if self.options["overwrite"] and (is_remote(self._output) or exists(self._output)):
            files += self._data_files(entry.source for entry in entries if entry.is_model)
        self._resources.spared = inputs = checks.identities(files)
        for entry in entries:
            for inode, target in checks.identities([self._output / entry.target]).items():
                if inode in inputs and not entry.error:
                    entry.error = checks.replaces_source(target, inputs[inode])
        return entries, skipped, left_out

    def _data_files(self, models: Iterable[Location]) -> Iterator[Location]:
        garbage = Collector()
        for model in models:
            yield from files_named_by(model)
            garbage.collect()

    def _mirror_folders(self, entry: BatchFile) -> None:
        """Make the folders on the way to a target, no more open than those that they mirror."""
        target = self._output / entry.target
        if entry.root is None or self.options["dry_run"]:
            return
        depth = [*parents(entry.source)].index(entry.root) + 1
        if entry.is_model and target.parent.name == MODELS and for_browser(self.options):
            is_added = entry.source.parent == entry.root or entry.source.parent.name != MODELS
            target = target.parent if is_added else target
        pairs = list(zip(parents(entry.source), parents(target), strict=False))[:depth]
        with os_errors_as(OutputError, "write to", target.parent):
            for original, folder in reversed(pairs):
                make_folder(folder, Access.of([original]))

    async def _convert(
        self, entries: list[BatchFile], listeners: list[Listener]
    ) -> list[BatchItem]:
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
            for _ in range(_AT_ONCE_ON_A_CLUSTER if self._resources.client else _AT_ONCE):
                tasks.start_soon(work)
        return [items[index] for index in range(len(entries))]

    async def _convert_entry(self, entry: BatchFile, listeners: Sequence[Listener]) -> BatchItem:
        def relabel(event: Event) -> None:
            event = replace(event, model=str(entry.target))
            for listener in listeners:
                listener(event)

        target = self._output / entry.target
        item = BatchItem(entry.source, target, error=entry.error)
        if entry.error:
            relabel(Ended(""))
            return item
        try:
            reading = partial(loader_for, entry.source, self.options, name=entry.target.stem)
            loader = await self._resources.threads.run(reading)
            await self._resources.threads.run(self._mirror_folders, entry)
            resources = replace(self._resources, listeners=[relabel] if listeners else [])
            report = await convert_one(loader, target.parent, self.options, resources)
            if for_browser(self.options) and not (entry.root or report.dry_run):
                await resources.threads.run(complete_folder, loader.path, report)
        except Exception as error:
            # Its frames hold the model's graph, for as long as the report lives.
            traceback.clear_frames(error.__traceback__)
            return replace(item, error=error)
        return replace(item, report=report)

    def _shard_counts(
        self, models: list[BatchItem], others: list[BatchFile]
    ) -> dict[Location, Counts]:
        """Return, for each config, the file counts of the models at or below its folder."""
        counts: dict[Location, Counts] = defaultdict(lambda: Counts(for_browser(self.options)))
        configs = {entry.source for entry in others if entry.source.name == CONFIG}
        for item in models:
            above = (folder / CONFIG for folder in parents(item.source))
            if config := next(filter(configs.__contains__, above), None):
                if item.report:
                    counts[config].converted[item.target.name] = len(item.report.files) - 1
                else:
                    counts[config].failed.append(item.target.name)
        return counts

    def _copy(
        self, entry: BatchFile, converted: list[Location], counts: Counts | None
    ) -> BatchItem:
        item = BatchItem(entry.source, self._output / entry.target, error=entry.error)
        if entry.error:
            return item
        try:
            boundary = Boundary(entry.root or entry.source.parent, converted)
            if entry.source not in boundary:
                raise ModelError(
                    f"{entry.source} is a link out of its folder, so it was not copied."
                )
            self._mirror_folders(entry)
            settings = {"overwrite": self.options["overwrite"], "dry_run": self.options["dry_run"]}
            template = entry.source.with_name(TEMPLATE)
            is_wanted = for_browser(self.options) and entry.source.name == TOKENIZER_CONFIG
            with os_errors_as(ModelError, "read", template):
                has_template = is_wanted and is_file(template) and template in boundary
            copy_side_file(
                item.source,
                item.target,
                counts,
                template=template if has_template else None,
                **settings,
            )
        except ConversionError as error:
            return replace(item, error=error)
        return item


def _several(paths: StrLocation | Iterable[StrLocation]) -> list[StrLocation]:
    return [paths] if isinstance(paths, str) or not isinstance(paths, Iterable) else list(paths)


convert_batch_sync = blocking(convert_batch)
