"""Fits a network for each tube, from nothing but the given training cases."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from itertools import batched
from typing import Any

import torch

from cytoserve.data.arrays import Integers
from cytoserve.engine.backends.devices import choose_device
from cytoserve.engine.backends.torch import TorchBackend
from cytoserve.engine.scoring import CaseScorer
from cytoserve.errors import InputError
from cytoserve.models.card import ModelSpec, TubeSpec
from cytoserve.models.contract import Fit, Network
from cytoserve.models.training_set import TrainingSet
from cytoserve.models.variants import Variant
from cytoserve.parallel import run_parallel
from cytoserve.postprocessing.quality.fitting import fit_novelty_reference
from cytoserve.training.cohort.loading import Cohort
from cytoserve.training.cohort.options import TrainingOptions
from cytoserve.training.training_data import create_training_set, fit_covariates

# Masking each of thousands of genes would take seconds, so importances cover only the most salient of a larger panel.
MAX_FULLY_EXPLAINED_MARKERS = 128
SALIENT_MARKER_COUNT = 50
SALIENCY_CELLS_PER_SAMPLE = 256


@dataclass(frozen=True)
class FittedModel:
    """An uncalibrated model: its specification, and the family's fit of each tube."""

    spec: ModelSpec
    fits: list[Fit]

    @property
    def networks(self) -> list[Network]:
        return [fit.network for fit in self.fits]

    def create_scorer(self) -> CaseScorer:
        """Return a scorer that runs the torch modules on the CPU."""
        return CaseScorer(self.spec, [TorchBackend(network) for network in self.networks])


def fit_models(
    cohort: Cohort, subsets: Sequence[Integers], variant: Variant, settings: Any, options: TrainingOptions
) -> Iterator[FittedModel]:
    """Fit a model to each subset of the cases in parallel, and yield them in order.

    Args:
        cohort: The cohort.
        subsets: The case indices of each model.
        variant: The variant to fit.
        settings: The variant's settings, or a list with the settings of each subset.
        options: The seed, the cells for each sample and the number of jobs.
    """
    subset_settings = settings if isinstance(settings, list) else [settings] * len(subsets)
    subset_covariates = [fit_covariates(cohort, case_indices) for case_indices in subsets]
    tasks = (
        partial(
            _fit_tube,
            variant,
            model_settings,
            options.seed,
            tube.name,
            *create_training_set(cohort, case_indices, tube, covariates, options),
        )
        for case_indices, covariates, model_settings in zip(subsets, subset_covariates, subset_settings, strict=True)
        for tube in cohort.tubes
    )
    outputs = run_parallel(tasks, len(subsets) * len(cohort.tubes), options.jobs)
    by_model = batched(outputs, len(cohort.tubes), strict=True)
    for tubes, covariates, model_settings in zip(by_model, subset_covariates, subset_settings, strict=True):
        spec = ModelSpec(
            variant=variant.name,
            settings=asdict(model_settings),
            classes=cohort.classes,
            tubes=[tube for tube, _ in tubes],
            visits=cohort.visits,
            covariates=covariates,
            burden_tube=cohort.burden_tube if variant.has_burden and not cohort.visits else None,
        )
        yield FittedModel(spec, [fit for _, fit in tubes])


def fit_family(variant: Variant, settings: Any, data: TrainingSet, seed: int) -> Fit:
    """Run the family's `fit` reproducibly on the training device, and return the network on the CPU."""
    family = variant.get_family(data.shape)
    device = _choose_training_device() if variant.trains_on_gpu and family is variant.family else "cpu"
    with _make_deterministic(device, seed):
        fit = family.fit(data.to(device), settings)
    fit.network.cpu()
    return fit


def _fit_tube(
    variant: Variant, settings: Any, seed: int, name: str | None, data: TrainingSet, sample_sizes: Sequence[float]
) -> tuple[TubeSpec, Fit]:
    fit = fit_family(variant, settings, data, seed)
    network = fit.network
    if not all(value.isfinite().all() for value in network.state_dict().values()):
        raise InputError("diverged", "training diverged. Lower the learning rate, or check the transform.")
    explained_markers = _select_explained_markers(network, data)
    spec = TubeSpec(
        name=name,
        panel=data.panel,
        shape=data.shape,
        pool=network.pool,
        attribution=network.attribution,
        explained_markers=explained_markers,
        drift_reference=fit_novelty_reference(data.cells.numpy()[:, explained_markers], sample_sizes),
        detail_names=fit.detail_names,
        uncertainty_functions=list(network.uncertainty()),
    )
    return spec, fit


def _select_explained_markers(network: Network, data: TrainingSet) -> list[int]:
    """Return all markers or, of a large panel, those with the largest gradient times input of the mean cell score."""
    marker_count, sample_indices = data.shape.markers, range(len(data.sizes))
    if marker_count <= MAX_FULLY_EXPLAINED_MARKERS:
        return list(range(marker_count))
    saliency = torch.zeros(marker_count)
    for index in sample_indices:
        cells = data.get_sample(index)[:SALIENCY_CELLS_PER_SAMPLE].T.clone().requires_grad_()
        score = network.cells(cells)[0].mean() + 0 * cells[0, 0]  # A score by cluster does not depend on `cells`.
        (gradient,) = torch.autograd.grad(score, cells)
        saliency += (gradient * cells.detach()).sum(dim=1)[:marker_count].abs()
    if not saliency.any():
        sample_means = torch.stack([data.get_sample(index)[:, :marker_count].mean(dim=0) for index in sample_indices])
        saliency = sample_means.std(dim=0)
    return sorted(saliency.topk(SALIENT_MARKER_COUNT).indices.tolist())


def _choose_training_device() -> str:
    """Use a GPU only if `CYTOSERVE_DEVICE` names one: the default steps are small, and folds share the CPU's cores."""
    return choose_device() if os.environ.get("CYTOSERVE_DEVICE", "").lower().startswith("cuda") else "cpu"


@contextmanager
def _make_deterministic(device: str, seed: int) -> Iterator[None]:
    with ExitStack() as stack:
        # One thread is the fastest for networks this small, and makes sums independent of the number of cores.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        stack.enter_context(torch.random.fork_rng([] if device == "cpu" else [device]))
        if device != "cpu":
            stack.enter_context(torch.device(device))
            stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
        torch.manual_seed(seed)
        yield
