"""Statistics: a sink that measures every tensor."""

from convert_large.stages.statistics.stage import Statistics

__all__ = ["Statistics"]
