"""See what is in a model, and what a conversion would do to it."""

from convert_large.jobs.inspect.job import inspect, inspect_sync
from convert_large.jobs.inspect.result import Inspection

__all__ = ["Inspection", "inspect", "inspect_sync"]
