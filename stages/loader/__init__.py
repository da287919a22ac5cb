"""Loader: read a model's graph, then stream its weights."""

from convert_large.stages.loader.stage import Loader

__all__ = ["Loader"]
