"""The `csnn-mrd` variant: a CSNN trained on a cell-level loss, to find a new patient's leukaemia in healthy marrow.

A loss on the mean score is insensitive to one false-positive cell in 10,000. This variant instead alternates between
training and pseudo-labelling: the cells of healthy samples are normal, and the highest-scoring fraction `burden` of
each diseased sample is pathological. The last round adds synthetic phenotypes, so that the scorer does not learn only
the training patients' leukaemias.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from cytoserve.models.contract import Family, Fit
from cytoserve.models.csnn.density import select_pathological_cells
from cytoserve.models.csnn.network import Csnn
from cytoserve.models.csnn.sampling import score_all_cells
from cytoserve.models.csnn.settings import MrdSettings
from cytoserve.models.csnn.training import fit_head
from cytoserve.models.optimising import minimise
from cytoserve.models.training_set import BLOCK_CELLS, TrainingSet

PATHOLOGICAL_BATCH_SIZE = 256
NORMAL_BATCH_SIZE = 512
MAX_NORMAL_CELLS = 1 << 20
INITIAL_NORMAL_WEIGHT = 3.0
"""Replaces `normal_weight` in round 0, whose pseudo-labels include many normal cells that the full weight would
penalise the network for fitting."""
HEALTHY_QUANTILE = 0.999

# Compensation can spread a negative population far below zero, which carries no information. A value under
# `DIM_LEVEL` is therefore lowered by up to `MAX_DIM_SHIFT` standard deviations, with the probability `DIM_SHIFT_RATE`.
DIM_LEVEL = 0.5
MAX_DIM_SHIFT = 4.0
DIM_SHIFT_RATE = 0.03


@dataclass(frozen=True)
class _PseudoLabels:
    """The training cells of one round.

    Attributes:
        pathological_cells: [cells, markers] for each diseased sample.
        normal_cells: [normal cells, markers].
        normal_weights: [normal cells] of unnormalised sampling probabilities.
    """

    pathological_cells: list[Tensor]
    normal_cells: Tensor
    normal_weights: Tensor


def fit_mrd(data: TrainingSet, settings: MrdSettings) -> Fit:
    """Train the scorer on the density initialisation, then on `settings.rounds` rounds of self-training."""
    network = Csnn(data.shape, settings)
    is_normal = (data.labels == 0).repeat_interleave(data.sizes)
    if data.cell_labels is not None:
        is_normal |= data.cell_labels == 0
    normal_rows = is_normal.nonzero()[:, 0]
    normal_cells = data.cells[normal_rows[torch.randperm(len(normal_rows))[:MAX_NORMAL_CELLS]]]
    initial_burdens = settings.assumed_burden * data.labels if data.burdens is None else data.burdens
    initial_cells = select_pathological_cells(data, initial_burdens, settings)
    labels = _PseudoLabels([initial_cells], normal_cells, torch.ones(len(normal_cells)))
    _train_round(network, settings, labels, round_index=0)
    for round_index in range(1, settings.rounds + 1):
        _train_round(network, settings, _relabel_cells(network, data, normal_cells), round_index)
    fit_head(network, data)
    return Fit(network)


@torch.no_grad()
def _relabel_cells(network: Csnn, data: TrainingSet, normal_cells: Tensor) -> _PseudoLabels:
    """Derive pseudo-labels from the network's current logits. A gated sample's labels are unchanged.

    Without burdens, a sample's burden is estimated as its excess of cells above the normal cells' `HEALTHY_QUANTILE`.
    """

    def compute_logits(cells: Tensor) -> Tensor:
        return torch.cat([network.scorer(block.T)[0] for block in cells.split(BLOCK_CELLS)])

    normal_logits = compute_logits(normal_cells)
    normal_limit = normal_logits.kthvalue(math.ceil(HEALTHY_QUANTILE * len(normal_cells))).values
    cells_by_sample = []
    for sample in data.labels.nonzero()[:, 0].tolist():
        start, stop = data.offsets[sample : sample + 2].tolist()
        cells = data.cells[start:stop]
        if data.cell_labels is not None and not data.cell_labels[start:stop].isnan().all():
            cells_by_sample.append(cells[data.cell_labels[start:stop] == 1])
            continue
        logits = compute_logits(cells)
        excess_fraction = float((logits > normal_limit).float().mean()) - (1 - HEALTHY_QUANTILE)
        burden = excess_fraction if data.burdens is None else float(data.burdens[sample])
        cells_by_sample.append(cells[logits.topk(max(round(burden * len(cells)), 0)).indices])
    cells_by_sample = [cells for cells in cells_by_sample if len(cells)]
    if not cells_by_sample:
        cells_by_sample = [data.cells[score_all_cells(network, data).argmax()][None]]
    # Hard-negative mining: the few normal cells that resemble disease are sampled far more often than the rest.
    hard_negative_weights = torch.sigmoid(normal_logits + 4) + 1e-9
    return _PseudoLabels(cells_by_sample, normal_cells, hard_negative_weights + 0.3 * hard_negative_weights.mean())


def _train_round(network: Csnn, settings: MrdSettings, labels: _PseudoLabels, round_index: int) -> None:
    """Minimise E_pathological softplus(-f(x)) + normal_weight · E_normal softplus(f(x)), with Gaussian input noise.

    A score is then a cell's probability of being pathological in a specimen with the burden 1 / normal_weight.
    Importance weights correct for the non-uniform sampling of normal cells.
    """
    is_last_round = round_index == settings.rounds
    step_count = settings.steps if is_last_round else settings.steps // 3
    cell_counts = torch.tensor([len(cells) for cells in labels.pathological_cells])
    pathological_cells, cell_samples = torch.cat(labels.pathological_cells), torch.repeat_interleave(cell_counts)
    centres = torch.stack([cells.sort(dim=0).values[len(cells) // 2] for cells in labels.pathological_cells])
    # A sample's total weight is the square root of its count, so that one high burden cannot dominate the others.
    pathological_batches = _draw_batches(cell_counts[cell_samples] ** -0.5, step_count, PATHOLOGICAL_BATCH_SIZE)
    normal_batches = _draw_batches(labels.normal_weights, step_count, NORMAL_BATCH_SIZE)
    normal_weight = settings.normal_weight if round_index else INITIAL_NORMAL_WEIGHT
    importance_weights = normal_weight * labels.normal_weights.mean() / labels.normal_weights
    noise_scales = torch.tensor([settings.pathological_noise, settings.normal_noise])
    noise_scales = noise_scales.repeat_interleave(torch.tensor([PATHOLOGICAL_BATCH_SIZE, NORMAL_BATCH_SIZE]))[:, None]
    synthetic_count = round(settings.synthetic_fraction * PATHOLOGICAL_BATCH_SIZE) if is_last_round else 0

    def compute_loss(step: int) -> Tensor:
        rows = pathological_batches[step]
        cells = torch.cat([pathological_cells[rows], labels.normal_cells[normal_batches[step]]])
        if synthetic_count:
            source_centres = centres[cell_samples[rows[:synthetic_count]]]
            cells[:synthetic_count] += (
                _draw_centres(centres, synthetic_count, settings.phenotype_noise) - source_centres
            )
        cells += noise_scales * torch.randn_like(cells)
        if is_last_round:
            cells -= (cells < DIM_LEVEL) * MAX_DIM_SHIFT * (1 - torch.rand_like(cells) / DIM_SHIFT_RATE).relu()
        logits = network.scorer(cells.T)[0]
        pathological_losses = softplus(-logits[:PATHOLOGICAL_BATCH_SIZE])
        normal_losses = softplus(logits[PATHOLOGICAL_BATCH_SIZE:])
        return pathological_losses.mean() + (normal_losses * importance_weights[normal_batches[step]]).mean()

    minimise(compute_loss, network.scorer.parameters(), step_count, settings.learning_rate, weight_decay=0.01)


def _draw_centres(centres: Tensor, count: int, noise: float) -> Tensor:
    """Return [count, markers] synthetic phenotypes: each marker from a random row of `centres`, plus noise."""
    shape = count, centres.shape[1]
    return centres.gather(0, torch.randint(len(centres), shape)) + noise * torch.randn(shape)


def _draw_batches(weights: Tensor, step_count: int, batch_size: int) -> Tensor:
    """Return [step_count, batch_size] indices, drawn with replacement in proportion to `weights`."""
    # torch.multinomial is limited to 16 million categories.
    cumulative_weights = weights.double().cumsum(dim=0)
    uniform_draws = torch.rand(step_count, batch_size, dtype=torch.float64)
    return torch.searchsorted(cumulative_weights, uniform_draws * cumulative_weights[-1]).clamp(max=len(weights) - 1)


CSNN_MRD = Family(MrdSettings, Csnn, fit_mrd)
