"""Run models strictly, one node at a time, to compare them or to calibrate a conversion."""

from convert_large.jobs.compare.job import Comparison, calibrate, compare, compare_sync

__all__ = ["Comparison", "calibrate", "compare", "compare_sync"]
