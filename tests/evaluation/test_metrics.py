from dataclasses import replace

import numpy as np
import pytest
import sklearn.metrics

from cytoserve.evaluation.comparison import PairedComparison
from cytoserve.evaluation.metrics import compute_metrics, compute_paired_differences
from cytoserve.training.out_of_fold import Predictions


def make_predictions(labels, positive_probabilities, subjects=None):
    """Return one repeat of binary predictions. By default each case is a subject."""
    probabilities = np.column_stack([1 - positive_probabilities, positive_probabilities])[None]
    return Predictions(labels, np.arange(len(labels)) if subjects is None else subjects, probabilities, probabilities)


def test_metrics_equal_those_of_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=80)
    probabilities = (0.2 * labels + 0.8 * rng.random(80)).round(1) * 0.99
    predicted_labels = probabilities > 0.5
    expected = {
        "auc": sklearn.metrics.roc_auc_score(labels, probabilities),
        "average_precision": sklearn.metrics.average_precision_score(labels, probabilities),
        "brier": sklearn.metrics.brier_score_loss(labels, probabilities),
        "f1": sklearn.metrics.f1_score(labels, predicted_labels),
        "precision": sklearn.metrics.precision_score(labels, predicted_labels),
        "recall": sklearn.metrics.recall_score(labels, predicted_labels),
        "specificity": sklearn.metrics.recall_score(labels, predicted_labels, pos_label=0),
        "accuracy": sklearn.metrics.accuracy_score(labels, predicted_labels),
    }
    metrics = compute_metrics(make_predictions(labels, probabilities), seed=0)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert all(metrics[f"{name}_low"] < metrics[name] < metrics[f"{name}_high"] for name in expected)


def test_repeated_cases_of_same_subjects_do_not_narrow_intervals():
    labels = np.arange(20) % 2
    probabilities = np.random.default_rng(0).random(20)
    original = make_predictions(labels, probabilities)
    repeated_predictions = make_predictions(np.tile(labels, 9), np.tile(probabilities, 9), np.tile(np.arange(20), 9))
    assert compute_metrics(repeated_predictions, seed=0) == pytest.approx(compute_metrics(original, seed=0))


def test_perfect_score_on_few_subjects_has_wide_interval():
    labels = np.arange(12) % 2
    metrics = compute_metrics(make_predictions(labels, 0.1 + 0.8 * labels), seed=0)
    assert (metrics["auc"], metrics["auc_high"]) == (1, 1)
    assert metrics["auc_low"] < 0.8
    assert metrics["recall_low"] < 0.7


def test_difference_between_two_perfect_models_has_nonzero_interval():
    labels = np.arange(20) % 2
    challenger = make_predictions(labels, labels.astype(float))
    incumbent = make_predictions(labels, labels.astype(float))
    differences = compute_paired_differences(challenger, incumbent, seed=0)
    wilson_width = 1.96**2 / (10 + 1.96**2)
    recall_differences = differences["recall_low"], differences["recall"], differences["recall_high"]
    assert recall_differences == pytest.approx((-wilson_width, 0, wilson_width), abs=1e-4)
    newcombe_width = 1 - compute_metrics(challenger, seed=0)["auc_low"]
    assert differences["auc_high"] == -differences["auc_low"] == pytest.approx(newcombe_width)


def test_cross_validated_auc_interval_has_nominal_false_positive_rate():
    subjects = np.arange(20)
    labels = subjects % 2
    fold_indices = subjects // 4
    is_significant = {False: [], True: []}
    for features in np.random.default_rng(0).normal(size=(400, 20, 10)):
        # A case's score is its similarity to the other folds' positive cases minus that to their negative cases.
        scores = (features @ features.T * (fold_indices[:, None] != fold_indices)) @ (2 * labels - 1)
        rankings = np.stack([-scores, scores], axis=1)[None]
        predictions = Predictions(labels, subjects, 1.0 * (rankings > 0), rankings)
        for cross_validated, outcomes in is_significant.items():
            outcomes.append(compute_metrics(predictions, 0, cross_validated)["auc_low"] > 0.5)
    assert np.mean(is_significant[True]) <= 0.03
    assert np.mean(is_significant[False]) > 0.05


def test_precision_interval_counts_positive_calls():
    labels = np.arange(80) < 40
    metrics = compute_metrics(make_predictions(labels.astype(int), 1.0 * (np.arange(80) < 5)), seed=0)
    assert (metrics["precision"], metrics["precision_low"]) == (1, pytest.approx(0.566, abs=1e-3))


def test_withheld_call_is_not_true_negative():
    labels = np.arange(40) % 2
    predictions = replace(make_predictions(labels, 0.1 + 0.8 * labels), calls=np.where(np.arange(40) < 10, -1, labels))
    metrics = compute_metrics(predictions, seed=0)
    assert [metrics[name] for name in ("auc", "recall", "specificity", "withheld")] == [1, 0.75, 0.75, 0.25]


@pytest.mark.parametrize(
    ("call", "expected"), [(0, ["recall"]), (1, ["specificity"]), (-1, ["recall", "specificity", "withheld"])]
)
def test_challenger_with_equal_auc_is_worse_if_its_calls_are(call, expected):
    labels = np.arange(80) % 2
    incumbent = replace(make_predictions(labels, 0.1 + 0.8 * labels), calls=labels)
    challenger = replace(incumbent, calls=np.where(np.arange(80) < 30, call, labels))
    assert PairedComparison.from_predictions(challenger, incumbent).worse_metrics == expected
    assert PairedComparison.from_predictions(incumbent, challenger).worse_metrics == []
