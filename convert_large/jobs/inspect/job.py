"""`inspect()`: the Loader and the Statistics sink, and a plan for each `dtype`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from copy import deepcopy

from onnx import ModelProto

from convert_large.jobs.blocking import blocking
from convert_large.jobs.garbage import Collector
from convert_large.jobs.inspect.result import Inspection, summarise
from convert_large.jobs.options import with_defaults
from convert_large.jobs.recipe import DTYPES, middle_stages
from convert_large.jobs.sources import loader_for
from convert_large.pipeline import Chunk, ConversionError, Pipeline, Plan, Run, Sink, Source
from convert_large.pipeline.events import Listener
from convert_large.pipeline.numbers.sizes import Size
from convert_large.pipeline.running.threads import Threads, in_own_task
from convert_large.pipeline.storage import StrLocation, local_path
from convert_large.stages import Loader, Statistics
from convert_large.stages.writer.graph_file import GraphFile

_PICTURES = 8


async def inspect(
    model: StrLocation | ModelProto,
    *,
    values: bool = True,
    html: str | os.PathLike[str] | None = None,
    max_memory: Size | None = None,
    workers: int | None = None,
    listeners: Iterable[Listener] = (),
) -> Inspection:
    """Describe a model. Without `values`, only its graph is read. `html` is a page to write."""

    class Checking(Statistics):
        def plan(self, plan: Plan) -> None:
            super().plan(plan)
            if html is not None:
                from convert_large.jobs.inspect.page import check_place

                check_place(local_path(html, "`html`"), plan.source_files)

    async def run() -> Inspection:
        with Threads() as threads:
            loader = _LoadOnce(await threads.run(loader_for, model))
        statistics = Checking(_PICTURES if html is not None else 0)
        pipeline = Pipeline(
            loader, statistics, max_memory=max_memory, workers=workers, listeners=listeners
        )
        await (pipeline.run() if values else pipeline.dry_run())
        assert loader.first
        sizes, garbage = {}, Collector()
        with Threads() as threads:
            for dtype in DTYPES:
                await threads.run(garbage.collect)
                sizes[dtype] = await _converted_size(loader, dtype)
            result = await threads.run(summarise, loader.first, statistics.figures, sizes)
            if html is not None:
                from convert_large.jobs.inspect.page import write_page

                page, sources = local_path(html, "`html`"), loader.first.source_files
                await threads.run(write_page, page, result, statistics, sources)
        return result

    return await in_own_task(run)


class _LoadOnce(Source):
    """Gives each later plan a copy of the first, as reading a graph may take many requests."""

    borrows = True
    first: Plan | None = None

    def __init__(self, loader: Loader) -> None:
        self._loader, self.concurrency = loader, loader.concurrency

    def plan(self, plan: Plan) -> None:
        if self.first is None:
            self._loader.plan(plan)
            self.first, self._origins = plan, [tensor.origin for tensor in plan.tensors]
        else:
            origins = iter(self._origins)
            plan.load(deepcopy(self.first.model), self.first.name, lambda _: next(origins))

    def process(self, chunk: Chunk) -> None:
        self._loader.process(chunk)

    def finish(self, run: Run) -> None:
        self._loader.finish(run)


class _Measure(Sink):
    size = 0

    def plan(self, plan: Plan) -> None:
        self.size = GraphFile(plan).size + sum(plan.shards.values())


async def _converted_size(loader: Source, dtype: str) -> int | None:
    measure = _Measure()
    try:
        stages = middle_stages(with_defaults({"dtype": dtype}))
        await Pipeline(loader, *stages, measure, max_memory=2**62).dry_run()
    except ConversionError:
        return None
    return measure.size


inspect_sync = blocking(inspect)
