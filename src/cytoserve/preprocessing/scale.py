"""Detects a sample whose values are on a different scale from the training samples, such as a transformed export."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cytoserve.data.arrays import Floats
from cytoserve.errors import InputError

PROBE_EVENT_COUNT = 1024
MIN_TOLERANCE = np.log(3.0)
MIN_LOGARITHMIC_INCREASE = np.log(1.6)
"""Disease can displace the bright cells, but cannot raise most markers by decades, as another cofactor or range can."""
MIN_MARKERS_FOR_MEDIAN = 5
ZERO_MARKER_SHIFT = -np.log(1000.0)


@dataclass(frozen=True)
class ScaleRange:
    """The accepted range of a sample's overall intensity.

    A marker's level is the log of the 99th percentile of its absolute values. A sample's shift is the median over
    markers of `level - reference_level`: biology changes a few markers, but a change of scale changes most.

    Attributes:
        markers: The indices of the markers that are checked.
        reference_levels: The reference level of each of `markers`: its median over the training samples.
        tolerance: The maximum absolute shift.
        max_increase: A tighter limit on a positive shift, for values that are already logarithmic.
    """

    markers: list[int]
    reference_levels: list[float]
    tolerance: float
    max_increase: float | None = None

    @classmethod
    def fit(cls, samples: Sequence[Floats], markers: Sequence[int], *, is_logarithmic: bool) -> ScaleRange:
        """Fit the range to the rows `markers` of `samples`, each compensated and of shape [markers, cells]."""
        levels = np.stack([_compute_levels(linear[list(markers)]) for linear in samples])
        nonzero_indices = np.flatnonzero(np.isfinite(levels).mean(axis=0) > 0.5).tolist()
        if not nonzero_indices:
            return cls([], [], 0.0)
        reference_levels = np.nanmedian(levels[:, nonzero_indices], axis=0)
        shifts = [abs(_compute_shift(sample_levels[nonzero_indices], reference_levels)) for sample_levels in levels]
        # Use the upper quartile, so that one mis-scaled training file is rejected instead of widening the range.
        tolerance = 3 * np.quantile(shifts, 0.75, method="lower")
        if len(nonzero_indices) < MIN_MARKERS_FOR_MEDIAN:  # The disease alone can shift most of a few markers.
            tolerance = max(tolerance, max(shifts) + MIN_TOLERANCE)
        return cls(
            markers=[markers[index] for index in nonzero_indices],
            reference_levels=reference_levels.tolist(),
            tolerance=float(max(MIN_TOLERANCE, tolerance)),
            max_increase=float(max(MIN_LOGARITHMIC_INCREASE, tolerance)) if is_logarithmic else None,
        )

    def check_intensities(self, linear: Floats) -> None:
        """Raise `wrong_scale` if the shift of `linear`, compensated [markers, cells], is outside the range."""
        cell_count = linear.shape[1]
        if not self.markers or cell_count == 0:
            return
        shift = _compute_shift(_compute_levels(linear[self.markers]), np.array(self.reference_levels))
        limit = self.max_increase if self.max_increase and shift > 0 else self.tolerance
        if abs(shift) > limit + 10 / cell_count:  # A very small sample may contain no bright cell.
            ratio = np.exp(abs(shift))
            ratio_text = f"{ratio:,.1f}" if ratio < 10 else f"{ratio:,.0f}"
            raise InputError(
                "wrong_scale",
                f"the values are about {ratio_text} times {'larger' if shift > 0 else 'smaller'} than in the training "
                "files, so the sample is on another scale or is unstained. Export it with the instrument range and "
                "the transform of the training files.",
            )


def _compute_levels(linear: Floats) -> Floats:
    """Return the log of the 99th percentile of each row's absolute values, or NaN if that percentile is 0."""
    percentiles = np.sort(np.abs(linear), axis=1)[:, int(0.99 * linear.shape[1])]
    return np.log(np.where(percentiles > 0, percentiles, np.nan))


def _compute_shift(levels: Floats, reference_levels: Floats) -> float:
    return float(np.median(np.nan_to_num(levels - reference_levels, nan=ZERO_MARKER_SHIFT)))
