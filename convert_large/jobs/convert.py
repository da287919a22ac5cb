"""`convert()`: the standard pipeline for one model."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Unpack

from onnx import ModelProto

from convert_large.jobs.blocking import blocking
from convert_large.jobs.folders.browser import (
    browser_stem,
    complete_folder,
    for_browser,
    models_folder,
)
from convert_large.jobs.options import Options, with_defaults
from convert_large.jobs.recipe import middle_stages
from convert_large.jobs.resources import Resources, with_resources
from convert_large.jobs.sources import loader_for
from convert_large.pipeline import ModelError, Pipeline, Report
from convert_large.pipeline.events import Listener
from convert_large.pipeline.storage import Location, StrLocation, absolute, is_folder, locate
from convert_large.stages import Loader, Writer
from convert_large.stages.loader.model_file import advice_for_folder

if TYPE_CHECKING:
    from convert_large.jobs.calibrate import Calibrated
    from convert_large.jobs.folders.checkpoints import SideFiles


async def convert(
    source: StrLocation | ModelProto,
    output: StrLocation,
    *,
    base_dir: StrLocation | None = None,
    listeners: Iterable[Listener] = (),
    **options: Unpack[Options],
) -> Report:
    """Convert a model or a checkpoint into the folder `output`, or to that `.onnx` file.

    `base_dir` is where a ModelProto's external data lies.
    """
    settings = with_defaults(options)

    def ends() -> tuple[Loader, Location]:
        model = source if isinstance(source, ModelProto) else shareable(source, settings)
        folder, name = shareable(output, settings), None
        if str(output).endswith(".onnx"):
            folder, name = folder.parent, folder.stem
        loader = loader_for(model, settings, name=name, base_dir=base_dir)
        with suppress(OSError):  # The Loader will say why it cannot be read.
            if loader.path and not loader.path.name.endswith(".onnx") and is_folder(loader.path):
                advice = advice_for_folder(loader.path)
                raise ModelError(f"{advice} For all models below it, use `convert-large batch`.")
        if for_browser(settings) and name is None:
            loader.stem, folder = browser_stem(loader.stem, settings), models_folder(folder)
        return loader, folder

    async def job(resources: Resources) -> Report:
        loader, folder = await resources.threads.run(ends)
        report = await convert_one(loader, folder, settings, resources)
        if for_browser(settings) and not report.dry_run:
            await resources.threads.run(complete_folder, loader.path, report)
        return report

    return await with_resources(settings, listeners, job)


def shareable(where: StrLocation, options: Options) -> Location:
    """A cluster's workers have other current folders than ours."""
    return absolute(locate(where)) if options["cluster"] else locate(where)


async def convert_one(
    loader: Loader, folder: Location, options: Options, resources: Resources
) -> Report:
    side_files = await resources.threads.run(_side_files, loader, folder, options)

    async def pipeline(found: Calibrated | None, listeners: list[Listener]) -> Pipeline:
        overwrite, direct_io = options["overwrite"], options["direct_io"]
        return Pipeline(
            loader,
            *side_files,
            *await resources.threads.run(middle_stages, options, found),  # It may load modules.
            Writer(folder, overwrite=overwrite, direct_io=direct_io, spared=resources.spared),
            max_memory=resources.pool,
            workers=options["workers"],
            listeners=listeners,
            cluster=resources.client,
        )

    if options["calibrate"] is not None:
        from convert_large.jobs.calibrate.conversion import convert_calibrated

        report = await convert_calibrated(loader, folder, options, resources, pipeline)
    else:
        job = await pipeline(None, resources.listeners)
        report = await (job.dry_run() if options["dry_run"] else job.run())
    for stage in () if report.dry_run else side_files:
        await resources.threads.run(stage.add)
    return report


def _side_files(loader: Loader, folder: Location, options: Options) -> list[SideFiles]:
    if type(loader) is Loader:
        return []
    from convert_large.jobs.folders.checkpoints import SideFiles

    return [SideFiles(loader, folder, options)]


convert_sync = blocking(convert)
