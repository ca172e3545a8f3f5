"""The density-difference initialisation: an initial estimate of which cells are pathological."""

import math

import torch
from torch import Tensor

from cytoserve.models.csnn.settings import CsnnSettings
from cytoserve.models.training_set import TrainingSet

MAX_DISEASED_SAMPLES = 48
QUERY_BLOCK_SIZE = 128


def estimate_log_density(queries: Tensor, reference: Tensor, bandwidth: float) -> Tensor:
    """Return the Gaussian kernel density estimate log mean_r exp(-|q - r|² / 2h²), without its normalising constant.

    Expanding the square yields one matrix product, which is faster than a tree search at cytometry's dimensions.

    Args:
        queries: q, [queries, markers].
        reference: r, [cells, markers].
        bandwidth: h.

    Returns:
        [queries].
    """
    queries = queries / bandwidth
    reference = reference / bandwidth
    half_norms = reference.square().sum(dim=1) / 2
    log_sums = [
        torch.addmm(half_norms, block, reference.T, beta=-1).logsumexp(dim=1)
        for block in queries.split(QUERY_BLOCK_SIZE)
    ]
    return torch.cat(log_sums) - queries.square().sum(dim=1) / 2 - math.log(len(reference))


def select_pathological_cells(data: TrainingSet, burdens: Tensor, settings: CsnnSettings) -> Tensor:
    """Select from each diseased sample the fraction `burdens[sample]` of cells with the highest initial score.

    By Bayes' rule the score is 1 - (1 - burden) p(x | healthy) / p(x | sample), so cells are ranked by density ratio.

    Returns:
        [cells, markers].
    """
    bandwidth = settings.bandwidth * math.sqrt(data.shape.markers)
    cell_count = 2 * settings.density_cells
    healthy_cells = subsample_healthy_cells(data, cell_count)
    diseased_samples = data.labels.nonzero()[:, 0]
    selections = []
    for sample in diseased_samples[torch.randperm(len(diseased_samples))[:MAX_DISEASED_SAMPLES]].tolist():
        cells = data.get_sample(sample)[:cell_count]
        # The two sets are disjoint, because a query that is also in the reference set has an inflated density.
        queries = cells[::2]
        reference = cells[1::2] if len(cells) > 1 else cells
        sample_density = estimate_log_density(queries, reference, bandwidth)
        log_ratios = sample_density - estimate_log_density(queries, healthy_cells, bandwidth)
        selected_count = max(1, round(float(burdens[sample]) * len(queries)))
        selections.append(queries[log_ratios.topk(selected_count).indices])
    return torch.cat(selections)


def subsample_healthy_cells(data: TrainingSet, cell_count: int) -> Tensor:
    """Return about `cell_count` cells, [cells, markers], divided equally among the healthy samples."""
    samples = (data.labels == 0).nonzero()[:, 0].tolist()
    return torch.cat([data.get_sample(sample)[: math.ceil(cell_count / len(samples))] for sample in samples])
