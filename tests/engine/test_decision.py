from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cytoserve.engine.burdens import CaseBurdens
from cytoserve.engine.decision import decide_label, reconcile_probabilities
from cytoserve.postprocessing.burden.estimation import POSITIVE_STATUSES
from cytoserve.postprocessing.calibration.parameters import Calibration
from tests.support.burden_limits import (
    TWO_THRESHOLD_LIMITS,
    estimate_from_constant_response,
    estimate_from_score_counts,
    fit_count_limits,
)

LIMITS = fit_count_limits(10)


def decide_case(card, probability, limits=None, burden=None):
    """Return the decision for one tube with `limits` and `burden`, whose positive class has `probability`."""
    card = replace(
        card,
        tubes=[replace(card.tubes[0], limits=limits)],
        burden_tube=None if burden is None else 0,
        calibration=Calibration([1.0], [0.0, 0.0], is_fitted=True),
    )
    return decide_label(
        card, np.log([[1 - probability, probability]]), CaseBurdens({} if burden is None else {0: burden}), {}
    )


def list_flag_codes(decision):
    return [flag.code for flag in decision.flags]


@given(st.integers(1, 10**7), st.floats(0, 1), st.floats(-30, 30))
def test_probabilities_agree_with_status_and_small_sample_is_never_negative(cell_count, fraction, log_odds):
    burden = estimate_from_constant_response(LIMITS, round(fraction**6 * cell_count) / cell_count, cell_count)
    log_probabilities = reconcile_probabilities(-np.logaddexp(0, [log_odds, -log_odds]), {0: burden}, {0: LIMITS})
    assert (log_probabilities[1] > log_probabilities[0]) == (burden.status in POSITIVE_STATUSES)
    assert burden.status != "not_detected" or cell_count >= 20_000
    assert 0 <= burden.interval[0] <= burden.fraction <= burden.interval[1] <= 1
    assert burden.lob <= burden.lod <= burden.lloq
    is_positive = burden.status in POSITIVE_STATUSES
    assert not is_positive or (burden.interval[0] > 0 and burden.fraction >= burden.lob)


def test_zero_response_is_negative(predictor):
    burden = estimate_from_constant_response(LIMITS, 0, 10**6)
    assert decide_case(predictor.card, 0.05, LIMITS, burden).label == "healthy"


def test_model_without_recovery_withholds_negative(predictor):
    limits = fit_count_limits(10, recovery=0.01)
    decision = decide_case(predictor.card, 0.05, limits, estimate_from_constant_response(limits, 0, 10**6))
    assert (decision.label, decision.burden.status) == ("indeterminate", "inadequate")
    assert list_flag_codes(decision) == ["blind_model"]


def test_count_slightly_below_lob_withholds_negative(predictor):
    decision = decide_case(predictor.card, 0.05, TWO_THRESHOLD_LIMITS, estimate_from_score_counts(0, 90))
    assert (decision.label, list_flag_codes(decision)) == ("indeterminate", ["near_limit"])


def test_negative_is_flagged_if_no_phenotype_was_held_out(predictor):
    limits = replace(LIMITS, unseen_phenotype_count=0)
    decision = decide_case(predictor.card, 0.05, limits, estimate_from_constant_response(limits, 0, 10**6))
    assert (decision.label, list_flag_codes(decision)) == ("healthy", ["unverified_limit"])


@pytest.mark.parametrize(
    ("probability", "label", "flag_codes"),
    [(0.35, "healthy", []), (0.45, "healthy", ["close_call"]), (0.55, "cll", ["close_call"]), (0.65, "cll", [])],
)
def test_probability_near_half_sets_flag_and_preserves_label(predictor, probability, label, flag_codes):
    decision = decide_case(predictor.card, probability)
    assert (decision.label, list_flag_codes(decision)) == (label, flag_codes)


def test_unused_diagnostic_sample_sets_flag_and_preserves_negative(predictor):
    card = replace(predictor.card, tubes=[replace(predictor.card.tubes[0], limits=LIMITS)], burden_tube=0)
    burdens = CaseBurdens({0: estimate_from_constant_response(LIMITS, 0, 10**6)}, unused_diagnostic_tubes=[0])
    decision = decide_label(card, np.log([[0.95, 0.05]]), burdens, {})
    assert (decision.label, "unused_diagnostic" in list_flag_codes(decision)) == ("healthy", True)
