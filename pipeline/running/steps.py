"""A pipeline's stages, checked, each with what the runner needs to know of it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from convert_large.pipeline.errors import SettingsError
from convert_large.pipeline.running.threads import is_async
from convert_large.pipeline.stage import Map, Phase, Stage, Tuning
from convert_large.pipeline.tensor import Tensor


class Step:
    def __init__(self, position: int, stage: Stage) -> None:
        self.position, self.stage, self.phase = position, stage, stage._phase
        named = stage.process if isinstance(stage, Map) else type(stage)
        self.name: str = getattr(named, "__name__", type(named).__name__)
        built_in = next(c for c in type(stage).__mro__ if c.__module__.startswith("convert_large."))
        is_altered = self.overrides("plan", built_in) or self.overrides("process", built_in)
        self.tuning = Tuning() if is_altered else stage._tuning
        self.processes = self.overrides("process")
        may_edit = self.phase is Phase.TRANSFORM and self.tuning.edits_graph
        self.edits_graph = may_edit and self.overrides("plan")

    def overrides(self, hook: str, base: type = Stage) -> bool:
        return getattr(getattr(self.stage, hook), "__func__", None) is not getattr(base, hook)

    @property
    def settings(self) -> dict[str, Any]:
        stage = self.stage
        settings = {"stage": self.name, "identity": None if _inherits(stage) else stage.identity}
        return settings | ({"kernel": stage._kernel_version} if stage._kernel_version else {})

    @contextmanager
    def noting(self, tensor: Tensor | None = None) -> Iterator[None]:
        """Let the stage's exception pass as itself, with a note on where it happened."""
        try:
            yield
        except Exception as error:
            self.note(error, tensor)
            raise

    def note(self, error: Exception, tensor: Tensor | None) -> None:
        error.add_note(f"in stage {self.name}" + (f", tensor {tensor.name!r}" if tensor else ""))


def _inherits(stage: Stage) -> bool:
    """Whether a parent class set the identity, which then says nothing of what this class does."""

    def sets_identity(kind: type) -> bool:
        codes = (getattr(member, "__code__", None) for member in vars(kind).values())
        return "identity" in vars(kind) or any(c and "identity" in c.co_names for c in codes)

    setter = next(filter(sets_identity, type(stage).__mro__))
    return setter not in (type(stage), Stage)


def steps_of(stages: Sequence[Stage]) -> list[Step]:
    steps = [Step(position, stage) for position, stage in enumerate(stages)]
    if not steps or steps[0].phase is not Phase.SOURCE:
        raise SettingsError("a pipeline must begin with a source, such as Loader.")
    for earlier, later in pairwise(steps):
        if later.phase < earlier.phase:
            raise SettingsError(
                f"{later.name} cannot come after {earlier.name}. The order is a source, "
                "stages that change values, Split, and a sink."
            )
        if later.phase == earlier.phase != Phase.TRANSFORM:
            raise SettingsError(
                f"a pipeline has room for one {later.phase.name.lower()} stage, "
                f"but this one has {earlier.name} and {later.name}."
            )
    for step, stage in zip(steps, stages, strict=True):
        if any(stage is other for other in stages[: step.position]):
            raise SettingsError(f"the same {step.name} object is in the pipeline twice.")
        if stage.concurrency is not None and stage.concurrency < 1:
            raise SettingsError(f"the concurrency of {step.name} must be at least 1.")
        for hook in filter(lambda h: is_async(getattr(stage, h)), ("plan", "wants", "treatment")):
            raise SettingsError(f"{step.name}.{hook} must be a plain function, not an async one.")
        if hasattr(stage, "process_batch"):
            raise SettingsError(f"{step.name}.process_batch would never be called. Use process.")
        try:
            json.dumps(stage.identity, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise SettingsError(f"the identity of {step.name} is not JSON: {error}.") from None
    return steps
