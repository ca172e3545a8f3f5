"""The requirements on every variant. A new entry in `VARIANTS` is tested automatically.

On a machine with a GPU, prediction uses it. With CYTOSERVE_DEVICE=cuda, training does too.
"""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from cytoserve.data.case import Case, CaseSample
from cytoserve.engine.predictor import Predictor
from cytoserve.evaluation.metrics import compute_metrics
from cytoserve.models.variants import VARIANTS, Variant
from cytoserve.registry.serialization import load_model, load_predictor, save_model
from cytoserve.reports.case.page import render_case_report
from cytoserve.reports.case.samples import build_report_samples
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions, TrainingOptions
from cytoserve.training.cross_validation import cross_validate
from cytoserve.training.fit import fit_models
from cytoserve.workflows.pipeline import train_model
from tests.support import cohorts
from tests.support.models import create_predictor
from tests.support.results import assert_json_close

OPTIONS = TrainingOptions(folds=3, jobs=1)
# These shorten the fits that would take a minute with the defaults.
FAST_SETTINGS = {"restarts": 1, "permutations_per_type": 0, "trees": 30, "inner_folds": 2, "mask_steps": 10}
FAST_CYTOGPNET_SETTINGS = {"steps": 50, "pretraining_steps": 50, "batch_cells": 2048}
FAST_SETTINGS_BY_VARIANT = {
    "csnn-mrd": {"steps": 300, "hidden": (16, 16)},
    "cytogpnet": FAST_CYTOGPNET_SETTINGS,
    "cytogpnet-ae": FAST_CYTOGPNET_SETTINGS,
}
PLANTED_FRACTION = 0.15


def build_fast_settings(variant: Variant):
    settings_class = variant.family.settings
    overrides = {name: value for name, value in FAST_SETTINGS.items() if hasattr(settings_class(), name)}
    return settings_class(**overrides, **FAST_SETTINGS_BY_VARIANT.get(variant.name, {}))


@pytest.fixture(scope="module", params=VARIANTS.values(), ids=VARIANTS)
def variant(request):
    return request.param


@pytest.fixture(scope="module")
def cohort(variant, tmp_path_factory):
    return load_cohort(cohorts.write_binary_cohort(tmp_path_factory.mktemp("planted")), variant, CohortOptions())


@pytest.fixture(scope="module")
def training_result(variant, cohort):
    return train_model(cohort, variant, build_fast_settings(variant), OPTIONS)


@pytest.fixture(scope="module")
def predictor(training_result):
    return Predictor.from_model(training_result.model)


@pytest.fixture(scope="module")
def events():
    """A diseased sample with one non-finite event. It is larger than a block and than the importance subsample."""
    cells = cohorts.simulate_cells(np.random.default_rng(99), 30_011, PLANTED_FRACTION)
    cells[7, 2] = np.nan
    return cells


@pytest.fixture(scope="module")
def expected(predictor: Predictor, events):
    return predictor.predict(cohorts.make_sample(events))


def assert_same_result(result, expected, cell_order=slice(None)):
    assert_json_close(result.to_dict(), expected.to_dict(), 1e-3)
    assert result.prediction.probabilities == pytest.approx(expected.prediction.probabilities, abs=1e-5)
    tolerance = 1e-4 * np.nanmax(abs(expected.cell_scores))
    np.testing.assert_allclose(result.cell_scores, expected.cell_scores[cell_order], atol=tolerance)


def test_planted_signal_is_detected(training_result, predictor: Predictor, expected):
    healthy_result = predictor.predict(cohorts.make_sample(cohorts.simulate_cells(np.random.default_rng(98), 5000, 0)))
    assert training_result.metrics["auc"] >= 0.95
    assert (expected.prediction.label, healthy_result.prediction.label) == ("disease", "healthy")


def test_planted_cells_and_markers_rank_highest(expected):
    planted_count = round(PLANTED_FRACTION * len(expected.cell_scores))
    assert np.nanmedian(expected.cell_scores[:planted_count]) > np.quantile(expected.cell_scores[planted_count:], 0.95)
    assert next(iter(expected.marker_importances)) in cohorts.SIGNAL_MARKERS
    assert sorted(expected.marker_importances) == sorted(cohorts.MARKERS)


def test_non_finite_event_is_counted_but_not_scored(expected):
    assert np.flatnonzero(np.isnan(expected.cell_scores)).tolist() == [7]
    assert (expected.samples[0].events, expected.samples[0].scored) == (30_011, 30_010)


def test_cohort_without_signal_produces_null_metrics(variant, tmp_path):
    cohort = load_cohort(cohorts.write_binary_cohort(tmp_path, 80, 200, has_signal=False), variant, CohortOptions())
    metrics = compute_metrics(cross_validate(cohort, variant, build_fast_settings(variant), OPTIONS), seed=0)
    # The tolerance is three standard errors for 40 cases per class.
    assert metrics["auc"] == pytest.approx(0.5, abs=0.2)
    assert metrics["brier"] == pytest.approx(0.25, abs=0.04)


def test_result_is_invariant_to_cell_order(predictor: Predictor, events, expected):
    order = np.random.default_rng(0).permutation(len(events))
    assert_same_result(predictor.predict(cohorts.make_sample(events[order])), expected, order)


def test_result_is_invariant_to_column_order(predictor: Predictor, events, expected):
    assert_same_result(predictor.predict(cohorts.make_sample(events[:, ::-1], cohorts.make_channels()[::-1])), expected)


@pytest.mark.parametrize("block_cells", [257, 10**6])
def test_result_is_invariant_to_block_size(training_result, events, expected, block_cells):
    predictor = Predictor.from_model(training_result.model)
    predictor.tube_scorers[0].block_cells = block_cells
    assert_same_result(predictor.predict(cohorts.make_sample(events)), expected)


def test_concurrent_predictions_are_independent(predictor: Predictor, events, expected):
    other_events = cohorts.simulate_cells(np.random.default_rng(5), 9000, 0)
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(predictor.predict, map(cohorts.make_sample, [events, other_events] * 4)))
    assert [result.to_dict() for result in results[::2]] == [expected.to_dict()] * 4


def test_save_and_load_round_trip(training_result, events, expected, tmp_path):
    save_model(training_result.model, tmp_path)
    loaded_model = load_model(tmp_path)
    assert dataclasses.replace(loaded_model.card, settings={}) == dataclasses.replace(
        training_result.model.card, settings={}
    )
    assert Predictor.from_model(loaded_model).predict(cohorts.make_sample(events)).to_dict() == expected.to_dict()


@pytest.mark.parametrize("device", ["torch-cpu", "cpu"] if torch.cuda.is_available() else ["torch-cpu"])
def test_backends_produce_same_result(training_result, events, expected, device, tmp_path):
    save_model(training_result.model, tmp_path)
    assert_same_result(load_predictor(tmp_path, device, None, None).predict(cohorts.make_sample(events)), expected)


def test_training_is_deterministic_for_fixed_seed(variant, cohort, training_result, events):
    (refitted_model,) = fit_models(
        cohort, [np.arange(len(cohort.cases))], variant, build_fast_settings(variant), OPTIONS
    )
    case = Case([CaseSample(cohorts.make_sample(events))])
    expected_logits = Predictor.from_model(training_result.model, "torch-cpu").score_case(case).logits
    np.testing.assert_array_equal(refitted_model.create_scorer().score_case(case).logits, expected_logits)


def test_tubes_with_different_panels_form_one_case(variant, tmp_path):
    cohort = load_cohort(cohorts.write_two_tube_cohort(tmp_path, subject_count=24), variant, CohortOptions())
    (model,) = fit_models(cohort, [np.arange(22)], variant, build_fast_settings(variant), OPTIONS)
    predictor = create_predictor(model, cohort, range(22))
    healthy_result, diseased_result = (
        predictor.predict_case(labelled_case.case) for labelled_case in cohort.cases[22:]
    )
    assert healthy_result.prediction.probabilities["disease"] < diseased_result.prediction.probabilities["disease"]
    assert [sample.tube for sample in diseased_result.samples] == ["A", "B"]
    assert {"CD34", "CD117", "CD45"} <= diseased_result.marker_importances.keys()


def test_report_highlights_planted_cells_and_states_score_type(variant, predictor: Predictor, events, expected):
    samples = build_report_samples(predictor.card, Case([CaseSample(cohorts.make_sample(events))]), expected)
    is_planted = np.arange(len(events)) < PLANTED_FRACTION * len(events)
    for is_highlighted in (samples[0].marked_mask, samples[0].population_numbers > 0):
        assert is_highlighted[is_planted].mean() > 5 * is_highlighted[~is_planted].mean()
    html = render_case_report(predictor.card, expected, samples)
    assert (b"It is not a probability" in html) != variant.has_burden
