"""Rectangular gates that approximate a model's cell scores. They explain a result, and never affect it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cytoserve.data.arrays import Floats, Mask

DEFAULT_SCORE_THRESHOLD = 0.5


@dataclass(frozen=True)
class Bound:
    """`low <= value < high` for one marker index, as in Gating-ML, in the file's units after compensation."""

    marker: int
    low: float | None = None
    high: float | None = None

    def contains(self, values: Floats) -> Mask:
        """Return which of the marker's `values` satisfy the bound."""
        low = -np.inf if self.low is None else self.low
        high = np.inf if self.high is None else self.high
        # numpy would round a Python float to the float32 of `values` before comparing.
        return (values >= np.float64(low)) & (values < np.float64(high))


@dataclass(frozen=True)
class Population:
    """The bounds on the path from the decision tree's root to a high-scoring leaf. Populations are disjoint."""

    bounds: list[Bound]

    @property
    def steps(self) -> list[list[Bound]]:
        """The bounds in pairs, each of which is one gate on a dot plot."""
        return [self.bounds[start : start + 2] for start in range(0, len(self.bounds), 2)]

    def contains(self, values: Mapping[int, Floats]) -> Mask:
        """Return which cells are in the population. `values` maps a marker index to the cells' values."""
        return apply_bounds(self.bounds, values)


def apply_bounds(bounds: Sequence[Bound], values: Mapping[int, Floats]) -> Mask:
    """Return which cells satisfy all `bounds`. `values` maps a marker index to the cells' values."""
    is_inside: Mask = np.logical_and.reduce([bound.contains(values[bound.marker]) for bound in bounds])
    return is_inside


@dataclass(frozen=True)
class Agreement:
    """The overlap of a set of cells with the high-scoring cells. A value is None if its denominator is zero.

    Attributes:
        precision: The fraction of the set that scores high.
        recall: The fraction of the high-scoring cells that is in the set.
    """

    precision: float | None
    recall: float | None

    @classmethod
    def from_masks(cls, is_selected: Mask, is_high: Mask, weights: Floats | None = None) -> Agreement:
        """Compare two masks over the same cells, optionally with a weight for each cell."""
        overlap, *totals = (
            float(mask.sum() if weights is None else weights[mask].sum())
            for mask in (is_selected & is_high, is_selected, is_high)
        )
        return cls(*(min(overlap / total, 1.0) if total else None for total in totals))


@dataclass(frozen=True)
class ClusterCheck:
    """A comparison of the scores with k-means clusters, which are fitted without scores or labels.

    Attributes:
        cluster_count: The number of clusters.
        specific_count: The number of clusters that are almost absent from the first class.
        agreement: Between the cells of those clusters and the high-scoring cells.
    """

    cluster_count: int
    specific_count: int
    agreement: Agreement


@dataclass(frozen=True)
class SampleFractions:
    """The fractions of one anonymous training sample's cells that score high, and are in each gate or cluster."""

    label: int
    high: float
    populations: list[float]
    specific_clusters: float


@dataclass(frozen=True)
class Gating:
    """One tube's surrogate gates. Every training sample has the same weight in these figures.

    Attributes:
        threshold: The score above which a cell scores high.
        per_cell: Whether scores shrink as samples grow, so that `threshold` must be divided by the cell count.
        reference_fraction: The high-scoring fraction of the first class's cells or, with more than two, of all cells.
        populations: The gates, by decreasing recall.
        agreements: One for each population.
        fitted: The agreement of all populations together.
        held_out: The agreement of trees fitted to half of the subjects, on the other half.
        clusters: The comparison with unsupervised clusters.
        samples: The fractions in each training sample.
    """

    threshold: float
    per_cell: bool
    reference_fraction: float
    populations: list[Population]
    agreements: list[Agreement]
    fitted: Agreement
    held_out: Agreement
    clusters: ClusterCheck
    samples: list[SampleFractions]

    @property
    def markers(self) -> list[int]:
        """The indices of the markers that the gates use, in order of first use."""
        return list(dict.fromkeys(bound.marker for population in self.populations for bound in population.bounds))


def format_population_name(index: int) -> str:
    """Return `P1` for index 0."""
    return f"P{index + 1}"
