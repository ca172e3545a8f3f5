from dataclasses import replace

import numpy as np
import pytest

from cytoserve.errors import InputError
from cytoserve.postprocessing.burden.error_model import THRESHOLDS
from cytoserve.postprocessing.burden.estimation import BLOCK_CELLS, POSITIVE_STATUSES, count_scores_above, is_near_limit
from cytoserve.postprocessing.burden.fitting import check_burden_unit, fit_limits
from cytoserve.postprocessing.burden.limits import AssaySettings
from tests.support.burden_limits import (
    TWO_THRESHOLD_LIMITS,
    estimate_from_constant_response,
    estimate_from_score_counts,
    fit_count_limits,
    make_held_out_samples,
)

LIMITS = fit_count_limits(10)


def test_count_is_corrected_for_blank_and_recovery():
    burden = estimate_from_constant_response(LIMITS, 2e-4 + 0.8 * 0.005, 10**6)
    assert burden.fraction == pytest.approx(0.005, rel=0.01)
    assert burden.cells == pytest.approx(5000, rel=0.01)
    poisson_interval_width = 4 * np.sqrt(4200) / 0.8e6
    assert burden.interval[1] - burden.interval[0] > 2 * poisson_interval_width


@pytest.mark.parametrize(("recovery", "expected"), [(0.98, "quantified"), (0.5, "detected")])
def test_burden_is_quantified_only_if_unseen_phenotypes_lose_few_cells(recovery, expected):
    burden = estimate_from_constant_response(fit_count_limits(10, recovery=recovery), 2e-4 + recovery * 0.005, 10**6)
    assert (burden.status, burden.fraction) == (expected, pytest.approx(0.005, rel=0.01))


def test_fewer_healthy_subjects_raise_lob_even_with_identical_blanks():
    lobs = {count: estimate_from_constant_response(fit_count_limits(count), 0.0, 10**6).lob for count in (2, 10, 40)}
    assert lobs[2] > 2 * lobs[10] > 2 * lobs[40]


def test_donor_without_false_positives_does_not_inflate_lob():
    def compute_lob(lowest_blank):
        samples = make_held_out_samples(3)
        samples.responses[0] = lowest_blank
        return estimate_from_constant_response(fit_limits(samples, AssaySettings(), True), 0.0, 10**6).lob

    assert compute_lob(0) < 2.5 * compute_lob(2e-4)


def test_many_skewed_donors_produce_stated_false_positive_rate():
    rng, samples = np.random.default_rng(0), make_held_out_samples(400)
    samples.responses[:400] = rng.lognormal(-7, 1.2, (400, 1))
    limits = fit_limits(samples, AssaySettings(), counts_cells=True)
    statuses = [estimate_from_constant_response(limits, blank, 10**6).status for blank in rng.lognormal(-7, 1.2, 2000)]
    assert 0.005 < np.isin(statuses, POSITIVE_STATUSES).mean() < 0.03


def test_95_percent_of_specimens_at_lod_are_detected_and_half_at_lob():
    rng, limits = np.random.default_rng(0), fit_count_limits(40, blank=1e-5)
    blank = estimate_from_constant_response(limits, 0.0, 100_000)

    def compute_detection_rate(burden):
        responses = rng.poisson(100_000 * (1e-5 + 0.8 * burden), 400) / 100_000
        statuses = [estimate_from_constant_response(limits, response, 100_000).status for response in responses]
        return np.isin(statuses, POSITIVE_STATUSES).mean()

    assert compute_detection_rate(blank.lod) >= 0.95
    assert compute_detection_rate(blank.lob) == pytest.approx(0.5, abs=0.1)


def test_recovery_is_measured_on_unseen_phenotypes_only():
    samples = make_held_out_samples(10, blank=0, recovery=1)
    is_unseen = np.arange(18) >= 14
    samples.responses[is_unseen] /= 4
    limits = fit_limits(replace(samples, is_unseen=is_unseen), AssaySettings(), counts_cells=True)
    assert (limits.calibrations[0].recovery.centre, limits.unseen_phenotype_count) == (pytest.approx(0.25), 4)


@pytest.mark.parametrize(("lob_multiple", "expected"), [(0.1, False), (0.9, True)])
def test_negative_is_near_limit_only_slightly_below_lob(lob_multiple, expected):
    lob = estimate_from_constant_response(LIMITS, 0.0, 10**6).lob
    burden = estimate_from_constant_response(LIMITS, 2e-4 + 0.8 * lob_multiple * lob, 10**6)
    assert (burden.status, is_near_limit(burden)) == ("not_detected", expected)


@pytest.mark.parametrize("high_count", [1000, 100, 0])
def test_intermediate_scores_above_their_blank_are_detected_and_measured(high_count):
    burden = estimate_from_score_counts(high_count, 1000 - high_count)
    assert (burden.status, burden.fraction) == ("quantified", pytest.approx(0.01, rel=0.02))
    assert 0 < burden.interval[0] < 0.01 < burden.interval[1]


def test_sample_of_ten_pathological_cells_is_inadequate():
    assert estimate_from_constant_response(TWO_THRESHOLD_LIMITS, 1.0, 10).status == "inadequate"


def test_intermediate_scores_within_their_blank_are_negative():
    burden = estimate_from_score_counts(0, 50)
    assert (burden.status, burden.fraction, is_near_limit(burden)) == ("not_detected", 0, False)


def test_counts_exclude_nan_and_scores_equal_to_threshold():
    scores = np.random.default_rng(0).choice(np.float32([np.nan, 0, *THRESHOLDS]), 2 * BLOCK_CELLS + 7)
    expected = [(scores > threshold).sum() for threshold in THRESHOLDS[::-1].tolist()]
    assert count_scores_above(scores, THRESHOLDS[::-1]).tolist() == expected


def test_counting_limits_follow_assay_settings():
    settings = AssaySettings(detection_cells=30, quantification_cells=100)
    burden = estimate_from_constant_response(fit_count_limits(40, blank=0, recovery=1, settings=settings), 0.0, 100_000)
    assert (burden.lob, burden.lloq) == pytest.approx((30e-5, 100e-5), rel=0.02)


def test_zero_recovery_produces_inadequate_status():
    limits = fit_count_limits(10, blank=0.1, recovery=0)
    assert estimate_from_constant_response(limits, 0.1, 10**6).status == "inadequate"


def test_unit_check_fails_only_if_disease_is_detected_and_no_tube_recovers_it():
    tube_by_recovery = {
        recovery: (make_held_out_samples(10, recovery=recovery), fit_count_limits(10, recovery=recovery))
        for recovery in (0, 0.01, 0.8)
    }
    check_burden_unit([tube_by_recovery[0]])
    check_burden_unit([tube_by_recovery[0.01], tube_by_recovery[0.8]])
    with pytest.raises(InputError, match=r"\b10\d times") as raised:
        check_burden_unit([tube_by_recovery[0], tube_by_recovery[0.01]])
    assert raised.value.code == "bad_manifest"
