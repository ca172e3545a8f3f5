from dataclasses import replace

import numpy as np
import pytest

from cytoserve.data.simulation import simulate_specimen
from cytoserve.postprocessing.surrogate_gates.fitting import DrawnCells, DrawnSample, fit_gating
from cytoserve.postprocessing.surrogate_gates.gates import DEFAULT_SCORE_THRESHOLD
from cytoserve.preprocessing.transforms import Transform
from cytoserve.reports.model.page import render_model_report
from tests.support.reports.pages import extract_text, score_sample


@pytest.fixture(scope="module")
def panel(cll_predictor):
    return replace(cll_predictor.card.tubes[0].panel, transforms=[Transform()] * 4, deviations=[1.0] * 4)


def fit_binary_gating(panel, samples, threshold=DEFAULT_SCORE_THRESHOLD):
    return fit_gating(panel, range(4), samples, class_count=2, threshold=threshold, per_cell=False)


def simulate_two_subtypes(score_cells):
    """Return 6 healthy and 6 positive samples, whose scores are `score_cells(is_pathological, rng)`.

    In a positive sample 20% of the cells are bright for marker 1, or for marker 3 in every third sample.
    """
    rng = np.random.default_rng(0)
    samples = []
    for subject_index in range(12):
        is_positive = subject_index >= 6
        linear_values = rng.normal(0, 1, (4, 600))
        is_pathological = (np.arange(600) < 120) & is_positive
        linear_values[1 if subject_index % 3 else 3, is_pathological] += 10
        cells = DrawnCells(linear_values, score_cells(is_pathological, rng), np.full(600, 1 / 600), np.ones(600, bool))
        samples.append(DrawnSample(cells, int(is_positive), str(subject_index)))
    return samples


def test_gating_finds_one_population_per_subtype_and_sample_fractions(panel):
    samples = simulate_two_subtypes(lambda is_pathological, _: is_pathological * 1.0)
    gating = fit_binary_gating(panel, samples)
    last_bounds = [population.bounds[-1] for population in gating.populations]
    assert [(bound.marker, 3 < bound.low < 7) for bound in last_bounds] == [(1, True), (3, True)]
    assert [agreement.recall for agreement in gating.agreements] == pytest.approx([2 / 3, 1 / 3])
    fractions = sorted(np.round(sample.populations, 3).tolist() for sample in gating.samples)
    assert fractions == [[0, 0]] * 6 + [[0, 0.2]] * 2 + [[0.2, 0]] * 4
    for agreement in (gating.fitted, gating.held_out, gating.clusters.agreement):
        assert min(agreement.precision, agreement.recall) > 0.95


def test_random_scores_fail_held_out_and_cluster_checks(panel):
    gating = fit_binary_gating(panel, simulate_two_subtypes(lambda _, rng: rng.random(600) ** 2))
    assert gating.held_out.precision < 0.45
    assert gating.clusters.agreement.precision < 0.45
    assert gating.clusters.agreement.recall < 0.2


def test_threshold_of_non_probability_scores_is_reference_class_quantile(panel):
    samples = simulate_two_subtypes(lambda is_pathological, rng: 40 * is_pathological + rng.normal(-300, 5, 600))
    gating = fit_binary_gating(panel, samples, threshold=None)
    assert gating.threshold == pytest.approx(-300 + 2.326 * 5, abs=1)
    assert gating.reference_fraction == pytest.approx(0.01, abs=0.001)


@pytest.mark.parametrize("threshold", [None, DEFAULT_SCORE_THRESHOLD])
def test_model_page_reports_no_gates_for_constant_scores(panel, cll_predictor, threshold):
    gating = fit_binary_gating(panel, simulate_two_subtypes(lambda *_: np.zeros(600)), threshold)
    card = replace(cll_predictor.card, tubes=[replace(cll_predictor.card.tubes[0], gating=gating)])
    assert "No gate fits the scores" in extract_text(render_model_report(card, "constant"))


def test_held_out_agreement_generalises_to_new_specimens(cll_predictor):
    held_out_agreement = cll_predictor.card.tubes[0].gating.held_out
    rng = np.random.default_rng(7)
    report_samples = []
    for _ in range(10):
        report_samples += score_sample(cll_predictor, simulate_specimen(rng, 3000, 0.2).to_fcs())[1]
    marked_mask = np.concatenate([sample.marked_mask for sample in report_samples])
    gated_mask = np.concatenate([sample.population_numbers > 0 for sample in report_samples])
    assert gated_mask[marked_mask].mean() > held_out_agreement.recall - 0.1
    assert marked_mask[gated_mask].mean() > held_out_agreement.precision - 0.1
