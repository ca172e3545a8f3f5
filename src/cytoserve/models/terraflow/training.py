"""TerraFlow training: count all phenotypes, select a few, and regress the label on their abundances."""

from collections.abc import Sequence

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from cytoserve.data.arrays import Floats, Integers
from cytoserve.errors import InputError
from cytoserve.models.contract import Fit
from cytoserve.models.findings import Table
from cytoserve.models.optimising import draw_seed
from cytoserve.models.subjects import Split
from cytoserve.models.terraflow.design import Design
from cytoserve.models.terraflow.explanation import SearchResult, build_findings
from cytoserve.models.terraflow.lattice import Lattice
from cytoserve.models.terraflow.network import (
    ABUNDANCE_DETAIL,
    FRACTION_DETAIL,
    BooleanTerraFlow,
    SigmoidTerraFlow,
    TerraFlow,
)
from cytoserve.models.terraflow.phenotype_counts import PhenotypeCounts
from cytoserve.models.terraflow.ridge import fit_ridge
from cytoserve.models.terraflow.search import select_cell_types
from cytoserve.models.terraflow.settings import BooleanSettings, SearchSettings, SigmoidSettings
from cytoserve.models.terraflow.thresholds import resolve_thresholds
from cytoserve.models.training_set import TrainingSet

SCALING_CELLS = 200_000
OVERLAP_CELLS = 20_000
MIN_SPAN = 1e-3
"""A marker with a smaller range is nearly constant. It gets a span of 1, so that rounding errors are not amplified."""


def train_sigmoid(data: TrainingSet, settings: SigmoidSettings) -> Fit:
    """Train the sigmoid variant, with each marker's bounds at the quantiles `tail` and `1 - tail`."""
    lattice = Lattice(data.shape.markers, settings.depth)
    network = SigmoidTerraFlow(data.shape, settings)
    bounds = np.quantile(_subsample_cells(data, SCALING_CELLS).numpy(), [settings.tail, 1 - settings.tail], axis=1)
    low, high = torch.from_numpy(bounds)
    network.origins[:, 0] = low
    network.spans[:, 0] = torch.where(high - low > MIN_SPAN, high - low, 1)
    return _search_and_fit(data, lattice, network, settings)


def train_boolean(data: TrainingSet, settings: BooleanSettings) -> Fit:
    """Train the Boolean variant, with configured or estimated thresholds."""
    lattice = Lattice(data.shape.markers, settings.depth)
    network = BooleanTerraFlow(data.shape, settings)
    thresholds, table = resolve_thresholds(data.panel, _subsample_cells(data, SCALING_CELLS).numpy(), settings)
    network.origins[:, 0] = torch.tensor(thresholds)
    return _search_and_fit(data, lattice, network, settings, extra_tables=[table])


def _subsample_cells(data: TrainingSet, cell_count: int) -> Tensor:
    """Return contiguous [markers, cells], with up to `1 + cell_count // samples` cells from each sample."""
    return data.subsample_cells(cell_count + len(data.sizes)).T.contiguous()


def _search_and_fit(
    data: TrainingSet,
    lattice: Lattice,
    network: TerraFlow,
    settings: SearchSettings,
    extra_tables: Sequence[Table] = (),
) -> Fit:
    seed = draw_seed()
    cells = _subsample_cells(data, OVERLAP_CELLS)

    def compute_memberships(phenotypes: Integers) -> Floats:
        return network.compute_memberships(cells, torch.from_numpy(lattice.get_terms(phenotypes))).numpy()

    # Folds run in parallel, and one BLAS thread makes the sums independent of the number of cores.
    with threadpool_limits(1, "blas"), torch.no_grad():
        samples = (network.compute_positivity(sample.T.contiguous()).numpy() for sample in data.get_samples())
        counts = PhenotypeCounts(lattice, samples, data.sizes.numpy(), network.root_transform, settings)
        if not len(counts.phenotypes):
            raise InputError(
                "no_phenotypes",
                "no marker separates the cells into positive and negative populations. Check the markers, the "
                "transform and, for terraflow-boolean, that the thresholds are in the files' units.",
            )
        design = Design(data.labels.numpy(), data.subjects.numpy(), data.shape.classes)
        selection = select_cell_types(counts, design, compute_memberships, settings)
        network.set_phenotypes(torch.from_numpy(lattice.get_terms(selection.phenotypes)))
        _fit_regression(network, data, design.split_folds(settings.ridge_folds, seed))
        findings = {}
        if data.final:
            memberships = compute_memberships(selection.phenotypes)
            profiles = _compute_profiles(memberships, network.compute_positivity(cells).numpy())
            search = SearchResult(counts, design, selection, settings, data.panel.names)
            findings = build_findings(search, profiles, extra_tables, seed).to_dict()
    names = lattice.format_names(selection.phenotypes, data.panel.names)
    return Fit(network, findings, {ABUNDANCE_DETAIL: names, FRACTION_DETAIL: names})


def _fit_regression(network: TerraFlow, data: TrainingSet, folds: list[Split]) -> None:
    # The served network computes the features, so that they cannot differ between training and serving.
    pooled_features = torch.stack([network.cells(sample.T).mean(dim=1) for sample in data.get_samples()])
    abundances = network.compute_abundances(pooled_features[:, None])
    network.ranges[:] = torch.stack(abundances.aminmax(dim=0))
    features = torch.cat([abundances, data.covariates], dim=1)
    weights = torch.from_numpy(fit_ridge(features.double().numpy(), data.labels.numpy(), folds))
    network.regression.weight[:] = weights[:, :-1]
    network.regression.bias[:] = weights[:, -1]
    mean_fractions = pooled_features[:, 1:].mean(dim=0)
    log_odds_weights = (weights[1:] - weights[0])[:, : len(mean_fractions)]
    network.slopes[:] = log_odds_weights * network.powers * mean_fractions ** (network.powers - 1)


def _compute_profiles(memberships: Floats, positivity: Floats) -> Floats:
    """Return [phenotypes, markers]: the fraction of each phenotype's cells that are positive for each marker."""
    profiles: Floats = memberships @ positivity.T / np.maximum(memberships.sum(axis=1, keepdims=True), 1e-12)
    return profiles
