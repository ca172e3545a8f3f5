"""Logistic or softmax regression on a case's visit summaries.

Throughout, summaries are [..., cases, visits], and `present` is [cases, visits] of 0 or 1.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn

from cytoserve.models.card import Shape
from cytoserve.models.contract import StoredModule
from cytoserve.models.nn.heads import MAX_Z_SCORE

MAX_CORRELATION = 0.999
MIN_CHANGE_VARIANCE = 1e-3
BACKFITTING_ITERATIONS = 4
CASE_DIM = -2
VISIT_DIM = -1


class TrajectoryHead(StoredModule):
    """A linear classifier on the mean level of a case's summaries and on each visit's change from that level.

    Level and changes are scaled separately, so that a small change within a subject is learnt as fast as a large
    difference between subjects. A missing visit is imputed with its conditional mean under equal correlations r,
    given the n observed z-scores, because the cohort mean would appear as a change:

        z_missing = r Σ z / (1 + (n - 1) r)

    Attributes:
        centres: [visits], the training mean of each visit's summary.
        observed_visits: [visits], 1 if any training case has the visit and otherwise 0.
        deviation: [1], the standard deviation of the centred summaries.
        correlation: [1], r.
        change_deviation: [1], the standard deviation of the changes.
    """

    stored_keys: ClassVar = {"observed_visits": "known"}
    centres: Tensor
    observed_visits: Tensor
    deviation: Tensor
    correlation: Tensor
    change_deviation: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.linear = nn.Linear(1 + shape.visits + shape.covariates, shape.classes)
        for name in ("centres", "observed_visits"):
            self.register_buffer(name, torch.zeros(shape.visits))
        for name in ("deviation", "correlation", "change_deviation"):
            self.register_buffer(name, torch.ones(1))

    def forward(self, summaries: Tensor, present: Tensor, covariates: Tensor) -> Tensor:
        return self.compute_logits(self.compute_features(summaries - self.centres, present), covariates)

    def compute_logits(self, features: Tensor, covariates: Tensor) -> Tensor:
        """Map [..., cases, 1 + visits] and [cases, covariates] to [..., cases, classes]."""
        logits: Tensor = self.linear(torch.cat([features, covariates.expand(*features.shape[:-1], -1)], dim=-1))
        return logits

    def compute_features(self, centred: Tensor, present: Tensor) -> Tensor:
        """Map centred summaries to the scaled level and changes, [..., cases, 1 + visits]."""
        level, changes = self._split_level_and_changes(centred, present)
        return torch.cat([level, changes / self.change_deviation], dim=-1).clamp(-MAX_Z_SCORE, MAX_Z_SCORE)

    def fit_scales(self, centred: Tensor, present: Tensor) -> None:
        """Estimate the scales from centred summaries. As in batch normalisation, the deviations are differentiable."""
        self.observed_visits = (present.sum(dim=0) > 0).float()
        draw_count = centred.numel() / present.numel()
        visit_counts = present.sum(dim=1)
        self.deviation = (centred.square().sum() / (draw_count * visit_counts.sum()) + 1e-10).sqrt()[None]
        z_scores = centred.detach() / self.deviation.detach()
        within_case_squares = ((z_scores - _compute_masked_mean(z_scores, present, VISIT_DIM)) * present).square().sum()
        degrees_of_freedom = draw_count * (visit_counts - 1).sum().clamp(min=1)
        self.correlation = (1 - within_case_squares / degrees_of_freedom).clamp(0, MAX_CORRELATION)[None]
        _, changes = self._split_level_and_changes(centred, present)
        self.change_deviation = (changes.square().mean() + MIN_CHANGE_VARIANCE).sqrt()[None]

    def _split_level_and_changes(self, centred: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        present = present * self.observed_visits
        z_scores = centred / self.deviation * present
        other_visit_count = present.sum(dim=-1, keepdim=True) - 1
        expected = z_scores.sum(dim=-1, keepdim=True) * self.correlation / (1 + other_visit_count * self.correlation)
        imputed_scores = z_scores + (1 - present) * expected
        level = imputed_scores.mean(dim=-1, keepdim=True)
        return level, imputed_scores - level


def estimate_visit_means(summaries: Tensor, present: Tensor) -> Tensor:
    """Return the visit effects, [..., 1, visits], of the additive model summary = case level + visit effect.

    With plain means, the dropout of cases with unusual levels would appear as a change between visits.
    """
    means = _compute_masked_mean(summaries, present, CASE_DIM)
    for _ in range(0 if present.all() else BACKFITTING_ITERATIONS):
        levels = _compute_masked_mean(summaries - means, present, VISIT_DIM)
        means = _compute_masked_mean(summaries - levels, present, CASE_DIM) + levels.mean(dim=CASE_DIM, keepdim=True)
    return means


def centre_summaries(summaries: Tensor, present: Tensor) -> Tensor:
    """Subtract the visit means from `summaries`, and set missing visits to 0."""
    return (summaries - estimate_visit_means(summaries, present)) * present


def _compute_masked_mean(values: Tensor, present: Tensor, dim: int) -> Tensor:
    return (values * present).sum(dim=dim, keepdim=True) / present.sum(dim=dim, keepdim=True).clamp(min=1)
