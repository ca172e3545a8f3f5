"""Each sample's mean cell score, computed exactly or estimated from a few hundred cells."""

import torch
from torch import Tensor

from cytoserve.models.csnn.network import Csnn
from cytoserve.models.training_set import BLOCK_CELLS, TrainingSet

SAMPLES_PER_STEP = 48
CELLS_PER_SAMPLE = 256


@torch.no_grad()
def score_all_cells(network: Csnn, data: TrainingSet, as_logits: bool = False) -> Tensor:
    """Return the score of every training cell, [cells], or its logit if `as_logits`."""
    cell_function = network.scorer if as_logits else network.cells
    return torch.cat([cell_function(block.T)[0] for block in data.cells.split(BLOCK_CELLS)])


def average_by_sample(scores: Tensor, data: TrainingSet) -> Tensor:
    """Map [cells] to the mean of each sample, [samples]."""
    return torch.segment_reduce(scores, "mean", offsets=data.offsets)


class ScoreSampler:
    """Estimates mean scores by self-normalised importance sampling.

    A uniform draw of 256 cells would usually miss a population of 0.1%. The proposal is therefore an equal mixture of
    the uniform distribution and one proportional to the scores s at the time of construction:

        q_j ∝ (1 + s_j / mean(s)) / 2,      estimate = Σ_j (score_j / q_j) / Σ_j (1 / q_j)
    """

    def __init__(self, network: Csnn, data: TrainingSet) -> None:
        self._network = network
        self._data = data
        scores = score_all_cells(network, data).double() + 1e-9
        sizes = data.sizes
        proposal = (1 + scores / average_by_sample(scores, data).repeat_interleave(sizes)) / 2
        self._weights = (1 / proposal).float()
        # Each sample's probabilities sum to 1, so sample i covers the interval from i to i + 1.
        self._cumulative = (proposal / sizes.repeat_interleave(sizes)).cumsum(dim=0)

    def estimate_means(self, shift: float) -> tuple[Tensor, Tensor]:
        """Draw a batch of samples, and estimate their mean scores.

        Args:
            shift: The standard deviation of a random offset to each marker of each sample.

        Returns:
            The sample indices and their differentiable mean scores, each [batch].
        """
        data = self._data
        samples = torch.randperm(len(data.labels))[:SAMPLES_PER_STEP]
        random_starts = torch.rand(len(samples), 1, dtype=torch.float64)
        quantiles = (torch.arange(CELLS_PER_SAMPLE) + random_starts) / CELLS_PER_SAMPLE
        rows = torch.searchsorted(self._cumulative, samples[:, None] + quantiles).clamp(max=len(data.cells) - 1)
        cells = data.cells.index_select(0, rows.flatten()).view(*rows.shape, -1)
        cells += shift * torch.randn(len(samples), 1, data.shape.markers)
        scores = self._network.cells(cells.flatten(end_dim=1).T).view(rows.shape)
        weights = self._weights[rows]
        return samples, (scores * weights).sum(dim=1) / weights.sum(dim=1)
