"""Estimates a sample's burden, its interval and its limits from the cell scores.

At a score threshold t, the fraction r of the n cells above it is `blank + recovery * burden`. With the critical
response c, the highest that a blank gives, and the score interval [s_low, s_high] of the signal `r - blank`:

    positive  if r > c at any threshold
    burden    = (r - blank) / recovery, at the threshold with the least expected error
    interval  = [max over t of s_low(r) / recovery_high, min over t of s_high(r) / recovery_low]
    lob       = min over t of (c - blank) / recovery
    lod       = min over t of s_high(c) / recovery_low

The recovery is that of a leukaemia that training did not see. If the sample shows one, its limits use its own
recovery instead, which is `(r - blank) / burden`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cytoserve.data.arrays import Floats
from cytoserve.postprocessing.burden.limits import BurdenLimits, ThresholdCalibration

POSITIVE_STATUSES = ("quantified", "detected")
LLOQ_TO_LOB_RATIO = 2.5
"""The limit of blank is two standard deviations of a blank, so this ratio means an error of 20%."""
MAX_QUANTIFIED_RATIO = 2.0
"""A burden is `quantified` only if its interval ends within this multiple of the estimate."""
MAX_USABLE_LOD = 0.5
NEAR_LIMIT_FRACTION = 0.75
BLANK_RELATIVE_ERROR = 0.3
MIN_RELATIVE_RECOVERY = 0.85
BLOCK_CELLS = 1 << 17


@dataclass(frozen=True)
class Burden:
    """The fraction of a sample's scored cells that are pathological.

    Attributes:
        fraction: The estimate, from 0 to 1.
        interval: Its 95% interval, or None if `status` is `uncalibrated`.
        cells: The estimate as a number of cells.
        denominator: The number of scored cells.
        lod: This specimen's limit of detection: the lowest true burden that is detected 95% of the time.
        lloq: This specimen's lower limit of quantification.
        status: `quantified`, `detected`, `not_detected`, `inadequate` or `uncalibrated`.
        threshold: The score above which a cell was counted, if the burden is a count.
        lob: This specimen's limit of blank: the highest `fraction` of a healthy specimen. Above it is positive.
        reference: `diagnostic` if the cells were compared with the patient's diagnostic sample, and otherwise `cohort`.
    """

    fraction: float
    interval: list[float] | None
    cells: int
    denominator: int
    lod: float | None
    lloq: float | None
    status: str
    threshold: float | None = None
    lob: float | None = None
    reference: str = "cohort"


@dataclass(frozen=True)
class _Measurement:
    """A sample's response at one threshold, and the critical response for its cell count."""

    calibration: ThresholdCalibration
    response: float
    critical_response: float
    cell_count: int

    @property
    def signal(self) -> float:
        return max(self.response - self.calibration.blank.centre, 0)

    @property
    def critical_signal(self) -> float:
        return self.critical_response - self.calibration.blank.centre

    @property
    def detectable_signal(self) -> float:
        """The lowest true signal whose response exceeds the critical one in at least 95% of samples."""
        return self.calibration.compute_signal_interval(self.critical_response, self.cell_count)[1]

    @property
    def is_positive(self) -> bool:
        return self.signal > self.critical_signal

    def compute_relative_error(self, min_burden: float) -> float:
        """Return the expected error of the log burden, from the blank, the count and the missed cells.

        `min_burden` is the largest significant signal at any threshold. A smaller signal has missed cells, and the
        excess of a larger one can be this donor's blank.
        """
        blank, recovery = self.calibration.blank.centre, self.calibration.recovery.centre
        deviation = math.hypot(BLANK_RELATIVE_ERROR * blank, math.sqrt(self.response / self.cell_count))
        signal = min(self.signal, min_burden) or 1e-12
        return math.hypot(deviation / signal, math.log(min(recovery, signal / min_burden)))

    @property
    def interval(self) -> tuple[float, float]:
        low, high = self.calibration.compute_signal_interval(self.response, self.cell_count)
        return low / self.calibration.recovery.high, high / self.calibration.recovery.low


def count_scores_above(scores: Floats, thresholds: Sequence[float] | Floats) -> Floats:
    """Count the `scores` above each of `thresholds`, in one pass over cache-sized blocks. NaN is never counted."""
    edges = np.asarray(thresholds, scores.dtype)
    counts = np.zeros(len(edges))
    for start in range(0, len(scores), BLOCK_CELLS):
        block = scores[start : start + BLOCK_CELLS]
        high_scores = np.sort(block.compress(block > edges.min()))
        counts += len(high_scores) - high_scores.searchsorted(edges, side="right")
    return counts


def estimate_burden(limits: BurdenLimits | None, scores: Floats, mean_score: float, cell_count: int) -> Burden:
    """Estimate one sample's burden.

    Args:
        limits: The tube's limits. Without them the burden is the mean score, with the status `uncalibrated`.
        scores: [events] cell scores, NaN where an event was not scored.
        mean_score: The mean over the scored cells.
        cell_count: The number of scored cells.
    """
    if limits is None:
        return Burden(mean_score, None, round(mean_score * cell_count), cell_count, None, None, "uncalibrated")
    thresholds = [calibration.threshold for calibration in limits.calibrations if calibration.threshold is not None]
    responses = (count_scores_above(scores, thresholds) / cell_count).tolist() if thresholds else [mean_score]
    return estimate_from_responses(limits, responses, cell_count)


def estimate_from_responses(limits: BurdenLimits, responses: Sequence[float], cell_count: int) -> Burden:
    """Estimate a burden from the sample's response at each of `limits.calibrations`."""
    counting_limit = (limits.detection_cells - 0.5) / cell_count
    measurements = [
        _Measurement(
            calibration, response, max(calibration.compute_critical_response(cell_count), counting_limit), cell_count
        )
        for calibration, response in zip(limits.calibrations, responses, strict=True)
    ]
    is_positive = any(item.is_positive for item in measurements)
    reported, limiting = _select_measurements(measurements)
    threshold = reported.calibration.threshold
    fraction = reported.signal / reported.calibration.recovery.centre
    recovery = reported.calibration.recovery.centre if limiting is reported else limiting.signal / fraction
    lob = limiting.critical_signal / recovery
    lod = min(item.detectable_signal / item.calibration.recovery.low for item in measurements)
    if threshold is None:
        # The CSNN paper's burden is the uncorrected mean score, so its limit of blank is on that scale too.
        fraction, lob = reported.response, reported.critical_response
    elif is_positive:
        lod = min(lod, limiting.detectable_signal / recovery)
    lod = max(lod, lob)
    blank_signal = limiting.calibration.compute_critical_response(cell_count) - limiting.calibration.blank.centre
    lloq = max(lod, max(limits.quantification_cells / cell_count, LLOQ_TO_LOB_RATIO * blank_signal) / recovery)
    fraction, lob, lod, lloq = (min(value, 1) for value in (fraction, lob, lod, lloq))
    low, high = _intersect_intervals(measurements)
    interval = [min(low, fraction), min(max(high, fraction), 1)]
    if is_positive:
        status = "quantified" if fraction >= lloq and interval[1] <= MAX_QUANTIFIED_RATIO * fraction else "detected"
    else:
        status = "inadequate" if cell_count < limits.adequate_cells or lod > MAX_USABLE_LOD else "not_detected"
    return Burden(fraction, interval, round(fraction * cell_count), cell_count, lod, lloq, status, threshold, lob)


def is_near_limit(burden: Burden) -> bool:
    """Return True if a counted burden is negative, with `fraction >= NEAR_LIMIT_FRACTION * lob`."""
    is_negative_count = burden.status == "not_detected" and burden.threshold is not None
    return is_negative_count and burden.fraction >= NEAR_LIMIT_FRACTION * (burden.lob or 1)


def combine_tube_burdens(reported: Burden, tube_burdens: Sequence[Burden]) -> Burden:
    """Return `reported` with the case's status: positive if any tube is, and negative only if all are adequate."""
    statuses = {burden.status for burden in tube_burdens}
    if reported.status in POSITIVE_STATUSES:
        return reported
    if statuses.isdisjoint(POSITIVE_STATUSES):
        return replace(reported, status="inadequate" if "inadequate" in statuses else "not_detected")
    return replace(reported, status="detected")


def _select_measurements(measurements: Sequence[_Measurement]) -> tuple[_Measurement, _Measurement]:
    """Return the measurement that gives the burden, and the one that gives the limit of blank."""
    strongest = max(measurements, key=lambda item: item.signal / item.critical_signal)
    if strongest.signal < NEAR_LIMIT_FRACTION * strongest.critical_signal:
        most_sensitive = min(measurements, key=lambda item: item.critical_signal / item.calibration.recovery.centre)
        return most_sensitive, most_sensitive
    min_burden = max(item.signal for item in measurements if item.is_positive or item is strongest)
    return min(measurements, key=lambda item: item.compute_relative_error(min_burden)), strongest


def _intersect_intervals(measurements: Sequence[_Measurement]) -> tuple[float, float]:
    """Return the highest lower bound, and the lowest upper bound among the thresholds that miss few cells."""
    min_recovery = MIN_RELATIVE_RECOVERY * measurements[-1].calibration.recovery.low
    high = min(item.interval[1] for item in measurements if item.calibration.recovery.low >= min_recovery)
    lowest_positive = next((item for item in reversed(measurements) if item.is_positive), None)
    if lowest_positive is not None and lowest_positive.signal > high:  # The other thresholds missed more than expected.
        high = lowest_positive.interval[1]
    return max(item.interval[0] for item in measurements), high
