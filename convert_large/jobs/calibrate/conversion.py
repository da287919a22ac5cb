"""A conversion that calibrates first, unless its output is finished or would be refused."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio
import platformdirs

from convert_large.jobs.calibrate.job import Calibrated, Calibrator
from convert_large.jobs.options import Options
from convert_large.jobs.recipe import half_of, middle_stages
from convert_large.jobs.resources import Resources
from convert_large.pipeline import Notice, OutputError, Pipeline, Report, SettingsError
from convert_large.pipeline.events import Listener
from convert_large.pipeline.running.threads import run_stoppable
from convert_large.pipeline.storage import Location, checksums, file_names, is_remote, local_path
from convert_large.stages import Loader
from convert_large.stages.quantize import Quantize

Build = Callable[[Calibrated, list[Listener]], Awaitable[Pipeline]]


async def convert_calibrated(
    loader: Loader, folder: Location, options: Options, resources: Resources, build: Build
) -> Report:
    def plan() -> Calibrator:
        assert options["calibrate"] is not None
        quantize = next((s for s in middle_stages(options) if isinstance(s, Quantize)), None)
        if quantize and resources.client and is_remote(folder):
            raise SettingsError(
                "`calibrate` leaves its results beside the output, so with `cluster` that must be "
                "on a shared disk."
            )
        return Calibrator(
            loader, options["calibrate"], options["tokenizer"], quantize, half_of(options)
        )

    def tell(notices: list[str]) -> None:
        for listener, text in ((a, b) for a in resources.listeners for b in notices):
            listener(Notice(loader.stem, text))

    threads, began = resources.threads, anyio.current_time()
    calibrator, work = await threads.run(plan), _work_folder(folder, loader.stem)
    found = await threads.run(calibrator.recorded, folder / file_names.manifest_name(loader.stem))
    report = await (await build(found, resources.listeners * options["dry_run"])).dry_run()
    effort, notices, is_done = report.effort, calibrator.notices, False
    if options["dry_run"]:
        if not effort.up_to_date:
            notices = [*notices, *await threads.run(_forecast, calibrator)]
            effort = replace(effort, disk_needed=effort.disk_needed + calibrator.budget.disk)
        tell(notices)
        return replace(report, effort=effort, notices=(*report.notices, *notices))
    if effort.refusal:
        raise OutputError(effort.refusal)
    tell(notices)
    try:
        if not effort.up_to_date:
            async with resources.calibrating:
                run = partial(calibrator.run, work, 0 if is_remote(folder) else effort.disk_needed)
                found = await run_stoppable(run, resources.listeners)
        elif await threads.run(work.exists):  # A kill just after the commit left it.
            await threads.run(calibrator.claim, work)
        report = await (await build(found, resources.listeners)).run()
        is_done = True
    finally:
        with anyio.CancelScope(shield=True):
            await threads.run(partial(calibrator.close, keep=bool(calibrator.key) and not is_done))
    effort = replace(report.effort, seconds=anyio.current_time() - began)
    return replace(report, effort=effort, notices=(*notices, *report.notices))


def _forecast(calibrator: Calibrator) -> list[str]:
    try:
        calibrator.budget.check_memory()
    except SettingsError as error:
        return [f"The conversion would be refused: {error}"]
    return [calibrator.budget.describe()]


def _work_folder(output: Location, stem: str) -> Path:
    if is_remote(output):
        name = checksums.hash_piece(str(output).encode())
        return platformdirs.user_cache_path("convert-large") / file_names.calibration_name(
            f"{name}.{stem[:100]}"
        )
    return local_path(output, "the output") / file_names.calibration_name(stem)
