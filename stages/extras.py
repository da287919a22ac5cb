"""Optional dependencies."""

import importlib
import os
from typing import Any

from convert_large.pipeline import SettingsError


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It reports usage by default.
    try:
        return importlib.import_module("onnxruntime")
    except ModuleNotFoundError:
        raise SettingsError(
            "this needs onnxruntime. Install convert-large with its `onnxruntime` extra, "
            "or run `pip install onnxruntime`."
        ) from None
