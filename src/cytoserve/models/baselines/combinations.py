"""A supervised summary: the products of two or three markers whose sample means best separate the classes."""

import torch
from torch import Tensor, nn

from cytoserve.models.baselines.summaries import Summary, SummaryFitter
from cytoserve.models.card import Shape
from cytoserve.models.nn.heads import append_visit_changes, compute_moments
from cytoserve.models.pooling import MeanPool
from cytoserve.models.training_set import TrainingSet

CELLS_PER_SAMPLE = 4096


class Combinations(Summary):
    """The sample means of up to `max_products` products of soft signs, tanh(2x), which measure co-expression.

    Attributes:
        factors: [3, products] of rows of the soft signs. Row 0 is all ones, so a triple that includes it is a pair.
    """

    name = "marker combinations"
    factors: Tensor

    def __init__(self, shape: Shape, max_products: int) -> None:
        super().__init__()
        self._marker_count = shape.markers
        self._triples = torch.combinations(torch.arange(shape.markers + 1), 3).T
        self.output_count = self.pooled_count = min(max_products, self._triples.shape[1])
        self.pool = MeanPool()
        self.register_buffer("factors", torch.zeros(3, self.output_count, dtype=torch.int64))

    def forward(self, cells: Tensor) -> Tensor:
        signs = self._compute_soft_signs(cells)
        return signs[self.factors[0]] * signs[self.factors[1]] * signs[self.factors[2]]

    def prepare_fitter(self, data: TrainingSet) -> SummaryFitter:
        sample_means = [self._compute_product_means(sample[:CELLS_PER_SAMPLE].T) for sample in data.get_samples()]
        candidates = data.by_case(torch.stack(sample_means))
        if data.shape.visits > 1:
            candidates = append_visit_changes(candidates, data.present)

        def select_products(cases: Tensor) -> Tensor:
            presence_mask = data.present[cases]
            means, deviations = compute_moments(candidates[cases], presence_mask)
            z_scores = ((candidates[cases] - means) / deviations * presence_mask[:, :, None]).flatten(start_dim=1)
            separations = _compute_between_class_squares(z_scores, data.labels[cases])
            triple_separations = separations.view(-1, self._triples.shape[1]).amax(dim=0)
            self.factors = self._triples[:, triple_separations.topk(self.output_count).indices]
            return data.pool_samples(self, self.pool)

        return select_products

    def _compute_soft_signs(self, cells: Tensor) -> Tensor:
        """Map [inputs, cells] to [1 + markers, cells]."""
        return torch.cat([torch.ones_like(cells[:1]), torch.tanh(2 * cells[: self._marker_count])])

    def _compute_product_means(self, cells: Tensor) -> Tensor:
        """Map [inputs, cells] to the mean product of every triple, [triples]."""
        signs = self._compute_soft_signs(cells)
        sums = signs.new_zeros((len(signs),) * 3)
        for row in range(len(signs) - 2):
            later_rows = signs[row + 1 :]
            sums[row, row + 1 :, row + 1 :] = (later_rows * signs[row]) @ later_rows.T
        return sums[tuple(self._triples)] / signs.shape[1]


def _compute_between_class_squares(z_scores: Tensor, labels: Tensor) -> Tensor:
    """Return the between-class sum of squares, Σ_k n_k mean_k², of each column of standardised [cases, columns]."""
    one_hot = nn.functional.one_hot(labels).float()
    return ((one_hot.T @ z_scores).square() / one_hot.sum(dim=0).clamp(min=1)[:, None]).sum(dim=0)
