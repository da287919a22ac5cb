"""`convert()`: the standard pipeline for one model."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from onnx import ModelProto

from convert_large.jobs.blocking import blocking
from convert_large.jobs.options import Options
from convert_large.jobs.recipe import middle_stages
from convert_large.jobs.resources import Resources, with_resources
from convert_large.pipeline import Pipeline, Report
from convert_large.pipeline.events import Listener
from convert_large.pipeline.storage import Location, StrLocation, locate
from convert_large.stages import Loader, Writer


async def convert(
    source: StrLocation | ModelProto,
    output: StrLocation,
    *,
    base_dir: StrLocation | None = None,
    listeners: Iterable[Listener] = (),
    **options: Any,
) -> Report:
    """Convert a model into the folder `output`, or to that path if it ends in `.onnx`.

    `options` are the fields of `Options`. `base_dir` is where a ModelProto's external data lies.
    """
    settings = Options(**options)

    def ends() -> tuple[Loader, Location]:
        model = source if isinstance(source, ModelProto) else shareable(source, settings)
        folder, name = shareable(output, settings), None
        if str(output).endswith(".onnx"):
            folder, name = folder.parent, folder.stem
        return Loader(model, name=name, base_dir=base_dir, direct_io=settings.direct_io), folder

    async def job(resources: Resources) -> Report:
        return await convert_one(*await resources.threads.run(ends), settings, resources)

    return await with_resources(settings, listeners, job)


def shareable(where: StrLocation, options: Options) -> Location:
    """A cluster's workers have other current folders than ours."""
    location = locate(where)
    return location.absolute() if options.cluster and isinstance(location, Path) else location


async def convert_one(
    loader: Loader, folder: Location, options: Options, resources: Resources
) -> Report:
    middle = await resources.threads.run(middle_stages, options)  # It may load modules.
    if options.calibrate is not None:
        from convert_large.jobs.compare import calibrate

        middle = middle_stages(
            options, await calibrate(loader, options.calibrate, resources.listeners)
        )
    writer = Writer(
        folder,
        overwrite=options.overwrite,
        direct_io=options.direct_io,
        cluster=resources.cluster,
        spared=resources.spared,
    )
    pipeline = Pipeline(
        loader,
        *middle,
        writer,
        max_memory=resources.pool,
        workers=options.workers,
        listeners=resources.listeners,
    )
    return await (pipeline.dry_run() if options.dry_run else pipeline.run())


convert_sync = blocking(convert)
