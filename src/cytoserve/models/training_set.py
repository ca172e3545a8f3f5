"""The input of a family's `fit`: one tube's preprocessed cells, concatenated without padding."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cytoserve.models.card import Shape
from cytoserve.models.pooling import Pool, pool_sample
from cytoserve.preprocessing.panel import Panel

BLOCK_CELLS = 8192
"""The number of cells per forward pass when a network is evaluated on a full training set."""


@dataclass(frozen=True)
class TrainingSet:
    """The cells, labels and grouping of one tube's training cases.

    Attributes:
        shape: The dimensions of the network to train.
        panel: The fitted panel that transformed and standardised the cells.
        cells: [cells, inputs]. Sample i is rows `offsets[i]` to `offsets[i + 1]`, in random order.
        offsets: [samples + 1].
        sample_case: [samples] of case indices. Without visits, sample i is case i.
        sample_visit: [samples] of visit indices.
        burdens: [samples], or None unless the manifest has burdens.
        labels: [cases] of class indices.
        subjects: [cases] of subject indices. A family that splits its training set must split by subject.
        covariates: [cases, covariates].
        cell_labels: [cells] of 1 for pathological, 0 for normal and NaN for unknown, if some samples were gated.
        final: Whether this fit will be registered, so that slow explanations should be computed. It must not affect
            the network.
        visit_names: The name of each visit index.
        sample_batches: The batch of each sample. It is for diagnostics, and must not be used for training.
    """

    shape: Shape
    panel: Panel
    cells: Tensor
    offsets: Tensor
    sample_case: Tensor
    sample_visit: Tensor
    burdens: Tensor | None
    labels: Tensor
    subjects: Tensor
    covariates: Tensor
    cell_labels: Tensor | None = None
    final: bool = False
    visit_names: list[str] = field(default_factory=list)
    sample_batches: list[str | None] = field(default_factory=list)

    def to(self, device: str) -> TrainingSet:
        """Return a copy with every tensor on `device`."""
        tensors: dict[str, Any] = {
            name: value.to(device) for name, value in vars(self).items() if torch.is_tensor(value)
        }
        return replace(self, **tensors)

    @property
    def sizes(self) -> Tensor:
        """[samples] of cell counts."""
        return self.offsets.diff()

    @property
    def cell_samples(self) -> Tensor:
        """[cells] of sample indices."""
        return torch.repeat_interleave(self.sizes)

    @property
    def present(self) -> Tensor:
        """[cases, visits], 1 where the case has the visit and otherwise 0."""
        return self.by_case(torch.ones(len(self.sample_case)))

    def by_case(self, values: Tensor, samples: Tensor | slice = slice(None)) -> Tensor:
        """Scatter `values`, which has one row for each of `samples`, into a zero-filled [cases, visits, ...]."""
        table = values.new_zeros(len(self.labels), self.shape.visits, *values.shape[1:])
        return table.index_put((self.sample_case[samples], self.sample_visit[samples]), values)

    def get_sample(self, index: int) -> Tensor:
        """Return a view of the cells of sample `index`, [cells, inputs]."""
        return self.cells[self.offsets[index] : self.offsets[index + 1]]

    def get_samples(self) -> list[Tensor]:
        """Return a view of the cells of every sample, each [cells, inputs]."""
        return list(self.cells.split(self.sizes.tolist()))

    def subsample_cells(self, cell_count: int) -> Tensor:
        """Return about `cell_count` cells, [cells, inputs], with the same maximum number from each sample."""
        cells_per_sample = max(1, cell_count // len(self.sizes))
        return torch.cat([sample[:cells_per_sample] for sample in self.get_samples()])

    @torch.no_grad()
    def pool_samples(self, cell_function: Callable[[Tensor], Tensor], pool: Pool) -> Tensor:
        """Apply `cell_function` and `pool` to every sample, as the engine does, and return [samples, pooled values]."""
        pooled_features = [pool_sample(pool, cell_function(sample.T).numpy()) for sample in self.get_samples()]
        return torch.from_numpy(np.stack(pooled_features)).float()
