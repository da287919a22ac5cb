"""`convert_batch()`: run a batch's conversions, and let no failure stop the rest."""

from __future__ import annotations

import os
import traceback
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from convert_large.batch.lists import read_list
from convert_large.batch.side_files import CONFIG, copy_side_file
from convert_large.batch.sources import Entry, find_entries
from convert_large.blocking import blocking
from convert_large.conversion import StrPath, convert_one
from convert_large.options import Options
from convert_large.pipeline import (
    BufferPool,
    ConversionError,
    Ended,
    Event,
    Pipeline,
    Queued,
    Report,
    SettingsError,
)
from convert_large.pipeline.events import Listener
from convert_large.pipeline.threads import Threads, task_group
from convert_large.recipe import middle_stages
from convert_large.stages import Loader
from convert_large.stages.writer import checks
from convert_large.trace import traced

# One model plans or commits while the other streams. Each more would cost a graph's memory.
_AT_ONCE = 2


@dataclass(frozen=True)
class BatchItem:
    source: Path
    target: Path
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
    sources: StrPath | Iterable[StrPath],
    output: StrPath,
    *,
    from_file: StrPath | Iterable[StrPath] = (),
    listeners: Iterable[Listener] = (),
    **options: Any,
) -> BatchReport:
    """Convert model files and folders, and those that the `from_file` lists name.

    `options` are the fields of `Options`. A model's failure is in the report, and is not raised.
    """
    batch = _Batch(Path(output), Options(**options))
    job = partial(batch.run, _paths(sources), _paths(from_file))
    return await traced(batch.options.trace, listeners, job)


class _Batch:
    def __init__(self, output: Path, options: Options) -> None:
        self._output, self.options = output, options
        self._pool = BufferPool(options.max_memory)
        # Bad options are one error, not one per model.
        Pipeline(*middle_stages(options), workers=options.workers)

    async def run(
        self, sources: list[Path], lists: list[Path], listeners: list[Listener]
    ) -> BatchReport:
        with Threads() as threads:
            entries = await threads.run(self._find, sources, lists)
            models = await self._convert([e for e in entries if e.is_model], listeners)
            others = [entry for entry in entries if not entry.is_model]
            counts = self._shard_counts(models, others)
            copies = [await threads.run(self._copy, entry, counts) for entry in others]
        return BatchReport(tuple(models), tuple(copies))

    def _find(self, sources: list[Path], lists: list[Path]) -> list[Entry]:
        paths = sources + [path for list_path in lists for path in read_list(list_path)]
        if not paths:
            raise SettingsError("the batch has no sources. Name some, and the output folder last.")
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
        remaining = enumerate(entries)

        async def work() -> None:
            for index, entry in remaining:
                items[index] = await self._convert_entry(entry, listeners)

        for listener in listeners:
            for entry in entries:
                listener(Queued(str(entry.target)))
        async with task_group() as tasks:
            for _ in range(_AT_ONCE):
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
            heard = [relabel] if listeners else []
            report = await convert_one(loader, target.parent, self.options, self._pool, heard)
        except Exception as error:
            # Its frames hold the model's graph, for as long as the report lives.
            traceback.clear_frames(error.__traceback__)
            return replace(item, error=error)
        return replace(item, report=report)

    def _shard_counts(
        self, models: list[BatchItem], others: list[Entry]
    ) -> dict[Path, dict[str, int]]:
        """Return, for each config, the file counts of the models at or below its folder."""
        counts: dict[Path, dict[str, int]] = defaultdict(dict)
        configs = {entry.source for entry in others if entry.source.name == CONFIG}
        for item in models if self.options.naming == "transformers-js" else ():
            above = (folder / CONFIG for folder in item.source.parents)
            if item.report and (config := next(filter(configs.__contains__, above), None)):
                counts[config][item.target.name] = len(item.report.files) - 1
        return counts

    def _copy(self, entry: Entry, counts: dict[Path, dict[str, int]]) -> BatchItem:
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


def _paths(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))


convert_batch_sync = blocking(convert_batch)
