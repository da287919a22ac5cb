"""The names that `convert_large` exports."""

from convert_large.jobs.batch import BatchItem, BatchReport, convert_batch, convert_batch_sync
from convert_large.jobs.calibrate import calibrate, calibrate_weights
from convert_large.jobs.compare import Comparison, compare, compare_sync
from convert_large.jobs.convert import convert, convert_sync
from convert_large.jobs.inspect import Inspection, inspect, inspect_sync
from convert_large.jobs.options import Options
from convert_large.jobs.trace import Trace
from convert_large.jobs.verify import Verification, verify, verify_sync
from convert_large.pipeline import (
    ConversionError,
    ModelError,
    OutputError,
    Report,
    SettingsError,
    StageError,
)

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
    "calibrate_weights",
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
