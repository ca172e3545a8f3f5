"""The importance of each cell type, and its permutation test.

For each permutation of the labels, the model is retrained on half of the subjects and evaluated on the other half,
because it can separate any labels on its training samples. Permutations are trained in vectorised batches.
"""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from joblib import Parallel, delayed
from scipy.stats import false_discovery_control
from torch import Tensor, nn

from cytoserve.models.mil.bags import Bag, BagSampler
from cytoserve.models.mil.network import MilNetwork
from cytoserve.models.mil.settings import MilSettings
from cytoserve.models.nn.clustering import compute_principal_axes
from cytoserve.models.optimising import balanced_loss, draw_seed, minimise
from cytoserve.models.subjects import Split, permute_labels, split_by_subject
from cytoserve.models.training_set import TrainingSet

PERMUTATION_BATCH_SIZE = 32
MAX_REFIT_FEATURES = 48
REFIT_CELLS_PER_STEP = 512
EVALUATION_CELLS_PER_TYPE = 24
LEARNING_RATE_FACTOR = 4
"""The refits take fewer steps than the model, at this multiple of its learning rate."""


def compute_type_importances(contributions: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return the paper's importance of each cell type, [types].

        importance_t = mean_k (mean_{i: y_i = k} c_ikt - mean_{i: y_i ≠ k} c_ikt)

    Args:
        contributions: c, [cases, logits, types], the term that each type adds to each logit. A single logit is that
            of the last class.
        labels: y, [cases].
        class_count: The number of classes.
    """
    in_class = (labels[:, None] == torch.arange(class_count - contributions.shape[1], class_count)).float()
    contrast = in_class / in_class.sum(dim=0).clamp(min=1) - (1 - in_class) / (1 - in_class).sum(dim=0).clamp(min=1)
    return (contributions * contrast[:, :, None]).sum(dim=0).mean(dim=0)


def run_permutation_test(
    network: MilNetwork, data: TrainingSet, cell_types: Tensor, settings: MilSettings
) -> tuple[Tensor, Tensor]:
    """Test each type's held-out importance T against B = `permutations_per_type` * types permutations of the labels.

        p = (1 + #{b: T_b ≥ T}) / (1 + B)

    Attention that one type gains changes the contributions of the others. T is therefore computed both with each
    case's attention and with the mean attention, and the larger p-value is reported.

    Args:
        network: The trained network, which defines the architecture and the types.
        data: The training set.
        cell_types: [cells] of type indices.
        settings: The variant's settings.

    Returns:
        The p-values and their Benjamini-Hochberg adjustments, each [types]. Both are empty if the test is disabled or
        a class has a single subject.
    """
    seed = draw_seed()
    type_count = network.grouping.group_count
    labels = data.labels.numpy()
    subjects = data.subjects.numpy()
    splits = split_by_subject(labels, subjects, 2, seed)
    if not settings.permutations_per_type or len(splits) < 2:
        return torch.empty(0), torch.empty(0)
    rng = np.random.default_rng(seed)
    labelings = np.tile(labels, (settings.permutations_per_type * type_count + 1, 1))  # Row 0 is not permuted.
    for labeling in labelings[1:]:
        for _, held_out in splits:
            labeling[held_out] = permute_labels(labels[held_out], subjects[held_out], rng)

    cells = _reduce_dimensions(data, cell_types, type_count)
    initial_network = type(network)(replace(data.shape, markers=cells.shape[1]), settings)
    sampler = BagSampler(data, cells, cell_types, network)
    refit = partial(
        _compute_held_out_importances, splits=splits, settings=settings, data=data, sampler=sampler, seed=seed
    )
    batches = torch.from_numpy(labelings).split(PERMUTATION_BATCH_SIZE)
    tasks = (delayed(refit)(initial_network, batch) for batch in batches)
    statistics = torch.cat(Parallel(-1, prefer="threads")(tasks)).nan_to_num()
    p_values = (statistics >= statistics[0]).double().mean(dim=0).amax(dim=0)
    return p_values, torch.from_numpy(false_discovery_control(p_values.numpy()))


def _reduce_dimensions(data: TrainingSet, cell_types: Tensor, type_count: int) -> Tensor:
    """Return the cells as [cells, at most MAX_REFIT_FEATURES].

    A larger number of features is projected on the principal axes of the types' variation between samples.
    """
    cells = data.cells[:, : data.shape.markers]
    if data.shape.markers <= MAX_REFIT_FEATURES:
        return cells
    strata = data.cell_samples * type_count + cell_types
    sums = cells.new_zeros(len(data.sizes) * type_count, cells.shape[1]).index_add(0, strata, cells)
    counts = torch.bincount(strata, minlength=len(sums)).view(-1, type_count, 1)
    sums = sums.view(-1, type_count, cells.shape[1])
    type_means = sums.sum(dim=0) / counts.sum(dim=0).clamp(min=1)
    # Each mean's residual is scaled by the square root of its cell count, which equalises the sampling variances.
    residuals = (sums - counts * type_means) / counts.clamp(min=1).sqrt()
    axes = compute_principal_axes(torch.cat([residuals.flatten(end_dim=1), 5 * type_means]), MAX_REFIT_FEATURES)
    projected_cells = cells @ axes
    return projected_cells / projected_cells.std(dim=0).clamp(min=1e-6)


class _BagModule(nn.Module):
    """Exposes a network's computation on a bag as `forward`, for `torch.func.functional_call`."""

    def __init__(self, network: MilNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, bag: Bag, covariates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        attention, type_logits = bag.compute_type_attention(self.network)
        return self.network.compute_class_logits(attention, type_logits, covariates), attention, type_logits


def _compute_held_out_importances(
    initial_network: MilNetwork,
    labelings: Tensor,
    *,
    splits: list[Split],
    settings: MilSettings,
    data: TrainingSet,
    sampler: BagSampler,
    seed: int,
) -> Tensor:
    """Refit on each row of `labelings`, [labelings, cases], with the same initial weights and the same bags.

    Returns:
        [labelings, 2, types], summed over `splits`: the importances with each case's attention and with the mean.
    """
    generator = torch.Generator().manual_seed(seed)
    module = _BagModule(copy.deepcopy(initial_network))

    def compute_importances(parameters: dict[str, Tensor], labels: Tensor, bag: Bag) -> Tensor:
        _, attention, type_logits = torch.func.functional_call(module, parameters, (bag, data.covariates[bag.cases]))
        mean_attention = attention.mean(dim=0) * bag.presence
        mean_logits = (type_logits * bag.presence[:, None]).sum(dim=0) / bag.presence.sum(dim=0).clamp(min=1e-9)
        contribution_sets = attention[:, None] * type_logits, mean_attention[:, None] * (type_logits - mean_logits)
        return torch.stack(
            [
                compute_type_importances(contributions, labels[bag.cases], data.shape.classes)
                for contributions in contribution_sets
            ]
        )

    def compute_labeling_loss(parameters: dict[str, Tensor], labels: Tensor, bag: Bag) -> Tensor:
        logits = torch.func.functional_call(module, parameters, (bag, data.covariates[bag.cases]))[0]
        return balanced_loss(logits, labels[bag.cases])

    def train_parameters(cases: Tensor) -> dict[str, Tensor]:
        stacked_tensors = {
            name: parameter.detach().expand(len(labelings), *parameter.shape).clone().requires_grad_()
            for name, parameter in module.named_parameters()
            if parameter.requires_grad
        }

        def compute_loss(_: int) -> Tensor:
            bag = sampler.draw_training_bag(cases, REFIT_CELLS_PER_STEP, settings.type_dropout, generator)
            losses: Tensor = torch.vmap(partial(compute_labeling_loss, bag=bag))(stacked_tensors, labelings)
            return losses.sum()

        learning_rate = LEARNING_RATE_FACTOR * settings.learning_rate
        minimise(
            compute_loss, stacked_tensors.values(), settings.permutation_steps, learning_rate, settings.weight_decay
        )
        return stacked_tensors

    importances = torch.zeros(len(labelings), 2, initial_network.grouping.group_count)
    for training, held_out in splits:
        trained_parameters = train_parameters(torch.from_numpy(training))
        with torch.no_grad():
            held_out_bag = sampler.draw_stratified_bag(torch.from_numpy(held_out), EVALUATION_CELLS_PER_TYPE, generator)
            importances += torch.vmap(partial(compute_importances, bag=held_out_bag))(trained_parameters, labelings)
    return importances
