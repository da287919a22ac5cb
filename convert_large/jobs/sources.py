"""The stage that reads what a user names: an .onnx file, a model in memory, or a checkpoint."""

from __future__ import annotations

from onnx import ModelProto

import convert_large.stages as stages
from convert_large.jobs.options import Options, with_defaults
from convert_large.pipeline.storage import Location, StrLocation, locate


def is_checkpoint(source: Location | ModelProto) -> bool:
    if isinstance(source, ModelProto) or source.name.lower().endswith(".onnx"):
        return False
    from convert_large.stages.loader.checkpoint.folder import holds_checkpoint

    return holds_checkpoint(source)


def loader_for(
    source: StrLocation | ModelProto,
    options: Options | None = None,
    *,
    name: str | None = None,
    base_dir: StrLocation | None = None,
) -> stages.Loader:
    """This looks at the files, so call it on a thread."""
    model = source if isinstance(source, ModelProto) else locate(source)
    given = options or with_defaults({})
    direct_io, target = given["direct_io"], given["target"]
    if isinstance(model, ModelProto) or base_dir is not None or not is_checkpoint(model):
        return stages.Loader(model, name=name, base_dir=base_dir, direct_io=direct_io)
    standard = target is not None and not str(target).startswith("onnxruntime")
    return stages.Checkpoint(model, name=name or "model", standard=standard, direct_io=direct_io)
