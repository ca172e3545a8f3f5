"""Mini-batches for attention training: weighted subsamples of cells, stratified by sample and cell type."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cytoserve.models.mil.network import MilNetwork
from cytoserve.models.training_set import TrainingSet

MAX_BATCH_CASES = 32
DROPOUT_FACTOR = 1e-9
"""Multiplies the presence of a dropped type. It is not 0, so that a case with every type dropped uses them all."""


@dataclass(frozen=True)
class Bag:
    """Weighted cells that represent some cases.

    Attributes:
        cases: [cases] of case indices.
        cells: [cells, markers].
        strata: [cells] of `index in cases * type count + type`.
        weights: [cells], the fraction of its sample that each cell represents.
        presence: [cases, types], from `MilNetwork.compute_presence`.
    """

    cases: Tensor
    cells: Tensor
    strata: Tensor
    weights: Tensor
    presence: Tensor

    def compute_type_attention(self, network: MilNetwork) -> tuple[Tensor, Tensor]:
        """Pool the cells differentiably, and return the results of `MilNetwork.compute_type_attention`."""
        terms = network.compute_cell_terms(self.cells.T) * self.weights
        sums = terms.new_zeros(len(terms), self.presence.numel()).index_add(1, self.strata, terms)
        return network.compute_type_attention(sums.unflatten(1, self.presence.shape).transpose(0, 1), self.presence)


def match_sample_sizes(data: TrainingSet) -> TrainingSet:
    """Truncate samples until every class has the same size distribution, so that size does not predict the label.

    Drawing equally many cells per step is not sufficient: a small sample still has fewer distinct cells and noisier
    means.
    """
    sizes = data.sizes.float()
    quantile_levels = torch.zeros(len(data.labels))
    cases_by_class = [(data.labels == label).nonzero()[:, 0] for label in data.labels.unique()]
    for cases in cases_by_class:
        quantile_levels[cases[sizes[cases].argsort(stable=True)]] = torch.linspace(0, 1, len(cases))
    class_quantiles = torch.stack([sizes[cases].quantile(quantile_levels) for cases in cases_by_class])
    matched_sizes = class_quantiles.amin(dim=0).round().long()
    if matched_sizes.equal(data.sizes):
        return data
    cells = torch.cat([sample[:size] for sample, size in zip(data.get_samples(), matched_sizes, strict=True)])
    return replace(data, cells=cells, offsets=torch.cat([data.offsets[:1], matched_sizes.cumsum(dim=0)]))


class BagSampler:
    """Draws bags from a training set.

    Args:
        data: Defines the samples.
        cells: [cells, features], the markers of `data.cells` or a projection of them.
        cell_types: [cells] of type indices.
        network: Defines the number of types and their presence.
    """

    def __init__(self, data: TrainingSet, cells: Tensor, cell_types: Tensor, network: MilNetwork) -> None:
        self._cells = cells
        self._cell_types = cell_types
        self._type_count = type_count = network.grouping.group_count
        self._sizes = data.sizes
        self._cell_samples = data.cell_samples
        strata = self._cell_samples * type_count + cell_types
        self._sorted_rows = strata.argsort(stable=True)
        counts = torch.bincount(strata, minlength=len(self._sizes) * type_count)
        self._stratum_starts = (counts.cumsum(dim=0) - counts).view(-1, type_count)
        self._stratum_sizes = counts.view(-1, type_count)
        self._presence = network.compute_presence(self._stratum_sizes / self._sizes[:, None])

    def draw_training_bag(self, cases: Tensor, cell_count: int, type_dropout: float, generator: torch.Generator) -> Bag:
        """Draw about `cell_count` cells from a batch of `cases`, and drop each type with probability `type_dropout`.

        If `cell_count` is 0, return every cell of all `cases`, without dropout.
        """
        if not cell_count:
            return self.get_full_bag(cases)
        cases = cases[torch.randperm(len(cases), generator=generator)[:MAX_BATCH_CASES]]
        cells_per_type = max(1, cell_count // int(self._stratum_sizes[cases].count_nonzero()))
        bag = self.draw_stratified_bag(cases, cells_per_type, generator)
        is_dropped = torch.rand(bag.presence.shape, generator=generator) < type_dropout
        return replace(bag, presence=torch.where(is_dropped, bag.presence * DROPOUT_FACTOR, bag.presence))

    def get_full_bag(self, cases: Tensor) -> Bag:
        """Return every cell of `cases`."""
        bag_indices = torch.full_like(self._sizes, -1).index_put((cases,), torch.arange(len(cases)))[self._cell_samples]
        rows = slice(None) if len(cases) == len(self._sizes) else bag_indices >= 0
        return Bag(
            cases=cases,
            cells=self._cells[rows],
            strata=(bag_indices * self._type_count + self._cell_types)[rows],
            weights=1 / self._sizes[self._cell_samples[rows]],
            presence=self._presence[cases],
        )

    def draw_stratified_bag(self, cases: Tensor, cells_per_type: int, generator: torch.Generator) -> Bag:
        """Draw `cells_per_type` cells from every non-empty type of each of `cases`."""
        presence = self._presence[cases]
        strata = presence.flatten().nonzero()[:, 0]
        starts = self._stratum_starts[cases].flatten()[strata, None]
        counts = self._stratum_sizes[cases].flatten()[strata, None]
        jitter = torch.rand(len(strata), cells_per_type, generator=generator)
        quantiles = (torch.arange(cells_per_type) + jitter) / cells_per_type
        rows = self._sorted_rows[starts + torch.minimum((quantiles * counts).long(), counts - 1)].flatten()
        weights = counts[:, 0] / self._sizes[cases][strata // self._type_count] / cells_per_type
        return Bag(
            cases=cases,
            cells=self._cells.index_select(0, rows),
            strata=strata.repeat_interleave(cells_per_type),
            weights=weights.repeat_interleave(cells_per_type),
            presence=presence,
        )
