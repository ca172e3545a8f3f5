"""Fits a `DriftReference`: clusters of the training cells, and the ranges of held-out samples' metrics."""

import warnings
from collections.abc import Sequence

import numpy as np
from scipy.cluster.vq import kmeans2

from cytoserve.data.arrays import Floats, Integers
from cytoserve.postprocessing.intervals import compute_prediction_half_width
from cytoserve.postprocessing.quality.checks import QualityMetrics, compute_nearest_distances
from cytoserve.postprocessing.quality.reference import DriftReference, ExpectedRange, NoveltyReference

MAX_CLUSTERED_CELLS = 10_000
MAX_CENTRES = 64
CELLS_PER_CENTRE = 30
TRAINING_NOVEL_FRACTION = 0.005
FALSE_POSITIVE_RATE = 0.005
"""The probability of each kind of flag for a sample like the cohort's, if subjects are normally distributed."""
PRIOR_SUBJECT_COUNT = 8

# The minimum half widths of the ranges. A smaller deviation is no reason for review, however uniform the cohort is.
MIN_SHIFT_MARGIN = 0.4
MIN_NOVEL_MARGIN = 0.05
MIN_REMOVED_MARGIN = 0.15


def fit_novelty_reference(cells: Floats, sample_sizes: Sequence[float]) -> NoveltyReference:
    """Cluster the standardised training `cells` [cells, explained markers]. `sample_sizes` are the full cell counts."""
    subset = cells[:: 1 + len(cells) // MAX_CLUSTERED_CELLS]
    centre_count = int(np.clip(len(subset) // CELLS_PER_CENTRE, 1, MAX_CENTRES))
    initial_centres = subset[np.linspace(0, len(subset) - 1, centre_count).astype(int)]
    with warnings.catch_warnings(action="ignore"):  # An empty cluster retains its initial centre, which is harmless.
        centres = kmeans2(subset, initial_centres, 8, minit="matrix")[0].astype(np.float64).round(3)
    novelty_threshold = float(np.quantile(compute_nearest_distances(centres, subset.T), 1 - TRAINING_NOVEL_FRACTION))
    return NoveltyReference(int(min(*sample_sizes, np.median(sample_sizes) / 10)), centres.tolist(), novelty_threshold)


def fit_drift_reference(
    novelty: NoveltyReference, metrics: Sequence[QualityMetrics], labels: Integers, subjects: Integers, class_count: int
) -> DriftReference:
    """Fit each class's expected range, from the `metrics`, `labels` and `subjects` of one tube's samples."""
    all_shifts = np.array([sample.shifts for sample in metrics])
    all_fractions = np.array([[sample.novel_fraction, sample.lost_fraction] for sample in metrics])
    class_ranges = []
    for label in range(class_count):
        shifts, fractions = all_shifts[labels == label], all_fractions[labels == label]
        subject_count = len(set(subjects[labels == label]))
        pooled_deviation = float(np.sqrt(shifts.var(axis=0).mean()))
        # The false-positive rate is divided between the two tails of every marker (Bonferroni).
        min_shifts, max_shifts = _fit_range(
            shifts, subject_count, pooled_deviation, FALSE_POSITIVE_RATE / 2 / shifts.shape[1], MIN_SHIFT_MARGIN
        )
        _, max_fractions = _fit_range(
            fractions, subject_count, fractions.std(axis=0), FALSE_POSITIVE_RATE, [MIN_NOVEL_MARGIN, MIN_REMOVED_MARGIN]
        )
        class_ranges.append(
            ExpectedRange(min_shifts.tolist(), max_shifts.tolist(), *max_fractions.clip(max=1).tolist())
        )
    return DriftReference(novelty.min_cell_count, novelty.centres, novelty.novelty_threshold, class_ranges)


def _fit_range(
    values: Floats,
    subject_count: int,
    prior_deviation: Floats | float,
    tail_probability: float,
    min_half_width: Sequence[float] | float,
) -> tuple[Floats, Floats]:
    """Return a prediction interval for each column of `values`, widened to contain every observed value."""
    half_width = compute_prediction_half_width(
        subject_count * values.var(axis=0), subject_count, prior_deviation, PRIOR_SUBJECT_COUNT, tail_probability
    )
    half_width, mean = np.maximum(half_width, min_half_width), values.mean(axis=0)
    return np.minimum(mean - half_width, values.min(axis=0)), np.maximum(mean + half_width, values.max(axis=0))
