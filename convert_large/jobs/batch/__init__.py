"""Convert many models under one memory budget."""

from convert_large.jobs.batch.job import BatchItem, BatchReport, convert_batch, convert_batch_sync

__all__ = ["BatchItem", "BatchReport", "convert_batch", "convert_batch_sync"]
