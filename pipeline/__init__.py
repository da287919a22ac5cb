"""What flows through a conversion, the contract of a stage, and the runner that joins stages."""

import logging

from convert_large.pipeline.chunk import Chunk
from convert_large.pipeline.errors import (
    ConversionError,
    ModelError,
    OutputError,
    SettingsError,
    StageError,
)
from convert_large.pipeline.events import Advanced, Ended, Event, Notice, Queued, Span, Started
from convert_large.pipeline.pipeline import Pipeline
from convert_large.pipeline.plan import Plan
from convert_large.pipeline.report import Effort, Finding, Loss, OutputFile, Report
from convert_large.pipeline.run import Run
from convert_large.pipeline.running.buffers import BufferPool
from convert_large.pipeline.stage import Map, Sink, Source, Stage
from convert_large.pipeline.tensor import Tensor

# Waits for servers and locks are logged. It is the host's affair whether they are shown.
logging.getLogger("convert_large").addHandler(logging.NullHandler())

__all__ = [
    "Advanced",
    "BufferPool",
    "Chunk",
    "ConversionError",
    "Effort",
    "Ended",
    "Event",
    "Finding",
    "Loss",
    "Map",
    "ModelError",
    "Notice",
    "OutputError",
    "OutputFile",
    "Pipeline",
    "Plan",
    "Queued",
    "Report",
    "Run",
    "SettingsError",
    "Sink",
    "Source",
    "Span",
    "Stage",
    "StageError",
    "Started",
    "Tensor",
]
