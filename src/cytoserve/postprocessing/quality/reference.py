"""The stored description of the training samples, against which a new sample is checked."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NoveltyReference:
    """The distribution of the training cells over a tube's explained markers.

    Attributes:
        min_cell_count: A sample with fewer scored cells is flagged.
        centres: [clusters, markers] k-means centres of the standardised training cells.
        novelty_threshold: A cell is novel if its squared distance to every centre exceeds this.
    """

    min_cell_count: int
    centres: list[list[float]]
    novelty_threshold: float


@dataclass(frozen=True)
class ExpectedRange:
    """The prediction intervals of one class's quality metrics.

    Attributes:
        min_shifts: For each explained marker, the lowest expected mean, in training standard deviations.
        max_shifts: The highest expected means.
        max_novel_fraction: The highest expected fraction of novel cells.
        max_lost_fraction: The highest expected fraction of events that clean-up removes.
    """

    min_shifts: list[float]
    max_shifts: list[float]
    max_novel_fraction: float
    max_lost_fraction: float


@dataclass(frozen=True)
class DriftReference(NoveltyReference):
    """A `NoveltyReference` with the ranges that held-out samples had.

    Attributes:
        class_ranges: One for each class, since a shift that is normal in leukaemia must flag a sample called healthy.
    """

    class_ranges: list[ExpectedRange]
