"""`convert()`: the standard pipeline for one model."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from onnx import ModelProto

from convert_large.blocking import blocking
from convert_large.options import Options
from convert_large.pipeline import BufferPool, Pipeline, Report
from convert_large.pipeline.events import Listener
from convert_large.recipe import middle_stages
from convert_large.stages import Loader, Writer
from convert_large.trace import traced

StrPath = str | os.PathLike[str]


async def convert(
    source: StrPath | ModelProto,
    output: StrPath,
    *,
    base_dir: StrPath | None = None,
    listeners: Iterable[Listener] = (),
    **options: Any,
) -> Report:
    """Convert a model into the folder `output`, or to that path if it ends in `.onnx`.

    `options` are the fields of `Options`. `base_dir` is where a ModelProto's external data lies.
    """
    settings = Options(**options)
    folder, name = Path(output), None
    if os.fspath(output).endswith(".onnx"):
        folder, name = folder.parent, folder.stem
    loader = Loader(source, name=name, base_dir=base_dir, direct_io=settings.direct_io)
    pool = BufferPool(settings.max_memory)
    return await traced(
        settings.trace, listeners, lambda heard: convert_one(loader, folder, settings, pool, heard)
    )


async def convert_one(
    loader: Loader, folder: Path, options: Options, pool: BufferPool, listeners: Iterable[Listener]
) -> Report:
    peaks, listeners = None, tuple(listeners)
    if options.calibrate is not None:
        from convert_large.comparison import calibrate  # It loads onnxruntime.

        middle_stages(options)  # Refuse bad options before the long run.
        peaks = await calibrate(loader, options.calibrate, listeners)
    pipeline = Pipeline(
        loader,
        *middle_stages(options, peaks),
        Writer(folder, overwrite=options.overwrite, direct_io=options.direct_io),
        max_memory=pool,
        workers=options.workers,
        listeners=listeners,
    )
    return await (pipeline.dry_run() if options.dry_run else pipeline.run())


convert_sync = blocking(convert)
