"""Run a model on inputs, to learn what no rule can tell from its graph."""

from convert_large.jobs.calibrate.job import Calibrated, Calibrator, calibrate, calibrate_weights

__all__ = ["Calibrated", "Calibrator", "calibrate", "calibrate_weights"]
