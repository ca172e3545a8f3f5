"""cytoGPNet training: autoencoder pretraining on cells, then end-to-end training on cases."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from sklearn.cluster import kmeans_plusplus
from torch import Tensor

from cytoserve.models.cytogpnet.batches import Batch
from cytoserve.models.cytogpnet.network import (
    AutoencoderNetwork,
    ProcessNetwork,
    VisitAttentionNetwork,
    draw_antithetic_noise,
)
from cytoserve.models.cytogpnet.process import SparseProcess
from cytoserve.models.cytogpnet.settings import AutoencoderSettings, ProcessSettings
from cytoserve.models.cytogpnet.trajectory import TrajectoryHead, centre_summaries, estimate_visit_means
from cytoserve.models.nn.layers import build_mlp
from cytoserve.models.optimising import balanced_loss, draw_seed, minimise
from cytoserve.models.training_set import TrainingSet

TRAINING_DRAW_COUNT = 8
STANDARDISATION_CELLS = 4096
SUMMARY_CELLS_PER_VISIT = 2000
"""Large enough that the sampling error of a summary is negligible."""
HEAD_REFIT_STEPS = 60
HEAD_REFIT_LEARNING_RATE = 0.15

type ValueFunction = Callable[[Batch], Tensor]
"""Maps a batch to its cells' values f, [draws, cells]."""


def train_autoencoder_network(data: TrainingSet, settings: AutoencoderSettings) -> AutoencoderNetwork:
    """Pretrain the encoder, train it end to end with a linear readout, and refit the head."""
    network = AutoencoderNetwork(data.shape, settings)
    _pretrain_encoder(network, data, settings)

    def score_batch(batch: Batch) -> Tensor:
        return network.score_cells(batch.cells)

    _train_end_to_end(
        network,
        data,
        settings,
        value_function=score_batch,
        value_parameters=network.readout.parameters(),
        compute_kl_divergence=lambda: torch.zeros(()),
    )
    _orient_scores(network, data, list(network.readout.parameters()))
    _refit_head(network, data, score_batch)
    return network


def train_process_network(data: TrainingSet, settings: ProcessSettings) -> ProcessNetwork:
    """Pretrain the encoder, train it end to end with a Gaussian process, and refit the head on the served draws."""
    network = ProcessNetwork(data.shape, settings)
    latent = _pretrain_encoder(network, data, settings)
    process = SparseProcess(_select_inducing_points(latent, settings.inducing_points), settings.length_scale)

    def draw_training_values(batch: Batch) -> Tensor:
        noise, residual_noise = draw_antithetic_noise(TRAINING_DRAW_COUNT, settings.inducing_points, data.shape.visits)
        return process.draw_values(network.encode_cells(batch.cells), noise, residual_noise[:, batch.cell_visits])

    def draw_served_values(batch: Batch) -> Tensor:
        residual_noise = network.residual_noise[:, batch.cell_visits]
        return network.posterior.draw_values(network.encode_cells(batch.cells), network.noise, residual_noise)

    _train_end_to_end(
        network,
        data,
        settings,
        value_function=draw_training_values,
        value_parameters=process.parameters(),
        compute_kl_divergence=process.compute_kl_divergence,
    )
    process.copy_parameters_to(network.posterior)
    _orient_scores(network, data, [network.posterior.mean, network.posterior.mean_weights])
    network.draw_offsets = _refit_head(network, data, draw_served_values)
    return network


def _pretrain_encoder(network: VisitAttentionNetwork, data: TrainingSet, settings: AutoencoderSettings) -> Tensor:
    """Minimise the reconstruction error, standardise the latent space, and return a subsample as [cells, latent]."""
    marker_count = data.shape.markers
    batch_size = settings.pretraining_cells
    decoder = build_mlp(settings.get_encoder_widths(marker_count)[::-1])
    sizes = data.sizes

    def compute_loss(_: int) -> Tensor:
        samples = torch.randint(len(sizes), (batch_size,))
        rows = data.offsets[samples] + torch.randint(2**62, (batch_size,)) % sizes[samples]
        cells = data.cells.index_select(0, rows).T
        return torch.nn.functional.mse_loss(decoder(network.encode_cells(cells)), cells[:marker_count])

    step_count = settings.pretraining_epochs * math.ceil(len(data.cells) / batch_size) or settings.pretraining_steps
    learning_rate, _ = settings.get_autoencoder_rates(marker_count)
    minimise(compute_loss, [*network.encoder.parameters(), *decoder.parameters()], step_count, learning_rate)
    with torch.no_grad():
        latent = network.encode_cells(data.subsample_cells(STANDARDISATION_CELLS).T).T
        means = latent.mean(dim=0)
        deviations = latent.std(dim=0, correction=0).clamp(min=1e-3)
        weight, bias = network.encoder[-1].parameters()
        weight.div_(deviations[:, None])
        bias.sub_(means).div_(deviations)
    return (latent - means) / deviations


def _select_inducing_points(latent: Tensor, point_count: int) -> Tensor:
    """Select `point_count` rows of `latent` by k-means++ seeding, which also covers rare populations."""
    candidates = latent.repeat(math.ceil(point_count / len(latent)), 1)  # scikit-learn requires `point_count` rows.
    # One trial per point is standard D² sampling. The default greedy form favours dense regions.
    points, _ = kmeans_plusplus(candidates.numpy(force=True), point_count, random_state=draw_seed(), n_local_trials=1)
    return latent.new_tensor(points)


def _train_end_to_end(
    network: VisitAttentionNetwork,
    data: TrainingSet,
    settings: AutoencoderSettings,
    *,
    value_function: ValueFunction,
    value_parameters: Iterable[Tensor],
    compute_kl_divergence: Callable[[], Tensor],
) -> None:
    """Minimise the negative ELBO per case, (KL(q(u) || p(u)) - E log p(labels | f)) / cases."""
    head = network.classifier
    case_count = len(data.labels)

    def compute_loss(_: int) -> Tensor:
        batch = Batch.from_random_cases(data, settings.batch_cases, settings.batch_cells)
        presence_mask = batch.present
        summaries = batch.compute_summaries(network.attention_coefficients, value_function(batch))
        centred_summaries = centre_summaries(summaries, presence_mask)
        head.fit_scales(centred_summaries, presence_mask)
        head_loss = _compute_head_loss(head, head.compute_features(centred_summaries, presence_mask), data, batch.cases)
        return head_loss + compute_kl_divergence() / case_count

    step_count = settings.epochs * math.ceil(case_count / settings.batch_cases) or settings.steps
    _, encoder_rate = settings.get_autoencoder_rates(data.shape.markers)
    parameter_groups: list[dict[str, Any]] = [
        {"params": [*value_parameters, network.attention_coefficients, *head.parameters()]},
        {"params": list(network.encoder.parameters()), "lr": encoder_rate},
    ]
    minimise(compute_loss, parameter_groups, step_count, settings.learning_rate)


def _compute_head_loss(head: TrajectoryHead, features: Tensor, data: TrainingSet, cases: Tensor) -> Tensor:
    """Return the cross-entropy over [draws, cases, features], plus a standard normal prior on the head's weights."""
    logits = head.compute_logits(features, data.covariates[cases])
    prior = head.linear.weight.square().sum() / (2 * len(data.labels))
    return balanced_loss(logits.flatten(end_dim=1), data.labels[cases].repeat(len(logits))) + prior


@torch.no_grad()
def _summarise_all_cases(network: VisitAttentionNetwork, data: TrainingSet, value_function: ValueFunction) -> Tensor:
    """Return the summaries of every case, [draws, cases, visits]."""
    summaries = []
    for case in torch.arange(len(data.labels))[:, None]:
        batch = Batch.from_cases(data, case, SUMMARY_CELLS_PER_VISIT * data.shape.visits)
        summaries.append(batch.compute_summaries(network.attention_coefficients, value_function(batch)))
    return torch.cat(summaries, dim=1)


@torch.no_grad()
def _orient_scores(network: VisitAttentionNetwork, data: TrainingSet, value_tensors: list[Tensor]) -> None:
    """Choose the unidentified sign of f so that the last class has high scores. Negating `value_tensors` negates f."""
    summaries = _summarise_all_cases(network, data, lambda batch: network.score_cells(batch.cells))
    centred_summaries = centre_summaries(summaries, data.present)[0]
    if centred_summaries[data.labels == data.shape.classes - 1, -1].sum() < 0:
        summary_weights = network.classifier.linear.weight[:, : 1 + data.shape.visits]
        for tensor in (*value_tensors, network.attention_coefficients, summary_weights):
            tensor.neg_()


def _refit_head(network: VisitAttentionNetwork, data: TrainingSet, value_function: ValueFunction) -> Tensor:
    """Fit the head on all cases at once, and return each draw's visit means minus those of draw 0, [draws, visits]."""
    head = network.classifier
    presence_mask = data.present
    summaries = _summarise_all_cases(network, data, value_function)
    visit_means = estimate_visit_means(summaries, presence_mask)[:, 0]
    centred_summaries = centre_summaries(summaries, presence_mask)
    head.centres = visit_means[0].clone()
    head.fit_scales(centred_summaries, presence_mask)
    features = head.compute_features(centred_summaries, presence_mask)
    cases = torch.arange(len(data.labels))

    def compute_loss(_: int) -> Tensor:
        return _compute_head_loss(head, features, data, cases)

    minimise(compute_loss, head.parameters(), HEAD_REFIT_STEPS, HEAD_REFIT_LEARNING_RATE)
    return visit_means - visit_means[0]
