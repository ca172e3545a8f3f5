"""Derives the blank and the recovery at each threshold from the responses of donors and of phenotypes.

Training uses it for the cohort model, and prediction for a patient's diagnostic sample.
"""

from collections.abc import Sequence

import numpy as np

from cytoserve.data.arrays import Floats
from cytoserve.postprocessing.burden.limits import PredictionInterval, ThresholdCalibration
from cytoserve.postprocessing.intervals import compute_prediction_half_width

THRESHOLDS = 1 / (1 + np.exp(-np.arange(-6, 6.1, 0.5)))

PRIOR_SUBJECT_COUNT = 4
PRIOR_BLANK_DEVIATION = 0.7
"""Of the logarithm: donors are assumed to differ twofold until many have shown otherwise."""
PRIOR_RECOVERY_DEVIATION = 1.5
"""Of the logit."""
DONOR_SHIFT_STEPS = 4
"""In steps of `THRESHOLDS`: a logit of 2."""
MIN_EMPIRICAL_DONORS = 50
SUFFICIENT_RECOVERY = 0.9
REDUNDANT_WIDTH = 3.0
RECOVERY_RANGE = (0.005, 0.99)
MIN_UPPER_RECOVERY = 1.05
"""Allows for the error of the burdens against which the recovery was measured."""


def fit_threshold_calibrations(
    thresholds: Sequence[float | None],
    blank_responses: Floats,
    blank_cell_counts: Floats,
    recoveries: Floats,
    false_positive_rate: float,
) -> list[ThresholdCalibration]:
    """Return a calibration for each of the ascending `thresholds`, the highest threshold first.

    Args:
        thresholds: The score thresholds, or `[None]` for the mean score.
        blank_responses: [donors, thresholds] of healthy donors that the scorer was not trained on.
        blank_cell_counts: [donors] the number of cells behind each donor's responses.
        recoveries: [phenotypes, thresholds] the increase in the response for each unit of burden.
        false_positive_rate: With many donors, the fraction that may exceed the blank's upper limit at a threshold.
    """
    recovery_intervals = _fit_recoveries(recoveries)
    # Below a threshold that misses almost no cells there is little to gain, so a positive needs more evidence there.
    is_redundant = np.append(recovery_intervals[0, 1:] >= SUFFICIENT_RECOVERY, False)
    widths = np.where(is_redundant, REDUNDANT_WIDTH, 1.0)
    blank_intervals = _fit_blanks(blank_responses, blank_cell_counts, false_positive_rate, widths)
    rows = zip(thresholds, blank_intervals.T.tolist(), recovery_intervals.T.tolist(), strict=True)
    return [
        ThresholdCalibration(threshold, PredictionInterval(*blank), PredictionInterval(*recovery))
        for threshold, blank, recovery in rows
    ][::-1]


def _fit_blanks(responses: Floats, cell_counts: Floats, false_positive_rate: float, widths: Floats) -> Floats:
    """Return [low, centre, high] by threshold, from a prediction interval of the cube root of the response.

    The cube root makes a gamma-distributed rate nearly normal (Wilson and Hilferty, 1931). On a log scale, a donor with
    almost no false-positive cells would inflate the variance, and with it the upper limit. The upper half width is
    multiplied by `widths`. With many donors, the upper limit is at least their `1 - false_positive_rate` quantile.
    """
    # A pseudocount of half a cell, since a count of zero does not show that the rate is zero.
    roots = np.cbrt(responses + 0.5 / cell_counts[:, None])
    donor_count, mean = len(roots), roots.mean(axis=0)
    half_width = compute_prediction_half_width(
        donor_count * roots.var(axis=0), donor_count, mean * PRIOR_BLANK_DEVIATION / 3, PRIOR_SUBJECT_COUNT, 0.025
    )
    # A new donor's scores can be shifted, which in the tail of a normal population multiplies the count.
    shifted = np.maximum(np.arange(len(mean)) - DONOR_SHIFT_STEPS, 0)
    high = np.maximum(mean + widths * half_width, mean[shifted] + (widths - 1) * half_width[shifted])
    if donor_count >= MIN_EMPIRICAL_DONORS:
        high = np.maximum(high, np.quantile(roots, 1 - false_positive_rate, axis=0, method="weibull"))
    intervals: Floats = np.stack([np.maximum(mean - half_width, 0), mean, high]) ** 3
    return intervals


def _fit_recoveries(recoveries: Floats) -> Floats:
    """Return [low, centre, high] by threshold. `low` is exceeded by 95% of new phenotypes, on the logit scale."""
    # A lower threshold cannot miss more cells, though subtracting its larger blank can make it seem to.
    recoveries = np.maximum.accumulate(recoveries[:, ::-1], axis=1)[:, ::-1]
    clipped = recoveries.clip(*RECOVERY_RANGE)
    logits = np.log(clipped / (1 - clipped))
    half_width = compute_prediction_half_width(
        len(logits) * logits.var(axis=0), len(logits), PRIOR_RECOVERY_DEVIATION, PRIOR_SUBJECT_COUNT, 0.05
    )
    low = np.minimum(1 / (1 + np.exp(half_width - logits.mean(axis=0))), np.quantile(clipped, 0.05, axis=0))
    centre = np.median(recoveries, axis=0).clip(RECOVERY_RANGE[0], 1)
    high = np.quantile(recoveries, 0.95, axis=0)
    return np.stack([low, centre, np.maximum(high, MIN_UPPER_RECOVERY)])
