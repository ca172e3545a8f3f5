"""Summaries: fixed-length feature vectors of a sample. Those in this module do not use the labels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from cytoserve.models.card import Shape
from cytoserve.models.contract import StoredModule
from cytoserve.models.nn.clustering import Grouping, compute_principal_axes
from cytoserve.models.pooling import GroupPool, HistogramPool, MeanPool
from cytoserve.models.training_set import TrainingSet

type SummaryFitter = Callable[[Tensor], Tensor]
"""Fits a summary using the labels of the given case indices only, and returns [all samples, pooled values]."""

HISTOGRAM_LIMIT = 10.0
"""Quantiles are computed within this many standard deviations of the mean."""
MAX_TOTAL_BINS = 1 << 17
PCA_CELLS = 4096
SHRINKAGE_FRACTION = 0.05
"""The mean of a group with this fraction of a sample's cells is shrunk halfway to the training mean."""


class Summary(StoredModule, ABC):
    """A cell function and a pool that map a sample to features, with a linear cell score.

    Attributes:
        name: The summary's name in findings.
        pool: Reduces the outputs of `forward`.
        output_count: The number of outputs per cell.
        pooled_count: The number of pooled values per sample.
    """

    name: str
    pool: MeanPool | GroupPool | HistogramPool
    output_count: int
    pooled_count: int

    @abstractmethod
    def forward(self, cells: Tensor) -> Tensor:
        """Map [inputs, cells] to [output_count, cells]."""

    @property
    def feature_count(self) -> int:
        return self.pooled_count

    def compute_features(self, pooled: Tensor) -> Tensor:
        """Map [..., pooled_count] to [..., feature_count]."""
        return pooled

    def prepare_fitter(self, data: TrainingSet) -> SummaryFitter:
        """Fit the unsupervised part once, and return a function that fits the supervised part for each fold."""
        pooled_features = data.pool_samples(self, self.pool)
        return lambda cases: pooled_features

    @property
    def score_term_count(self) -> int:
        """The number of weights in `score_cells`."""
        return self.output_count

    def compute_score_terms(self, data: TrainingSet) -> Tensor:
        """Return [samples, score_term_count]: the sample means of the terms that `score_cells` weights."""
        return data.pool_samples(self, MeanPool())

    def score_cells(self, outputs: Tensor, weights: Tensor) -> Tensor:
        """Map [output_count, cells] to [1, cells], linearly in `weights`, which is [score_term_count]."""
        return weights[None] @ outputs


class Means(Summary):
    """The mean of each marker."""

    name = "means"

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.pool = MeanPool()
        self.output_count = self.pooled_count = shape.markers

    def forward(self, cells: Tensor) -> Tensor:
        return cells[: self.output_count]


class Coordinates(nn.Module):
    """A cell's markers or, if `component_count` is not 0, its leading principal components at unit variance."""

    axes: Tensor

    def __init__(self, shape: Shape, component_count: int) -> None:
        super().__init__()
        self._marker_count = shape.markers
        self.dimension_count = component_count or shape.markers
        self.register_buffer("axes", torch.zeros(component_count, shape.markers))

    def forward(self, cells: Tensor) -> Tensor:
        markers = cells[: self._marker_count]
        return self.axes @ markers if len(self.axes) else markers

    def fit(self, data: TrainingSet) -> None:
        if len(self.axes):
            cells = data.subsample_cells(PCA_CELLS)[:, : self._marker_count]
            axes = compute_principal_axes(cells, len(self.axes))
            self.axes[: axes.shape[1]] = (axes / (cells @ axes).std(dim=0).clamp(min=1e-3)).T


class Quantiles(Summary):
    """The quantiles at `levels` of each marker, or of each of `component_count` principal components."""

    def __init__(self, shape: Shape, levels: Sequence[float], component_count: int = 0) -> None:
        super().__init__()
        self.name = "quantiles of components" if component_count else "quantiles"
        self.coordinates = Coordinates(shape, component_count)
        self.output_count = self.coordinates.dimension_count
        self.pooled_count = self.output_count * len(levels)
        bin_count = min(512, max(32, MAX_TOTAL_BINS // self.output_count))
        self.pool = HistogramPool(-HISTOGRAM_LIMIT, HISTOGRAM_LIMIT, bin_count, list(levels))

    def forward(self, cells: Tensor) -> Tensor:
        coordinates: Tensor = self.coordinates(cells)
        return coordinates

    def prepare_fitter(self, data: TrainingSet) -> SummaryFitter:
        self.coordinates.fit(data)
        return super().prepare_fitter(data)


class GroupMeans(Summary):
    """The shift of each group's mean from its training mean, shrunk to 0 for a group with few cells.

        feature = (mean - training mean) * fraction / (fraction + SHRINKAGE_FRACTION)

    Attributes:
        training_means: [coordinates, groups].
    """

    stored_keys: ClassVar = {"training_means": "usual"}
    training_means: Tensor

    def __init__(self, shape: Shape, cluster_count: int, component_count: int = 0) -> None:
        super().__init__()
        self.grouping = Grouping(shape, cluster_count)
        self.coordinates = Coordinates(shape, component_count)
        group_count = self.grouping.group_count
        groups = "cell types" if self.grouping.uses_cell_types else f"{cluster_count} clusters"
        self.name = f"means within {groups}"
        self.pool = GroupPool(group_count)
        self.output_count = self.coordinates.dimension_count + 1
        self.pooled_count = self.output_count * group_count
        self.register_buffer("training_means", torch.zeros(self.coordinates.dimension_count, group_count))

    def forward(self, cells: Tensor) -> Tensor:
        return torch.cat([self.coordinates(cells), self.grouping(cells)])

    @property
    def feature_count(self) -> int:
        return self.training_means.numel()

    def compute_features(self, pooled: Tensor) -> Tensor:
        sums, fractions = pooled.unflatten(-1, (self.output_count, -1)).split([self.output_count - 1, 1], dim=-2)
        shifts: Tensor = (sums - fractions * self.training_means) / (fractions + SHRINKAGE_FRACTION)
        return shifts.flatten(start_dim=-2)

    def prepare_fitter(self, data: TrainingSet) -> SummaryFitter:
        self.grouping.fit(data)
        self.coordinates.fit(data)
        pooled_features = data.pool_samples(self, self.pool)
        totals = pooled_features.sum(dim=0).view(self.output_count, -1)
        self.training_means.copy_(totals[:-1] / totals[-1].clamp(min=1e-9))
        return lambda cases: pooled_features

    @property
    def score_term_count(self) -> int:
        return self.pooled_count

    def compute_score_terms(self, data: TrainingSet) -> Tensor:
        return data.pool_samples(self, self.pool)

    def score_cells(self, outputs: Tensor, weights: Tensor) -> Tensor:
        group_weights = weights.view(self.output_count, -1).T
        group_scores = torch.addmm(group_weights[:, -1:], group_weights[:, :-1], outputs[:-1])
        return group_scores.gather(0, outputs[-1:].long())


class Proportions(Summary):
    """The square root of each group's fraction of the cells. The root stabilises the sampling variance."""

    def __init__(self, shape: Shape, cluster_count: int, allow_cell_types: bool = True) -> None:
        super().__init__()
        self.grouping = Grouping(shape, cluster_count, allow_cell_types)
        self.name = "cell-type shares" if self.grouping.uses_cell_types else f"shares of {cluster_count} clusters"
        self.pool = GroupPool(self.grouping.group_count)
        self.output_count = 1
        self.pooled_count = self.grouping.group_count

    def forward(self, cells: Tensor) -> Tensor:
        group_indices: Tensor = self.grouping(cells)
        return group_indices

    def compute_features(self, pooled: Tensor) -> Tensor:
        return pooled.sqrt()

    def prepare_fitter(self, data: TrainingSet) -> SummaryFitter:
        self.grouping.fit(data)
        return super().prepare_fitter(data)

    @property
    def score_term_count(self) -> int:
        return self.grouping.group_count

    def compute_score_terms(self, data: TrainingSet) -> Tensor:
        return data.pool_samples(self, self.pool)

    def score_cells(self, outputs: Tensor, weights: Tensor) -> Tensor:
        return weights[None].gather(1, outputs.long())
