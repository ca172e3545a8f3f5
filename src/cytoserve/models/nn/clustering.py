"""Assignment of cells to groups: annotated cell types, or k-means clusters if the files have no types."""

import math
import warnings
from collections import Counter

import torch
from sklearn.cluster import KMeans
from torch import Tensor, nn

from cytoserve.models.card import Shape
from cytoserve.models.optimising import draw_seed
from cytoserve.models.training_set import TrainingSet

MAX_FIT_CELLS = 20_000
MAX_FIT_VALUES = 1 << 22
COMPONENT_COUNT = 30
"""With more than twice this many markers, k-means runs on this many principal components."""
MAX_NAME_MARKERS = 4
MIN_NAME_DEVIATION = 0.5
"""A marker appears in a cluster's name only if the centre is over this many standard deviations from the mean."""


class Grouping(nn.Module):
    """Maps each cell to its annotated type, or else to the nearest cluster centre.

    Attributes:
        uses_cell_types: Whether the groups are annotated cell types.
        group_count: The number of types or clusters.
        centres: [clusters, markers], in descending order of cluster size. Empty if `uses_cell_types`.
    """

    centres: Tensor

    def __init__(self, shape: Shape, cluster_count: int, allow_cell_types: bool = True) -> None:
        super().__init__()
        self.uses_cell_types = allow_cell_types and shape.cell_types > 0
        self.group_count = shape.cell_types if self.uses_cell_types else cluster_count
        self.register_buffer("centres", torch.zeros(0 if self.uses_cell_types else cluster_count, shape.markers))

    def forward(self, cells: Tensor) -> Tensor:
        """Map [inputs, cells] to [1, cells] of group indices, as floats."""
        if self.uses_cell_types:
            return cells[-1:]
        markers = cells[: self.centres.shape[1]]
        # argmin_c |x - c|² = argmax_c (c · x - |c|² / 2)
        similarities = torch.addmm(self.centres.square().sum(dim=1, keepdim=True) / -2, self.centres, markers)
        return similarities.argmax(dim=0, keepdim=True).float()

    def fit(self, data: TrainingSet) -> list[str]:
        """Fit the clusters, if any, without using the labels, and return the name of each group."""
        if self.uses_cell_types:
            return data.panel.cell_types
        marker_count = data.shape.markers
        cells = data.subsample_cells(min(MAX_FIT_CELLS, MAX_FIT_VALUES // marker_count))[:, :marker_count]
        cells = cells.repeat(math.ceil(self.group_count / len(cells)), 1)
        if marker_count > 2 * COMPONENT_COUNT:
            axes = compute_principal_axes(cells, COMPONENT_COUNT)
        else:
            axes = torch.eye(marker_count)
        with warnings.catch_warnings(action="ignore"):  # With too few distinct cells, some clusters are just empty.
            kmeans = KMeans(self.group_count, n_init=1, max_iter=30, random_state=draw_seed())
            kmeans.fit((cells @ axes).numpy(force=True))
        order = torch.bincount(torch.as_tensor(kmeans.labels_), minlength=self.group_count).argsort(descending=True)
        self.centres.copy_(torch.as_tensor(kmeans.cluster_centers_)[order] @ axes.T)
        return _name_clusters(self.centres, data.panel.names)


def compute_principal_axes(rows: Tensor, axis_count: int) -> Tensor:
    """Return up to `axis_count` leading right singular vectors of `rows`, as [columns, axes], by randomised SVD."""
    axes: Tensor = torch.svd_lowrank(rows, min(axis_count, *rows.shape), niter=3)[2]
    return axes


def _name_clusters(centres: Tensor, marker_names: list[str]) -> list[str]:
    """Name each cluster uniquely by its most extreme markers, positive ones first, as in `CD19+ CD34+ CD3-`."""
    names = []
    name_counts: Counter[str] = Counter()
    for centre in centres:
        extreme_markers = sorted(centre.abs().argsort(descending=True)[:MAX_NAME_MARKERS].tolist())
        positive = [f"{marker_names[index]}+" for index in extreme_markers if centre[index] > MIN_NAME_DEVIATION]
        negative = [f"{marker_names[index]}-" for index in extreme_markers if centre[index] < -MIN_NAME_DEVIATION]
        name = " ".join(positive + negative) or "unmarked"
        name_counts[name] += 1
        names.append(name if name_counts[name] == 1 else f"{name} ({name_counts[name]})")
    return names
