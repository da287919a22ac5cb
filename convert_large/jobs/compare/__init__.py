"""Run models strictly, one node at a time, and compare them."""

from convert_large.jobs.compare.job import Comparison, compare, compare_sync

__all__ = ["Comparison", "compare", "compare_sync"]
