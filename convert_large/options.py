"""The options of a conversion, declared once for the command line and for Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from convert_large.pipeline import Plan, Stage
from convert_large.pipeline.buffers import DEFAULT_MEMORY
from convert_large.pipeline.sizes import Size
from convert_large.stages import Clip, Split
from convert_large.stages.names import Naming
from convert_large.stages.split import DEFAULT_THRESHOLD


@dataclass(frozen=True, kw_only=True)
class Options:
    clip: bool = True
    """Clip finite float32 values to ±65504, except in formula constants."""
    keep: Sequence[str] = ()
    """Leave tensors that match this pattern as they are, such as 'lm_head.*'. Repeatable."""
    split: bool = True
    """Move tensors to shards. Otherwise write one self-contained file, of at most 2 GiB."""
    max_shard_size: Size | None = None
    """Such as 5GB or 500MiB. By default 10GiB, or just under 2GiB for transformers-js."""
    size_threshold: Size = DEFAULT_THRESHOLD
    """Tensors of more than this size go to shards."""
    naming: Naming = "qefficient"
    """How shards are named: model_0.onnx.data, or model.onnx_data for transformers-js."""
    overwrite: bool = False
    """Replace files that are in the way."""
    dry_run: bool = False
    """Only show the plan and the disk needed."""
    max_memory: Size = DEFAULT_MEMORY
    """The memory for buffers."""
    workers: int | None = None
    """Threads for computing. By default one per core, up to 8."""
    direct_io: bool = True
    """Bypass the page cache where the system allows it."""
    trace: Path | None = None
    """Write a Chrome trace of every read, computation, write and wait to this file."""

    def middle_stages(self) -> list[Stage]:
        """Return the stages between the Loader and the Writer."""
        stages: list[Stage] = [Clip(self.keep)] if self.clip else []
        if self.split:
            stages.append(Split(self.max_shard_size, self.size_threshold, self.naming))
        return stages or [Copy()]


class Copy(Stage):
    """Stands in when there is nothing to do, to say so."""

    edits_graph = False
    identity = True

    def plan(self, plan: Plan) -> None:
        plan.notices.append("With --no-clip and --no-split, this is only a copy into one file.")
