"""Burden limits of idealised classifiers, whose blank and recovery are known."""

import numpy as np

from cytoserve.postprocessing.burden.error_model import THRESHOLDS
from cytoserve.postprocessing.burden.estimation import estimate_burden, estimate_from_responses
from cytoserve.postprocessing.burden.fitting import HeldOutSamples, fit_limits
from cytoserve.postprocessing.burden.limits import AssaySettings, BurdenLimits, PredictionInterval, ThresholdCalibration

FULL_RECOVERY = PredictionInterval(0.9, 1, 1.1)
TWO_THRESHOLD_LIMITS = BurdenLimits(
    calibrations=[
        ThresholdCalibration(0.9, PredictionInterval(0, 1e-6, 1e-5), FULL_RECOVERY),
        ThresholdCalibration(0.1, PredictionInterval(0, 1e-4, 1e-3), FULL_RECOVERY),
    ],
    detection_cells=20,
    quantification_cells=50,
    adequate_cells=1000,
    healthy_subject_count=5,
    unseen_phenotype_count=5,
)


def make_held_out_samples(healthy_count, blank=2e-4, recovery=0.8):
    """Return samples of a million cells whose response is `blank + recovery * burden` at every threshold."""
    burdens = np.array([0] * healthy_count + [0.01, 0.03, 0.1, 0.3] * 2)
    responses = np.tile(blank + (recovery - blank) * burdens[:, None], len(THRESHOLDS) + 1)
    indices = np.arange(len(burdens))
    return HeldOutSamples(responses, np.full(len(burdens), 1e6), burdens, indices, indices, is_unseen=burdens > 0)


def fit_count_limits(healthy_count, blank=2e-4, recovery=0.8, settings=None):
    """Return the limits of a cell count, fitted to `make_held_out_samples`."""
    samples = make_held_out_samples(healthy_count, blank, recovery)
    return fit_limits(samples, settings or AssaySettings(), counts_cells=True)


def estimate_from_constant_response(limits, response, cell_count):
    """Return the burden of a sample that has the same `response` at every threshold."""
    return estimate_from_responses(limits, [response] * len(limits.calibrations), cell_count)


def estimate_from_score_counts(high_count, intermediate_count):
    """Return the burden, under `TWO_THRESHOLD_LIMITS`, of 100,000 cells that score 0.99, 0.5 or otherwise 0."""
    counts = [high_count, intermediate_count, 100_000 - high_count - intermediate_count]
    scores = np.repeat(np.float32([0.99, 0.5, 0]), counts)
    return estimate_burden(TWO_THRESHOLD_LIMITS, scores, scores.mean(), len(scores))
