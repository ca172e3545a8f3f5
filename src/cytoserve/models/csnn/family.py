"""The paper's two variants. `csnn-class` is trained on sample labels, and `csnn-reg` on burdens."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from cytoserve.models.contract import Family, Fit
from cytoserve.models.csnn.network import Csnn
from cytoserve.models.csnn.settings import ClassSettings, RegSettings
from cytoserve.models.csnn.training import train_csnn
from cytoserve.models.training_set import TrainingSet

POWER_OFFSET = 1e-5
"""Keeps the gradient of a fractional power finite at a burden of 0."""


def fit_classifier(data: TrainingSet, settings: ClassSettings) -> Fit:
    """Minimise the binary cross-entropy between P(disease) and the sample labels."""

    def compute_cross_entropy(network: Csnn, samples: Tensor, mean_scores: Tensor) -> Tensor:
        logits = network.compute_disease_logit(mean_scores, data.covariates[samples])
        return binary_cross_entropy_with_logits(logits, data.labels[samples].float(), reduction="none")

    return Fit(train_csnn(data, settings, settings.assumed_burden * data.labels, compute_cross_entropy))


def fit_regressor(data: TrainingSet, settings: RegSettings) -> Fit:
    """Minimise (b^p - burden^p)², where b is the mean score and p is `settings.burden_power`."""
    burdens = data.burdens
    assert burdens is not None

    def compute_squared_error(_: Csnn, samples: Tensor, mean_scores: Tensor) -> Tensor:
        power = settings.burden_power
        return torch.square((mean_scores + POWER_OFFSET) ** power - (burdens[samples] + POWER_OFFSET) ** power)

    return Fit(train_csnn(data, settings, burdens, compute_squared_error))


CSNN_CLASS = Family(ClassSettings, Csnn, fit_classifier)
CSNN_REG = Family(RegSettings, Csnn, fit_regressor)
