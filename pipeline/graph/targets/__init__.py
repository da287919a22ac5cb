"""Targets: which operator takes which type where the model is going to run."""

import os

from convert_large.pipeline.graph.targets.base import Target
from convert_large.pipeline.graph.targets.runtime import OnnxRuntime
from convert_large.pipeline.graph.targets.webnn import WebNN
from convert_large.pipeline.storage import is_url, locate

__all__ = ["Target", "TargetSpec", "load_target", "target_name"]

TargetSpec = str | os.PathLike[str] | Target


def target_name(target: TargetSpec) -> str:
    if isinstance(target, Target):
        return target.name
    return locate(target).name if is_url(target) else os.path.basename(target)


def load_target(name: TargetSpec) -> Target:
    """Return `onnx`, `onnxruntime[:provider]`, or the WebNN limits in a JSON file."""
    if isinstance(name, Target):
        return name
    kind, _, provider = os.fspath(name).partition(":")
    if isinstance(name, str) and name.lower() == "onnx":
        return Target()
    if isinstance(name, str) and kind.lower() == "onnxruntime":
        return OnnxRuntime(provider or "cpu")
    return WebNN(locate(name))
