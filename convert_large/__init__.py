"""Convert ONNX models of any size at disk speed, in 256 MiB, resumably."""

from convert_large.batch import BatchItem, BatchReport, convert_batch, convert_batch_sync
from convert_large.conversion import convert, convert_sync
from convert_large.options import Options
from convert_large.pipeline import (
    ConversionError,
    ModelError,
    OutputError,
    Report,
    SettingsError,
    StageError,
)
from convert_large.trace import Trace
from convert_large.verification import Verification, verify, verify_sync

__version__ = "0.1.0"

__all__ = [
    "BatchItem",
    "BatchReport",
    "ConversionError",
    "ModelError",
    "Options",
    "OutputError",
    "Report",
    "SettingsError",
    "StageError",
    "Trace",
    "Verification",
    "convert",
    "convert_batch",
    "convert_batch_sync",
    "convert_sync",
    "verify",
    "verify_sync",
]
