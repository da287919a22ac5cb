"""Convert ONNX models of any size at disk speed, in 256 MiB, resumably."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from convert_large.api import *  # noqa: F403

__version__ = "0.1.0"

# In a clone, `pipeline` and `stages` here are links. Without link support git makes them files.
_folder = os.path.dirname(__file__)
if os.path.isfile(os.path.join(_folder, "stages")):
    __path__ = [_folder, os.path.dirname(_folder)]

if not TYPE_CHECKING:
    # Loading numpy and onnx takes as long as converting 300 MB, so `--help` must not need them.
    def __getattr__(name: str) -> Any:
        if name in ("convert", "convert_sync"):  # Nor must a conversion wait for the other jobs.
            return getattr(import_module("convert_large.jobs.convert"), name)
        api = import_module("convert_large.api")
        if name != "__all__" and name not in api.__all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(api, name)

    def __dir__() -> list[str]:
        return [*globals(), *__getattr__("__all__")]
