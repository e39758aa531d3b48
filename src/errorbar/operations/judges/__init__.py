"""Measure a judge's agreement with human labels and its consistency across repeated gradings."""

from errorbar.operations.judges.calibration import calibrate_judge
from errorbar.operations.judges.labeling import export_for_labeling, sample_for_labeling
from errorbar.operations.judges.stability import run_stability_measurement

__all__ = ["calibrate_judge", "export_for_labeling", "run_stability_measurement", "sample_for_labeling"]
