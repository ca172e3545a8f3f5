"""Mini-batches for cytoGPNet: a systematic subsample of the cells of every sample of some cases."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cytoserve.models.cytogpnet.network import compute_attention
from cytoserve.models.training_set import TrainingSet

MAX_STEP_VALUES = 1 << 21
"""The maximum of cells times markers in one step. It limits the cell count when there are thousands of genes."""


@dataclass(frozen=True)
class Batch:
    """Cells that represent some cases.

    Attributes:
        data: The training set.
        cases: [cases] of case indices.
        samples: [samples], the indices of all samples of `cases`.
        rows: [cells] of rows of `data.cells`.
        cell_samples: [cells] of indices into `samples`.
    """

    data: TrainingSet
    cases: Tensor
    samples: Tensor
    rows: Tensor
    cell_samples: Tensor

    @classmethod
    def from_cases(cls, data: TrainingSet, cases: Tensor, cell_count: int, row_order: Tensor | None = None) -> Batch:
        """Draw evenly spaced cells from each sample of `cases`, from a random start.

        Args:
            data: The training set.
            cases: [cases] of case indices.
            cell_count: The approximate total number of cells, or 0 for all.
            row_order: The order in which cells are spaced, from `sort_rows_by_value`. By default, the stored order.
        """
        samples = torch.isin(data.sample_case, cases).nonzero()[:, 0]
        sizes = data.sizes[samples]
        counts = sizes.clamp(max=max(2, cell_count // len(samples))) if cell_count else sizes
        cell_samples = torch.repeat_interleave(counts)
        draw_indices = torch.arange(len(cell_samples)) - (counts.cumsum(dim=0) - counts)[cell_samples]
        random_starts = (torch.rand(len(samples), dtype=torch.float64) * sizes).long()
        cell_indices = (draw_indices * sizes[cell_samples] + random_starts[cell_samples]) // counts[cell_samples]
        rows = data.offsets[samples][cell_samples] + cell_indices
        return cls(data, cases, samples, rows if row_order is None else row_order[rows], cell_samples)

    @classmethod
    def from_random_cases(
        cls, data: TrainingSet, case_count: int, cell_count: int, row_order: Tensor | None = None
    ) -> Batch:
        """Draw the batch of one training step: `from_cases` on up to `case_count` random cases."""
        cases = torch.randperm(len(data.labels))[:case_count]
        return cls.from_cases(data, cases, min(cell_count, MAX_STEP_VALUES // data.shape.markers), row_order)

    @property
    def cells(self) -> Tensor:
        """[inputs, cells]."""
        return self.data.cells.index_select(0, self.rows).T

    @property
    def cell_visits(self) -> Tensor:
        """[cells] of visit indices."""
        return self.data.sample_visit[self.samples][self.cell_samples]

    @property
    def present(self) -> Tensor:
        """[cases, visits] of 0 or 1."""
        return self.data.present[self.cases]

    def compute_summaries(self, attention_coefficients: Tensor, values: Tensor) -> Tensor:
        """Pool `values`, [draws, cells], to the summaries s of `VisitAttentionNetwork`, [draws, cases, visits]."""
        weights = compute_attention(attention_coefficients.index_select(0, self.cell_visits), values)
        zeros = values.new_zeros(len(values), len(self.samples))
        weighted_sums = zeros.index_add(1, self.cell_samples, weights * values)
        summaries = weighted_sums / zeros.index_add(1, self.cell_samples, weights)
        return self.data.by_case(summaries.T, self.samples)[self.cases].permute(2, 0, 1)


@torch.no_grad()
def sort_rows_by_value(data: TrainingSet, values: Tensor) -> Tensor:
    """Return the rows of `data.cells`, sorted by sample and then by `values`, [cells].

    Cells that are evenly spaced in this order have almost the same summary as all cells.
    """
    order = values.argsort(stable=True)
    return order[data.cell_samples[order].argsort(stable=True)]
