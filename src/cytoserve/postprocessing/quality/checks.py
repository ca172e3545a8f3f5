"""Measures a sample's drift from the training cohort, and raises quality flags."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cytoserve.data.arrays import Floats
from cytoserve.postprocessing.quality.reference import DriftReference, NoveltyReference

SAMPLING_STANDARD_ERRORS = 3.5
"""A metric must exceed its range by this many standard errors of sampling, which matters only in small samples."""
MAX_LISTED_NAMES = 6


@dataclass(frozen=True)
class Flag:
    """A reason to review a result.

    Attributes:
        code: A stable identifier, such as `marker_shift`.
        message: The finding, for people.
        tube: The tube that it concerns, if the model's tubes have names.
    """

    code: str
    message: str
    tube: str | None


@dataclass(frozen=True)
class QualityMetrics:
    """The measurements of one sample that the flags depend on.

    Attributes:
        shifts: The mean of each explained marker, in training standard deviations from the training mean.
        novel_fraction: The fraction of cells that are far from every cluster of training cells.
        lost_fraction: The fraction of events that were not scored.
        cell_count: The number of scored cells.
    """

    shifts: Floats
    novel_fraction: float
    lost_fraction: float
    cell_count: int


class DriftDetector:
    """Computes `QualityMetrics` against one tube's reference."""

    def __init__(self, reference: NoveltyReference) -> None:
        self._centres = np.array(reference.centres, np.float32)
        self._novelty_threshold = reference.novelty_threshold

    def measure_sample(self, cells: Floats, weights: Floats, event_count: int, scored_count: int) -> QualityMetrics:
        """Measure a weighted subsample: standardised `cells` [explained markers, cells] and `weights` [cells]."""
        fractions = weights / weights.sum(dtype=np.float64)
        is_novel = compute_nearest_distances(self._centres, cells) > self._novelty_threshold
        lost_fraction = 1 - scored_count / event_count
        return QualityMetrics(cells @ fractions, float(fractions[is_novel].sum()), lost_fraction, scored_count)


def compute_nearest_distances(centres: Floats, cells: Floats) -> Floats:
    """Return the squared distance of `cells` [markers, cells] to the nearest of `centres` [centres, markers]."""
    distances: Floats = ((centres**2).sum(axis=1)[:, None] - 2 * centres @ cells).min(axis=0) + (cells**2).sum(axis=0)
    return distances


def get_cell_type_flags(tube_name: str | None, unknown_types: list[str], remaining: dict[str, int]) -> list[Flag]:
    """Flag cells that were excluded for their type. `remaining` has the events left after each step, that one last."""
    counts = list(remaining.values())
    if not unknown_types or counts[-2] == counts[-1]:
        return []
    names = [name or "(none)" for name in unknown_types[:MAX_LISTED_NAMES]]
    if len(unknown_types) > MAX_LISTED_NAMES:
        names.append("...")
    message = f"{counts[-2] - counts[-1]:,} cells were excluded, of types unknown to the model: {', '.join(names)}."
    return [Flag("unknown_cell_types", message, tube_name)]


def get_drift_flags(
    tube_name: str | None,
    reference: DriftReference,
    marker_names: Sequence[str],
    metrics: QualityMetrics,
    class_index: int,
) -> list[Flag]:
    """Flag the `metrics` that are outside the range of the predicted class `class_index`."""
    messages = {}
    if metrics.cell_count < reference.min_cell_count:
        messages["few_cells"] = (
            f"Only {metrics.cell_count:,} cells were scored, and this model expects at least "
            f"{reference.min_cell_count:,}."
        )
    expected = reference.class_ranges[class_index]
    tolerance = SAMPLING_STANDARD_ERRORS / math.sqrt(metrics.cell_count)
    excess = np.maximum(expected.min_shifts - metrics.shifts, metrics.shifts - expected.max_shifts)
    if shifted_markers := [index for index in np.argsort(-excess)[:MAX_LISTED_NAMES] if excess[index] > tolerance]:
        shifts = ", ".join(f"{marker_names[index]} ({metrics.shifts[index]:+.1f} SD)" for index in shifted_markers)
        messages["marker_shift"] = f"Marker means are outside the range of training samples of this class: {shifts}."
    if metrics.novel_fraction > expected.max_novel_fraction + tolerance / 2:
        messages["novel_cells"] = (
            f"{metrics.novel_fraction:.0%} of the cells are unlike any seen in training. "
            f"Up to {expected.max_novel_fraction:.0%} is expected."
        )
    if metrics.lost_fraction > expected.max_lost_fraction:
        messages["heavy_loss"] = (
            f"Clean-up removed {metrics.lost_fraction:.0%} of the events. "
            f"Up to {expected.max_lost_fraction:.0%} is expected."
        )
    return [Flag(code, message, tube_name) for code, message in messages.items()]
