"""The CSNN: a score for each cell, the mean score, and a logistic function of that mean."""

import torch
from torch import Tensor, nn

from cytoserve.models.card import Shape
from cytoserve.models.contract import Network
from cytoserve.models.csnn.settings import CsnnSettings
from cytoserve.models.nn.layers import build_mlp
from cytoserve.models.pooling import MeanPool

BURDEN_EPSILON = 1e-4
"""Bounds the logit link. Smaller mean scores are below any assay's sensitivity, and differ between engines because
of their float32 sigmoids."""


class Csnn(Network):
    """For the cells x_j of a sample, with f a multilayer perceptron:

        s_j = sigmoid(f(x_j))
        b = mean_j s_j
        P(disease) = sigmoid(alpha · link(b) + beta + gamma · covariates)

    alpha is stored as its logarithm. It is therefore positive, and a high score is always evidence of disease.
    """

    pool = MeanPool()

    def __init__(self, shape: Shape, settings: CsnnSettings) -> None:
        super().__init__(shape, settings)
        self.link = settings.link
        self.scorer = build_mlp([shape.markers, *settings.hidden, 1])
        self.log_alpha = nn.Parameter(torch.zeros(()))
        self.beta = nn.Parameter(torch.zeros(()))
        self.gamma = nn.Parameter(torch.zeros(shape.covariates))

    def cells(self, cells: Tensor) -> Tensor:
        return torch.sigmoid(self.scorer(cells))

    def apply_link(self, mean_scores: Tensor) -> Tensor:
        """Return link(b): b for the linear link, or log((b + ε) / (1 - b + ε)) for the logit link."""
        if self.link == "linear":
            return mean_scores
        return torch.log((mean_scores + BURDEN_EPSILON) / (1 - mean_scores + BURDEN_EPSILON))

    def compute_disease_logit(self, mean_scores: Tensor, covariates: Tensor) -> Tensor:
        """Map b, [cases], and [cases, covariates] to the log odds of disease, [cases]."""
        logit = self.log_alpha.exp() * self.apply_link(mean_scores) + self.beta
        return logit + covariates @ self.gamma if self.shape.covariates else logit

    def head(self, pooled: Tensor, present: Tensor, covariates: Tensor) -> Tensor:
        logit = self.compute_disease_logit(pooled[:, 0, 0], covariates)
        return torch.stack([-logit / 2, logit / 2], dim=1)
