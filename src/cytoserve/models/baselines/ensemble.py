"""A weighted sum of the logits of classifiers on several summaries. A baseline has one summary and one classifier."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from cytoserve.models.baselines.summaries import Summary
from cytoserve.models.card import Shape
from cytoserve.models.contract import Network, StoredModule
from cytoserve.models.nn.heads import Head, append_visit_changes
from cytoserve.models.pooling import JoinedPool, PoolPart
from cytoserve.models.training_set import TrainingSet

type HeadFactory = Callable[[Shape, int], Head]
"""Builds a head from the network's shape and the number of features per visit."""

SCORE_RIDGE_PENALTY = 0.3


class Member(StoredModule):
    """One summary, and the heads that classify its features.

    With `visit_changes`, the heads of a longitudinal model also receive each feature's change between visits.

    Attributes:
        member_weights: [heads], the weight of each head's logits in the ensemble.
        score_weights: The weights of `Summary.score_cells`.
    """

    stored_keys: ClassVar = {"member_weights": "votes"}
    member_weights: Tensor
    score_weights: Tensor

    def __init__(
        self, shape: Shape, summary: Summary, head_factories: Sequence[HeadFactory], visit_changes: bool = False
    ) -> None:
        super().__init__()
        self.summary = summary
        self._uses_visit_changes = visit_changes and shape.visits > 1
        feature_count = 2 * summary.feature_count if self._uses_visit_changes else summary.feature_count
        self.heads = [build_head(shape, feature_count) for build_head in head_factories]
        self.classifiers = nn.ModuleList(self.heads)  # Registers them. Its elements are not typed as `Head`.
        self.register_buffer("member_weights", torch.ones(len(self.heads)))
        self.register_buffer("score_weights", torch.zeros(summary.score_term_count))

    def forward(self, pooled: Tensor, present: Tensor, covariates: Tensor) -> Tensor:
        """Return unweighted logits, [heads, cases, classes], for arguments as in `Network.head`."""
        features = self._compute_features(pooled, present)
        return torch.stack([head(features, present, covariates) for head in self.heads])

    @torch.no_grad()
    def fit_heads(self, sample_pooled: Tensor, data: TrainingSet, cases: Tensor) -> Tensor:
        """Fit every head on some of the cases.

        Args:
            sample_pooled: [all samples, pooled values].
            data: The training set.
            cases: The indices of the cases to fit on.

        Returns:
            Logits, [heads, all cases, classes].
        """
        pooled_features = data.by_case(sample_pooled)
        presence_mask = data.present
        features = self._compute_features(pooled_features[cases], presence_mask[cases])
        for head in self.heads:
            head.fit(features, presence_mask[cases], data.covariates[cases], data.labels[cases], data.subjects[cases])
        logits: Tensor = self(pooled_features, presence_mask, data.covariates)
        return logits

    def fit_score_weights(self, data: TrainingSet, logits: Tensor) -> None:
        """Fit the cell score by ridge regression, so that its sample mean predicts twice the last class's logit.

        Args:
            data: The training set.
            logits: [heads, cases, classes], from `fit_heads`.
        """
        terms = self.summary.compute_score_terms(data)
        terms = (terms - terms.mean(dim=0)).double()
        targets = (self.member_weights @ logits[:, :, -1])[data.sample_case]
        gram = terms @ terms.T
        penalty = (SCORE_RIDGE_PENALTY * gram.diagonal().mean() + 1e-9) * torch.eye(len(gram))
        self.score_weights.copy_(terms.T @ torch.linalg.solve(gram + penalty, 2 * targets.double()))

    def _compute_features(self, pooled: Tensor, present: Tensor) -> Tensor:
        features = self.summary.compute_features(pooled)
        return append_visit_changes(features, present) if self._uses_visit_changes else features


class Ensemble(Network):
    """The weighted sum of its members' logits. A cell's outputs are its summed score, then each summary's outputs."""

    stored_keys: ClassVar = {"member_modules": "voters"}

    def __init__(self, shape: Shape, settings: Any) -> None:
        super().__init__(shape, settings)
        self.members = self.build_members(shape, settings)
        self.member_modules = nn.ModuleList(self.members)  # Registers them. Its elements are not typed as `Member`.
        parts = []
        start = 1
        for member in self.members:
            parts.append(PoolPart(member.summary.pool, start, member.summary.output_count))
            start += member.summary.output_count
        self.pool = JoinedPool(parts)

    @staticmethod
    @abstractmethod
    def build_members(shape: Shape, settings: Any) -> list[Member]:
        """Return the unfitted members."""

    def cells(self, cells: Tensor) -> Tensor:
        member_outputs = [member.summary(cells) for member in self.members]
        scores = [
            member.summary.score_cells(outputs, member.score_weights)
            for member, outputs in zip(self.members, member_outputs, strict=True)
        ]
        return torch.cat([sum(scores[1:], start=scores[0]), *member_outputs])

    def head(self, pooled: Tensor, present: Tensor, covariates: Tensor) -> Tensor:
        parts = pooled.split([member.summary.pooled_count for member in self.members], dim=2)
        weighted_logits = [
            member.member_weights[:, None, None] * member(part, present, covariates)
            for member, part in zip(self.members, parts, strict=True)
        ]
        return torch.cat(weighted_logits).sum(dim=0)
