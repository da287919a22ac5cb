"""Run a model on real inputs, to learn which of its values come near the limit of FP16."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress

from convert_large.pipeline import OutputError
from convert_large.pipeline.events import Listener
from convert_large.pipeline.execution.inputs import Inputs, digest_of, feeds_for, load_inputs
from convert_large.pipeline.execution.interpreter import run_model
from convert_large.pipeline.execution.lazy_model import LazyModel
from convert_large.pipeline.execution.made_up import completed
from convert_large.pipeline.execution.peaks import Peaks
from convert_large.pipeline.running.threads import run_stoppable
from convert_large.pipeline.storage import Location
from convert_large.pipeline.storage.manifest import Manifest
from convert_large.stages import Loader


async def calibrate(loader: Loader, inputs: Inputs, listeners: Iterable[Listener] = ()) -> Peaks:
    """Return the largest magnitude of each of a model's values, for `Cast(peaks=...)`."""

    def work(emit: Callable[..., None]) -> Peaks:
        arrays, model = load_inputs(inputs), LazyModel(loader)
        peaks, arrays = Peaks(digest_of(arrays)), completed(model.graph, arrays)
        for name, array in feeds_for(model.graph, arrays).items():
            if array.dtype.kind == "f":
                peaks.note(name, array)
        run_model("calibration", model, arrays, peaks, emit)
        return peaks

    return await run_stoppable(work, listeners)


def recorded_peaks(manifest: Location, inputs: Inputs) -> Peaks:
    """Return the peaks of an earlier output that was calibrated on these inputs, or else none."""
    peaks = Peaks(digest_of(load_inputs(inputs)))
    with suppress(OutputError, LookupError, TypeError, ValueError, AttributeError):
        stages = {stage["stage"]: stage["identity"] for stage in Manifest.read(manifest).settings}
        if (earlier := stages["Cast"]["calibrated"])["inputs"] == peaks.inputs:
            peaks.update({name: float(peak) for name, peak in earlier["peaks"].items()})
    return peaks
