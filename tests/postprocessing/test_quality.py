import numpy as np
import pytest

import cytoserve
from tests.support import cohorts


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    manifest_path = cohorts.write_binary_cohort(tmp_path_factory.mktemp("quality"), subject_count=24, cell_count=2000)
    return cytoserve.train(manifest_path, "csnn-reg", folds=3, jobs=1, set={"restarts": 1, "steps": 100}).predictor


def simulate_healthy_cells(seed=0, cell_count=4000):
    return cohorts.simulate_cells(np.random.default_rng(1000 + seed), cell_count, 0)


def get_flag_codes(result):
    return {flag.code for flag in result.flags}


def test_at_most_3_percent_of_in_distribution_samples_are_flagged(predictor):
    results = [predictor.predict(cohorts.make_sample(simulate_healthy_cells(seed))) for seed in range(100)]
    assert sum(result.review for result in results) <= 3
    assert {result.prediction.label for result in results if not result.review} == {"healthy"}


def test_failed_stain_sets_flag_and_withholds_negative(predictor):
    cells = simulate_healthy_cells()
    cells[:, cohorts.MARKERS.index("CD3")] /= 20
    result = predictor.predict(cohorts.make_sample(cells))
    (shift_flag,) = [flag for flag in result.flags if flag.code == "marker_shift"]
    assert "CD3 (-" in shift_flag.message
    assert "CD8" not in shift_flag.message
    assert result.prediction.label == "indeterminate"
    assert result.burden.status == result.samples[0].burden.status == "inadequate"
    assert result.to_dict()["quality"]["review"] is True


def test_novel_population_is_flagged_with_its_fraction(predictor):
    cells = simulate_healthy_cells()
    cells[:600, [1, 2]] = 4000
    result = predictor.predict(cohorts.make_sample(cells))
    assert "novel_cells" in get_flag_codes(result)
    assert result.samples[0].novel_fraction == pytest.approx(0.15, abs=0.05)


def test_low_cell_count_withholds_negative(predictor):
    result = predictor.predict(cohorts.make_sample(simulate_healthy_cells(cell_count=60)))
    assert get_flag_codes(result) == {"few_cells", "inadequate"}
    assert (result.prediction.label, result.burden.status) == ("indeterminate", "inadequate")


def test_flag_does_not_withhold_positive(predictor):
    result = predictor.predict(cohorts.make_sample(cohorts.simulate_cells(np.random.default_rng(3), 150, 0.6)))
    assert result.review
    assert (result.prediction.label, result.burden.status) == ("disease", "quantified")
