"""Cast: make a model compute in FP16 or BF16 wherever that is safe."""

from convert_large.stages.cast.stage import Cast

__all__ = ["Cast"]
