import numpy as np
import pytest
from scipy.special import expit

from cytoserve.postprocessing.calibration.fitting import fit_calibration


def make_binary_logits(log_odds):
    return np.stack([-log_odds / 2, log_odds / 2], axis=-1)


def test_calibration_corrects_overconfidence_and_ignores_uninformative_tube():
    rng = np.random.default_rng(0)
    true_log_odds = rng.normal(0, 2, 4000)
    labels = (rng.random(4000) < expit(true_log_odds)).astype(int)
    logits = make_binary_logits(np.column_stack([5 * true_log_odds + 3, rng.normal(0, 10, 4000)]))
    calibration = fit_calibration(logits[None], labels, np.arange(4000))
    assert calibration.weights == pytest.approx([0.2, 0], abs=0.02)
    probabilities = np.exp(calibration.compute_log_probabilities(logits))
    np.testing.assert_allclose(probabilities[:, 1], expit(true_log_odds), atol=0.06)


def test_perfect_separation_of_ten_subjects_produces_platt_target_probability():
    labels = np.arange(10) % 2
    logits = make_binary_logits(60.0 * labels[:, None] - 30)
    calibration = fit_calibration(logits[None], labels, np.arange(10))
    assert np.exp(calibration.compute_log_probabilities(logits)).max() == pytest.approx(6 / 7, abs=0.01)
