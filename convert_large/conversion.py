"""`convert()`: the standard pipeline for one model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from onnx import ModelProto

from convert_large.blocking import blocking
from convert_large.options import Options
from convert_large.pipeline import BufferPool, Pipeline, Plan, Report, SettingsError, Stage
from convert_large.pipeline.events import Listener
from convert_large.stages import Cast, Clip, Loader, Split, Writer
from convert_large.trace import traced

DTYPES = ("fp16", "bf16")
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


def middle_stages(options: Options, peaks: Mapping[str, float] | None = None) -> list[Stage]:
    """Return the stages between the Loader and the Writer."""
    stages = _value_stages(options, peaks)
    if options.split:
        stages.append(Split(options.max_shard_size, options.size_threshold, options.naming))
    elif options.max_shard_size is not None or options.size_threshold is not None:
        raise SettingsError("--no-split makes no shards, so it takes no shard size or threshold.")
    return stages or [Copy()]


def _value_stages(options: Options, peaks: Mapping[str, float] | None) -> list[Stage]:
    if options.dtype is None:
        for name in ("weights_only", "convert_io", "keep_op", "target", "calibrate"):
            if getattr(options, name):
                raise SettingsError(f"--{name.replace('_', '-')} needs --dtype.")
        return [Clip(options.keep)] if options.clip else []
    cast = Cast(
        options.dtype,
        weights_only=options.weights_only,
        convert_io=options.convert_io,
        keep=options.keep,
        keep_op=options.keep_op,
        target=options.target or "onnx",
        peaks=peaks,
    )
    return [cast]


class Copy(Stage):
    """Stands in when there is nothing to do, to say so."""

    edits_graph = False
    identity = True

    def plan(self, plan: Plan) -> None:
        plan.notices.append("With --no-clip and --no-split, this is only a copy into one file.")


convert_sync = blocking(convert)
