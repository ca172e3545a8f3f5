import numpy as np
import pytest
import torch
from sklearn.neighbors import KernelDensity

from cytoserve.models.csnn import training
from cytoserve.models.csnn.density import estimate_log_density, select_pathological_cells
from cytoserve.models.csnn.family import fit_classifier, fit_regressor
from cytoserve.models.csnn.sampling import ScoreSampler, average_by_sample, score_all_cells
from cytoserve.models.csnn.settings import ClassSettings, RegSettings
from cytoserve.models.variants import VARIANTS
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions, TrainingOptions
from cytoserve.training.training_data import create_training_set
from tests.support import cohorts

SUBJECT_COUNT = 12


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    manifest = cohorts.write_binary_cohort(tmp_path_factory.mktemp("csnn"), SUBJECT_COUNT)
    cohort = load_cohort(manifest, VARIANTS["csnn-reg"], CohortOptions())
    return create_training_set(cohort, np.arange(SUBJECT_COUNT), cohort.tubes[0], [], TrainingOptions())[0]


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def compute_mean_scores(network, data):
    return average_by_sample(score_all_cells(network, data), data)


def test_log_density_matches_scikit_learn():
    queries = torch.randn(300, 5)
    reference = torch.randn(400, 5)
    log_normaliser = 5 * np.log(0.7 * np.sqrt(2 * np.pi))
    expected = KernelDensity(bandwidth=0.7).fit(reference).score_samples(queries) + log_normaliser
    np.testing.assert_allclose(estimate_log_density(queries, reference, 0.7), expected, atol=1e-3)


def test_density_initialisation_selects_planted_cells(data):
    selected_cells = select_pathological_cells(data, data.burdens, RegSettings())
    assert (selected_cells[:, cohorts.MARKERS.index("CD34")] > 1).float().mean() > 0.9


def test_regression_recovers_burdens_for_unequal_sample_sizes(data):
    assert len(set(data.sizes.tolist())) > 6
    network = fit_regressor(data, RegSettings(restarts=1)).network
    np.testing.assert_allclose(compute_mean_scores(network, data), data.burdens, atol=0.01)


def test_larger_healthy_weight_lowers_healthy_scores(data):
    def fit_healthy_mean(healthy_weight):
        settings = RegSettings(restarts=1, initial_steps=0, steps=60, healthy_weight=healthy_weight)
        return compute_mean_scores(fit_regressor(data, settings).network, data)[data.labels == 0].mean()

    assert fit_healthy_mean(0.1) / 3 > fit_healthy_mean(100)


def test_linear_link_separates_classes(data):
    network = fit_classifier(data, ClassSettings(restarts=1, link="linear")).network
    logits = network.compute_disease_logit(compute_mean_scores(network, data), data.covariates)
    assert ((logits > 0) == data.labels).all()


def test_restart_with_lowest_training_loss_is_selected(data, monkeypatch):
    networks = []
    monkeypatch.setattr(training, "_train_end_to_end", lambda network, *_: networks.append(network))
    settings = RegSettings(restarts=5, initial_steps=0)
    selected_cells = training.train_csnn(
        data, settings, data.burdens, lambda network, samples, mean_scores: mean_scores
    )
    losses = [(compute_mean_scores(network, data) * torch.where(data.labels == 0, 10, 1)).sum() for network in networks]
    assert selected_cells is networks[np.argmin(losses)]


def test_sampler_estimates_mean_scores(data):
    network = fit_regressor(data, RegSettings(restarts=1, steps=0)).network
    sampler = ScoreSampler(network, data)
    totals = torch.zeros(SUBJECT_COUNT)
    for _ in range(100):
        samples, mean_scores = sampler.estimate_means(shift=0)
        totals[samples] += mean_scores.detach()
    np.testing.assert_allclose(totals / 100, compute_mean_scores(network, data), rtol=0.05)
