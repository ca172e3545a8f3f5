"""CSNN training: pretraining on the density initialisation, then end-to-end training on a sample-level loss."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from cytoserve.models.csnn.density import select_pathological_cells, subsample_healthy_cells
from cytoserve.models.csnn.network import Csnn
from cytoserve.models.csnn.sampling import ScoreSampler, average_by_sample, score_all_cells
from cytoserve.models.csnn.settings import ClassSettings
from cytoserve.models.optimising import minimise
from cytoserve.models.training_set import TrainingSet

type SampleLoss = Callable[[Csnn, Tensor, Tensor], Tensor]
"""A loss as a function of the network, sample indices [batch] and their mean scores [batch]."""

STEPS_BETWEEN_RESCORING = 50
PRETRAINING_HEALTHY_CELLS = 200_000
PRETRAINING_PATHOLOGICAL_BATCH_SIZE = 128
PRETRAINING_HEALTHY_BATCH_SIZE = 384
PRETRAINING_LEARNING_RATE = 0.02
NEWTON_ITERATIONS = 25


def train_csnn(data: TrainingSet, settings: ClassSettings, burdens: Tensor, sample_loss: SampleLoss) -> Csnn:
    """Train `settings.restarts` networks, and return the one with the lowest training loss.

    Args:
        data: The training set.
        settings: The variant's settings.
        burdens: [samples], known or assumed, for the density initialisation.
        sample_loss: Returns one loss per sample. Healthy samples are weighted by `settings.healthy_weight`.
    """
    weights = torch.where(data.labels == 0, settings.healthy_weight, 1.0)

    def compute_weighted_loss(network: Csnn, samples: Tensor, mean_scores: Tensor) -> Tensor:
        return (weights[samples] * sample_loss(network, samples, mean_scores)).sum() / weights[samples].sum()

    networks = [Csnn(data.shape, settings) for _ in range(settings.restarts)]
    if settings.initial_steps:
        pathological_cells = select_pathological_cells(data, burdens, settings)
        healthy_cells = subsample_healthy_cells(data, PRETRAINING_HEALTHY_CELLS)
        for network in networks:
            _pretrain_scorer(network, pathological_cells, healthy_cells, settings)
    losses = []
    for network in networks:
        _train_end_to_end(network, data, settings, compute_weighted_loss)
        mean_scores = fit_head(network, data)
        losses.append(compute_weighted_loss(network, torch.arange(len(mean_scores)), mean_scores).detach())
    return networks[int(torch.stack(losses).nan_to_num(torch.inf).argmin())]


def _pretrain_scorer(network: Csnn, pathological_cells: Tensor, healthy_cells: Tensor, settings: ClassSettings) -> None:
    """Train the scorer as a binary classifier of the two sets of cells."""
    targets = torch.cat([torch.ones(PRETRAINING_PATHOLOGICAL_BATCH_SIZE), torch.zeros(PRETRAINING_HEALTHY_BATCH_SIZE)])

    def compute_loss(_: int) -> Tensor:
        pathological_rows = torch.randint(len(pathological_cells), (PRETRAINING_PATHOLOGICAL_BATCH_SIZE,))
        healthy_rows = torch.randint(len(healthy_cells), (PRETRAINING_HEALTHY_BATCH_SIZE,))
        cells = torch.cat([pathological_cells[pathological_rows], healthy_cells[healthy_rows]])
        cells += settings.shift * torch.randn_like(cells)
        return binary_cross_entropy_with_logits(network.scorer(cells.T)[0], targets)

    minimise(compute_loss, network.scorer.parameters(), settings.initial_steps, PRETRAINING_LEARNING_RATE)


def _train_end_to_end(network: Csnn, data: TrainingSet, settings: ClassSettings, batch_loss: SampleLoss) -> None:
    fit_head(network, data)
    sampler = ScoreSampler(network, data)

    def compute_loss(step: int) -> Tensor:
        nonlocal sampler
        if step and step % STEPS_BETWEEN_RESCORING == 0:
            sampler = ScoreSampler(network, data)
        return batch_loss(network, *sampler.estimate_means(settings.shift))

    minimise(compute_loss, network.parameters(), settings.steps, settings.learning_rate)


def fit_head(network: Csnn, data: TrainingSet) -> Tensor:
    """Fit alpha, beta and gamma by ridge logistic regression, and return the exact mean scores, [samples].

    With X the standardised link(b), an intercept and the covariates, and p = sigmoid(X w), Newton's update is

        w ← w - (Xᵀ diag(p (1 - p)) X + Λ)⁻¹ (Xᵀ (p - y) + Λ w)
    """
    mean_scores = average_by_sample(score_all_cells(network, data), data)
    linked_scores = network.apply_link(mean_scores)
    mean = linked_scores.mean()
    deviation = linked_scores.std().clamp(min=1e-3)
    z_scores = (linked_scores - mean) / deviation
    features = torch.column_stack([z_scores, torch.ones_like(mean_scores), data.covariates]).double()
    # The penalty bounds the slope on the many cohorts whose training samples are perfectly separable.
    penalty = torch.diag(torch.tensor([0.1, 0.01] + [1.0] * data.shape.covariates, dtype=torch.float64))
    coefficients = torch.zeros(len(penalty), dtype=torch.float64)
    for _ in range(NEWTON_ITERATIONS):
        probabilities = torch.sigmoid(features @ coefficients)
        hessian = features.T @ (features * (probabilities * (1 - probabilities))[:, None]) + penalty
        gradient = features.T @ (probabilities - data.labels) + penalty @ coefficients
        coefficients -= torch.linalg.solve(hessian, gradient)
    with torch.no_grad():
        alpha = coefficients[0].clamp(min=0.05) / deviation
        network.log_alpha.copy_(alpha.log())
        network.beta.copy_(coefficients[1] - alpha * mean)
        network.gamma.copy_(coefficients[2:])
    return mean_scores
