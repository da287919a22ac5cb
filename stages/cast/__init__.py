"""Conversion between float types: which values get which, and the rewritten graph."""

from convert_large.stages.cast.stage import Cast
from convert_large.stages.cast.widen import WidenBF16

__all__ = ["Cast", "WidenBF16"]
