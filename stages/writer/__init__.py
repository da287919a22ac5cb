"""Writer: put chunks at their addresses, keep a journal, and commit the finished model."""

from convert_large.stages.writer.stage import Writer

__all__ = ["Writer"]
