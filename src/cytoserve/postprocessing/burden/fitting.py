"""Fits a cohort model's `BurdenLimits` to the responses of held-out samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cytoserve.data.arrays import Floats, Integers, Mask
from cytoserve.errors import InputError, format_option
from cytoserve.postprocessing.burden.error_model import THRESHOLDS, fit_threshold_calibrations
from cytoserve.postprocessing.burden.estimation import Burden, count_scores_above, estimate_from_responses
from cytoserve.postprocessing.burden.limits import AssaySettings, BurdenLimits, ThresholdCalibration

CLINICAL_CUTOFF = 0.001
"""The burden that an adequate sample must be able to show."""
FALSE_POSITIVE_RATE = 0.015
MIN_SAMPLES_FOR_UNIT_CHECK = 3
MAX_SPECIFIC_BLANK = 0.01


@dataclass(frozen=True)
class HeldOutSamples:
    """One tube's samples, each scored by a model that was not trained on its subject.

    Attributes:
        responses: [samples, thresholds + 1], from `compute_response_curve`.
        cell_counts: [samples] scored cells.
        burdens: [samples] true or estimated burdens, and NaN for a diseased case's sample that shows no disease.
        subjects: [samples] subject indices.
        phenotypes: [samples] indices that are equal for samples of the same leukaemia.
        is_unseen: [samples] whether the model was not trained on the sample's phenotype either.
    """

    responses: Floats
    cell_counts: Floats
    burdens: Floats
    subjects: Integers
    phenotypes: Integers
    is_unseen: Mask


def compute_response_curve(scores: Floats, mean_score: float, cell_count: int) -> Floats:
    """Return the fraction of the `cell_count` scored cells above each of `THRESHOLDS`, followed by `mean_score`."""
    return np.append(count_scores_above(scores, THRESHOLDS) / cell_count, mean_score)


def estimate_from_curve(limits: BurdenLimits, curve: Floats, cell_count: int) -> Burden:
    """Return the burden that a prediction would give a sample with this response curve."""
    responses = [float(curve[_get_curve_index(calibration.threshold)]) for calibration in limits.calibrations]
    return estimate_from_responses(limits, responses, cell_count)


def fit_limits(samples: HeldOutSamples, settings: AssaySettings, counts_cells: bool) -> BurdenLimits | None:
    """Fit one tube's limits, or return None if none of its samples has a burden above zero.

    A cell's score does not depend on the other cells. So diluting a held-out patient's cells into a held-out donor
    gives the donor's response plus the burden times `(patient's response - blank) / patient's burden`, the recovery.
    It is measured on the unseen phenotypes, if there are any.

    Args:
        samples: The held-out responses.
        settings: The assay's counting limits.
        counts_cells: Whether the burden is a count above a threshold. Otherwise it is the mean score.
    """
    is_blank, is_positive = samples.burdens == 0, samples.burdens > 0
    if not is_positive.any():
        return None
    responses = samples.responses[:, :-1] if counts_cells else samples.responses[:, -1:]
    cell_counts = samples.cell_counts[:, None]
    blank_cells = _sum_by_group(cell_counts, samples.subjects, is_blank)
    blank_responses = _sum_by_group(responses * cell_counts, samples.subjects, is_blank) / blank_cells

    is_unseen = is_positive & samples.is_unseen
    is_source = is_unseen if is_unseen.any() else is_positive
    # A phenotype's samples are pooled, so that the error of a small burden's blank has little weight.
    excess_cells = (responses - np.median(blank_responses, axis=0) * (1 - samples.burdens[:, None])) * cell_counts
    pathological_cells = _sum_by_group(samples.burdens[:, None] * cell_counts, samples.phenotypes, is_source)
    recoveries = _sum_by_group(excess_cells, samples.phenotypes, is_source) / pathological_cells

    thresholds = THRESHOLDS.tolist() if counts_cells else [None]
    default_adequate_cells = round(min(settings.detection_cells / CLINICAL_CUTOFF, float(np.median(cell_counts)) / 2))
    return BurdenLimits(
        calibrations=fit_threshold_calibrations(
            thresholds, blank_responses, blank_cells[:, 0], recoveries, FALSE_POSITIVE_RATE
        ),
        detection_cells=settings.detection_cells,
        quantification_cells=settings.quantification_cells,
        adequate_cells=settings.adequate_cells or default_adequate_cells,
        healthy_subject_count=len(blank_responses),
        unseen_phenotype_count=len(recoveries) if is_unseen.any() else 0,
        typical_cell_count=round(np.median(cell_counts)),
    )


def check_burden_unit(tubes: Sequence[tuple[HeldOutSamples, BurdenLimits]]) -> None:
    """Raise `bad_manifest` if disease is detected with almost no recovery, as when the burdens are percentages."""
    # Where most healthy cells pass a threshold, the differences between folds are mistaken for recovery.
    specific_limits = (
        replace(
            limits,
            calibrations=[item for item in limits.calibrations if item.blank.centre < MAX_SPECIFIC_BLANK]
            or limits.calibrations,
        )
        for _, limits in tubes
    )
    if not all(limits.is_blind for limits in specific_limits):
        return
    for samples, limits in tubes:
        calibration = max(reversed(limits.calibrations), key=lambda item: _detect_positives(samples, item).sum())
        responses = samples.responses[:, _get_curve_index(calibration.threshold)]
        is_detected = _detect_positives(samples, calibration)
        if is_detected.sum() >= max(MIN_SAMPLES_FOR_UNIT_CHECK, np.count_nonzero(samples.burdens) / 4):
            ratio = np.median(samples.burdens[is_detected] / (responses[is_detected] - calibration.blank.centre))
            raise InputError(
                "bad_manifest",
                f"the burdens measured in held-out samples are about {ratio:.0f} times less than the manifest's. If "
                f"those are percentages, set {format_option('burden_unit', 'percent')}. If not, check them, or use "
                "csnn-class.",
            )


def _detect_positives(samples: HeldOutSamples, calibration: ThresholdCalibration) -> Mask:
    critical_responses = np.array([calibration.compute_critical_response(count) for count in samples.cell_counts])
    responses = samples.responses[:, _get_curve_index(calibration.threshold)]
    is_detected: Mask = (samples.burdens > 0) & (responses > critical_responses)
    return is_detected


def _get_curve_index(threshold: float | None) -> int:
    return -1 if threshold is None else int(np.abs(THRESHOLDS - threshold).argmin())


def _sum_by_group(values: Floats, groups: Integers, is_included: Mask) -> Floats:
    """Sum the included rows of `values` for each distinct group, to [groups, columns]."""
    sums: Floats = (np.unique(groups[is_included])[:, None] == groups[is_included]) @ values[is_included]
    return sums
