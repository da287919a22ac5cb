"""`convert()`: the standard pipeline for one model."""

from __future__ import annotations

from collections.abc import Iterable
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
from convert_large.pipeline import Pipeline, Report
from convert_large.pipeline.events import Listener
from convert_large.pipeline.storage import Location, StrLocation, absolute, locate
from convert_large.stages import Loader, Writer

if TYPE_CHECKING:
    from convert_large.jobs.calibrate import Calibrated


async def convert(
    source: StrLocation | ModelProto,
    output: StrLocation,
    *,
    base_dir: StrLocation | None = None,
    listeners: Iterable[Listener] = (),
    **options: Unpack[Options],
) -> Report:
    """Convert a model into the folder `output`, or to that path if it ends in `.onnx`.

    `base_dir` is where a ModelProto's external data lies.
    """
    settings = with_defaults(options)

    def ends() -> tuple[Loader, Location]:
        model = source if isinstance(source, ModelProto) else shareable(source, settings)
        folder, name = shareable(output, settings), None
        if str(output).endswith(".onnx"):
            folder, name = folder.parent, folder.stem
        elif for_browser(settings):
            name = browser_stem("model" if isinstance(model, ModelProto) else model.stem, settings)
            folder = models_folder(folder)
        return Loader(model, name=name, base_dir=base_dir, direct_io=settings["direct_io"]), folder

    async def job(resources: Resources) -> Report:
        report = await convert_one(*await resources.threads.run(ends), settings, resources)
        if for_browser(settings) and not report.dry_run:
            home = None if isinstance(source, ModelProto) else locate(source)
            await resources.threads.run(complete_folder, home, report)
        return report

    return await with_resources(settings, listeners, job)


def shareable(where: StrLocation, options: Options) -> Location:
    """A cluster's workers have other current folders than ours."""
    return absolute(locate(where)) if options["cluster"] else locate(where)


async def convert_one(
    loader: Loader, folder: Location, options: Options, resources: Resources
) -> Report:
    async def pipeline(found: Calibrated | None, listeners: list[Listener]) -> Pipeline:
        overwrite, direct_io = options["overwrite"], options["direct_io"]
        return Pipeline(
            loader,
            *await resources.threads.run(middle_stages, options, found),  # It may load modules.
            Writer(folder, overwrite=overwrite, direct_io=direct_io, spared=resources.spared),
            max_memory=resources.pool,
            workers=options["workers"],
            listeners=listeners,
            cluster=resources.client,
        )

    if options["calibrate"] is not None:
        from convert_large.jobs.calibrate.conversion import convert_calibrated

        return await convert_calibrated(loader, folder, options, resources, pipeline)
    job = await pipeline(None, resources.listeners)
    return await (job.dry_run() if options["dry_run"] else job.run())


convert_sync = blocking(convert)
