"""Optional dependencies."""

import importlib
import os
from typing import Any

from convert_large.pipeline.errors import SettingsError


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise SettingsError(
            f"this needs {module}. Install convert-large with its `{extra}` extra."
        ) from None


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It reports usage by default.
    try:
        return importlib.import_module("onnxruntime")
    except ModuleNotFoundError:
        raise SettingsError(
            "this needs onnxruntime. Install convert-large with its `onnxruntime` extra, or "
            "another build such as onnxruntime-gpu, but not both."
        ) from None
