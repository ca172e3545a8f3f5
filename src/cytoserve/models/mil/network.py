"""Attention over the cells of each type, then over the types."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from cytoserve.models.attribution import AttentionAttribution
from cytoserve.models.card import Shape
from cytoserve.models.contract import Network
from cytoserve.models.mil.settings import MilSettings
from cytoserve.models.nn.clustering import Grouping
from cytoserve.models.nn.layers import CellLinear, build_mlp
from cytoserve.models.pooling import GroupPool

MAX_LOG_ATTENTION = 25.0
HALF_PRESENCE_CELLS = 10.0
"""The cell count at which a type's presence is 0.5."""
EPSILON = 1e-30


class MilNetwork(Network):
    """Hierarchical attention. For cell j of type i, with f a multilayer perceptron:

        h_ij = relu(f(x_ij))
        alpha_ij = softmax_j(w · h_ij)               h_i = Σ_j alpha_ij h_ij
        beta_i = softmax_i(v · h_i + log presence_i)
        logits = Σ_i beta_i W h_i + b + G covariates

    Everything after f is linear in h, so a cell outputs only W h, v · h and exp(w · h). Two classes have one logit.

    Attributes:
        has_cell_attention: If False, alpha is uniform.
        has_type_attention: If False, beta is each type's fraction of the total cell attention, so that the grouping
            into types has no effect.
        median_cell_count: The size of the median training sample, which scales `compute_presence`.
    """

    attribution = AttentionAttribution()
    stored_keys: ClassVar = {"median_cell_count": "usual_cells"}
    has_cell_attention: ClassVar[bool] = True
    has_type_attention: ClassVar[bool] = True
    median_cell_count: Tensor

    def __init__(self, shape: Shape, settings: MilSettings) -> None:
        super().__init__(shape, settings)
        self.logit_count = 1 if shape.classes == 2 else shape.classes
        self.grouping = Grouping(shape, settings.clusters)
        self.pool = GroupPool(self.grouping.group_count)
        self.encoder = nn.Sequential(*build_mlp([shape.markers, *settings.hidden]), nn.ReLU())
        self.readout = CellLinear(settings.hidden[-1], self.logit_count + 2)  # The rows of W, then v, then w.
        nn.init.zeros_(self.readout.weight)
        nn.init.zeros_(self.readout.bias).requires_grad_(False)
        self.bias = nn.Parameter(torch.zeros(self.logit_count))
        self.covariate_weights = nn.Parameter(torch.zeros(shape.covariates, self.logit_count))
        self.register_buffer("median_cell_count", torch.tensor(1e9))

    def compute_cell_terms(self, markers: Tensor) -> Tensor:
        """Map [markers, cells] to [logits + 2, cells]: e W h, e v · h and e, where e = exp(w · h)."""
        projections = self.readout(self.encoder(markers))
        if not self.has_cell_attention:
            return torch.cat([projections[:-1], torch.ones_like(projections[-1:])])
        attention = projections[-1:].clamp(-MAX_LOG_ATTENTION, MAX_LOG_ATTENTION).exp()
        return torch.cat([projections[:-1] * attention, attention])

    def cells(self, cells: Tensor) -> Tensor:
        return torch.cat([self.compute_cell_terms(cells[: self.shape.markers]), self.grouping(cells)])

    def compute_presence(self, fractions: Tensor) -> Tensor:
        """Return n / (n + HALF_PRESENCE_CELLS), where n is a type's cell count in a sample of the median size.

        It reduces the attention of a type with few cells, whose mean is mostly noise.
        """
        expected_counts = fractions * self.median_cell_count
        return expected_counts / (expected_counts + HALF_PRESENCE_CELLS)

    def compute_type_attention(self, term_sums: Tensor, presence: Tensor) -> tuple[Tensor, Tensor]:
        """Apply both levels of attention.

        Args:
            term_sums: [cases, logits + 2, types], the sums of `compute_cell_terms` by type.
            presence: [cases, types], from `compute_presence`.

        Returns:
            beta, [cases, types], and the type logits W h_i, [cases, logits, types].
        """
        attention_sums = term_sums[:, -1]
        type_means = term_sums[:, :-1] / attention_sums[:, None].clamp(min=EPSILON)
        if not self.has_type_attention:
            return attention_sums / attention_sums.sum(dim=1, keepdim=True), type_means[:, :-1]
        log_presence = torch.where(presence > 0, presence.clamp(min=EPSILON).log(), -1e30)
        return torch.softmax(type_means[:, -1] + log_presence, dim=1), type_means[:, :-1]

    def compute_baseline(self, covariates: Tensor) -> Tensor:
        """Return b + G covariates, [cases, logits]."""
        if self.shape.covariates:
            return self.bias + covariates @ self.covariate_weights
        return self.bias.expand(covariates.shape[0], -1)

    def compute_class_logits(self, attention: Tensor, type_logits: Tensor, covariates: Tensor) -> Tensor:
        """Map the results of `compute_type_attention` and [cases, covariates] to [cases, classes]."""
        logits = (attention[:, None] * type_logits).sum(dim=2) + self.compute_baseline(covariates)
        return torch.cat([-logits / 2, logits / 2], dim=1) if self.logit_count == 1 else logits

    def head(self, pooled: Tensor, present: Tensor, covariates: Tensor) -> Tensor:
        attention, type_logits = self._attend_to_pooled(pooled)
        return self.compute_class_logits(attention, type_logits, covariates)

    def details(self, pooled: Tensor, present: Tensor, covariates: Tensor) -> dict[str, Tensor]:
        attention, _ = self._attend_to_pooled(pooled)
        return {
            AttentionAttribution.ATTENTION_DETAIL: attention,
            AttentionAttribution.BASELINE_DETAIL: self.compute_baseline(covariates),
        }

    def _attend_to_pooled(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        table = pooled[:, 0].unflatten(1, (-1, self.grouping.group_count))
        return self.compute_type_attention(table[:, :-1], self.compute_presence(table[:, -1]))


class TypeAttentionNetwork(MilNetwork):
    """Mean pooling within each type, and attention over the types."""

    has_cell_attention = False


class CellAttentionNetwork(MilNetwork):
    """Attention over all cells, regardless of type."""

    has_type_attention = False


class MeanPoolingNetwork(MilNetwork):
    """Mean pooling over all cells."""

    has_cell_attention = False
    has_type_attention = False
