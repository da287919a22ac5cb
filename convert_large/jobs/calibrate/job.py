"""`calibrate()` and `calibrate_weights()`, and the same for a conversion."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from convert_large.jobs.calibrate.work import LABEL, Work
from convert_large.jobs.calibrate.workspace import Workspace
from convert_large.pipeline import Notice, OutputError
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.events import Listener
from convert_large.pipeline.execution.inputs import Inputs
from convert_large.pipeline.execution.lazy_model import LazyModel
from convert_large.pipeline.execution.peaks import Peaks
from convert_large.pipeline.execution.samples import samples_for
from convert_large.pipeline.execution.text import tokenizer_beside
from convert_large.pipeline.graph.runtime import import_onnxruntime
from convert_large.pipeline.running.threads import run_stoppable
from convert_large.pipeline.storage import Location, StrLocation, checks, local_path, locate
from convert_large.pipeline.storage.file_names import calibration_name
from convert_large.pipeline.storage.manifest import Manifest
from convert_large.pipeline.storage.records import from_json
from convert_large.stages import Loader
from convert_large.stages.cast.stage import half_type
from convert_large.stages.quantize import Quantize
from convert_large.stages.quantize.calibration.results import Calibration, Matrix

_RANDOM = (
    "No tokenizer.json lies beside the model, so calibration uses random tokens, which gain "
    "less than text. Name one with `tokenizer`."
)
_NO_MATRIX = "Calibration changes nothing: no matrix to be quantized has a product of its own."


class Calibrated(NamedTuple):
    peaks: Peaks
    """For `Cast(peaks=...)`."""
    weights: Calibration
    """For `Quantize(calibration=...)`."""


class Calibrator:
    """Plans a calibration as it is made. Every method blocks."""

    def __init__(
        self,
        loader: Loader,
        inputs: Inputs,
        tokenizer: StrLocation | None,
        quantize: Quantize | None,
        half: str | None,
    ) -> None:
        import_onnxruntime()
        model = LazyModel(loader)
        beside = tokenizer_beside(list(model.source_files)[:1])
        named = None if tokenizer is None else locate(tokenizer)
        samples = samples_for(model.graph, inputs, named, beside)
        self._work = Work(model, samples, quantize, half_type(half) if half else None)
        self._digest = samples.digest
        self.key, self.budget = self._work.key(loader.identity), self._work.budget
        self.notices = [_RANDOM] * samples.is_random
        self.notices += [_NO_MATRIX] * (not half and not self._work.matrices.judged)
        self._workspace: Workspace | None = None

    def recorded(self, manifest: Location) -> Calibrated:
        """Return what an earlier output was made with, if it had these inputs, and else nothing."""
        found = Calibrated(Peaks(self._digest), Calibration(self._digest))
        with suppress(OutputError, LookupError, TypeError, ValueError, AttributeError):
            for stage in Manifest.read(manifest).settings:
                earlier = isinstance(stage["identity"], dict) and stage["identity"].get(
                    "calibrated"
                )
                if earlier and earlier["inputs"] == self._digest:
                    found.peaks.update({n: float(p) for n, p in earlier.get("peaks", {}).items()})
                    found.weights.matrices += from_json(list[Matrix], earlier.get("matrices", []))
        return found

    def run(self, folder: Path, more_disk: int, emit: Callable[..., None]) -> Calibrated:
        """`more_disk` is what the output will need beside the folder."""
        self.budget.check_memory()
        workspace = self.claim(folder)
        with os_errors_as(OutputError, "write to", folder):
            state = workspace.resume(self.key)
            used = sum(path.stat().st_size for path in folder.iterdir())
            checks.check_room(folder, self.budget.disk - used + more_disk)
            emit(*(Notice(LABEL, text) for text in [self.budget.describe()] if not state.legs_done))
            self._work.run(workspace, state, emit)
        peaks = Peaks(self._digest)
        peaks.update(zip(state.peak_names, state.peaks, strict=True))
        return Calibrated(peaks, Calibration(self._digest, state.matrices, folder.absolute()))

    def claim(self, folder: Path) -> Workspace:
        self._workspace = Workspace(folder)
        return self._workspace

    def close(self, *, keep: bool) -> None:
        if self._workspace:
            self._workspace.close(keep=keep)


async def calibrate(
    loader: Loader,
    inputs: Inputs,
    listeners: Iterable[Listener] = (),
    *,
    tokenizer: StrLocation | None = None,
) -> Peaks:
    """Return the largest magnitude of each of a model's values, for `Cast(peaks=...)`."""

    def work(emit: Callable[..., None]) -> Peaks:
        calibrator = Calibrator(loader, inputs, tokenizer, None, "fp16")
        with tempfile.TemporaryDirectory() as scratch:
            try:
                return calibrator.run(Path(scratch, LABEL), 0, emit).peaks
            finally:
                calibrator.close(keep=False)

    return await run_stoppable(work, listeners)


async def calibrate_weights(
    loader: Loader,
    quantize: Quantize,
    inputs: Inputs,
    folder: StrLocation,
    *,
    compute: str | None = None,
    tokenizer: StrLocation | None = None,
    listeners: Iterable[Listener] = (),
) -> Calibrated:
    """Round a model's matrices as a stage like `quantize` will store them.

    The results lie below `folder`, from where a later call resumes. Delete them once converted.
    """

    def work(emit: Callable[..., None]) -> Calibrated:
        calibrator = Calibrator(loader, inputs, tokenizer, quantize, compute)
        emit(*(Notice(LABEL, text) for text in calibrator.notices))
        try:
            return calibrator.run(
                local_path(folder, "`folder`") / calibration_name(loader.stem), 0, emit
            )
        finally:
            calibrator.close(keep=True)

    return await run_stoppable(work, listeners)
