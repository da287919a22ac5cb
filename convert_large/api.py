"""The names that `convert_large` exports."""

from convert_large.batch import BatchItem, BatchReport, convert_batch, convert_batch_sync
from convert_large.comparison import Comparison, calibrate, compare, compare_sync
from convert_large.conversion import convert, convert_sync
from convert_large.inspection import Inspection, inspect, inspect_sync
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

__all__ = [
    "BatchItem",
    "BatchReport",
    "Comparison",
    "ConversionError",
    "Inspection",
    "ModelError",
    "Options",
    "OutputError",
    "Report",
    "SettingsError",
    "StageError",
    "Trace",
    "Verification",
    "calibrate",
    "compare",
    "compare_sync",
    "convert",
    "convert_batch",
    "convert_batch_sync",
    "convert_sync",
    "inspect",
    "inspect_sync",
    "verify",
    "verify_sync",
]
