"""The built-in stages. None imports another; what they share has a module of its own."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from convert_large.stages.clip import Clip
from convert_large.stages.loader import Loader
from convert_large.stages.split import Split
from convert_large.stages.writer import Writer

__all__ = [
    "Cast",
    "Checkpoint",
    "Clip",
    "DropQDQ",
    "Loader",
    "Quantize",
    "Split",
    "Statistics",
    "WidenBF16",
    "Writer",
]

if TYPE_CHECKING:
    from convert_large.stages.cast import Cast, WidenBF16
    from convert_large.stages.drop_qdq import DropQDQ
    from convert_large.stages.loader.checkpoint.stage import Checkpoint
    from convert_large.stages.quantize import Quantize
    from convert_large.stages.statistics import Statistics
else:
    # The main job does not need these, and would take longer on a small model.
    _LATER = {
        "Cast": "cast",
        "Checkpoint": "loader.checkpoint.stage",
        "DropQDQ": "drop_qdq",
        "Quantize": "quantize",
        "Statistics": "statistics",
        "WidenBF16": "cast",
    }

    def __getattr__(name: str) -> Any:
        if name not in _LATER:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LATER[name]}"), name)
