"""Classification and burden metrics, with 95% intervals from a bootstrap over subjects.

Each metric takes a [resamples, cases] matrix of case weights, so that the whole bootstrap is one calculation.
"""

from collections.abc import Mapping

import numpy as np
from scipy.stats import binomtest

from cytoserve.data.arrays import Floats, Integers, Mask
from cytoserve.training.out_of_fold import Predictions

RESAMPLE_COUNT = 2000


def compute_metrics(predictions: Predictions, seed: int, cross_validated: bool = False) -> dict[str, float]:
    """Return each metric's mean over the repeats, with its interval under the suffixes `_low` and `_high`.

    The bootstrap interval of a few subjects without errors collapses to a point, so each interval is widened to
    Newcombe's (AUC) or Wilson's (rates).

    Args:
        predictions: The held-out predictions.
        seed: The seed of the bootstrap.
        cross_validated: Whether to widen the AUC's interval for the correlation between folds.
    """
    metrics = _summarise_resamples(bootstrap_metrics(predictions, seed))
    for name, (low, high) in _compute_score_intervals(metrics, predictions, cross_validated).items():
        metrics[f"{name}_low"] = min(metrics[f"{name}_low"], low)
        metrics[f"{name}_high"] = max(metrics[f"{name}_high"], high)
    return metrics


def get_ranking_key(metrics: Mapping[str, float]) -> tuple[float, float]:
    """Return a sort key that is higher for the better model: the AUC, with ties broken by the Brier score."""
    return round(metrics["auc"], 9), -metrics["brier"]


def compute_paired_differences(first: Predictions, second: Predictions, seed: int) -> dict[str, float]:
    """Return the metrics of `first` minus those of `second`, with intervals from the same resamples of subjects."""
    first_metrics, second_metrics = bootstrap_metrics(first, seed), bootstrap_metrics(second, seed)
    differences = _summarise_resamples(
        {name: values - second_metrics[name] for name, values in first_metrics.items() if name in second_metrics}
    )
    # If every resample gives the same difference, widen it on each side by the interval of a perfect score.
    for name, (low, _) in _compute_score_intervals(dict.fromkeys(first_metrics, 1.0), first).items():
        if first is not second and np.isclose(differences[f"{name}_low"], differences[f"{name}_high"]):
            differences[f"{name}_low"] = max(differences[name] - (1 - low), -1)
            differences[f"{name}_high"] = min(differences[name] + 1 - low, 1)
    return differences


def bootstrap_metrics(predictions: Predictions, seed: int) -> dict[str, Floats]:
    """Return each metric's [1 + resamples] values: on the observed cases, and then on each resample of subjects."""
    subjects = predictions.subjects
    subject_count = int(subjects.max()) + 1
    rng = np.random.default_rng(seed)
    multiplicities = rng.multinomial(subject_count, np.full(subject_count, 1 / subject_count), RESAMPLE_COUNT)
    weights = np.vstack([np.ones(len(subjects)), multiplicities[:, subjects]])
    with np.errstate(invalid="ignore", divide="ignore"):
        repeats = [_compute_weighted_metrics(predictions, index, weights) for index in range(len(predictions.rankings))]
    return {name: np.mean([repeat[name] for repeat in repeats], axis=0) for name in repeats[0]}


def _summarise_resamples(resamples: dict[str, Floats]) -> dict[str, float]:
    summary: dict[str, float] = {}
    for name, values in resamples.items():
        if np.isfinite(values[0]):
            low, high = np.nanquantile(values[1:], [0.025, 0.975])
            summary |= {name: float(values[0]), f"{name}_low": float(low), f"{name}_high": float(high)}
    return summary


def _compute_weighted_metrics(predictions: Predictions, repeat: int, weights: Floats) -> dict[str, Floats]:
    """With more than two classes, a metric is the macro average of each class against the rest."""
    probabilities, labels = predictions.probabilities[repeat], predictions.labels
    class_count, predicted = probabilities.shape[1], _get_calls(predictions, repeat)
    by_class = [
        _compute_ranking_metrics(predictions.rankings[repeat, :, label], labels == label, weights)
        | _compute_label_metrics(predicted == label, predicted < 0, labels == label, weights)
        | {"brier": _compute_mean((probabilities[:, label] - (labels == label)) ** 2, weights)}
        for label in ([1] if class_count == 2 else range(class_count))
    ]
    metrics = {name: np.mean([class_metrics[name] for class_metrics in by_class], axis=0) for name in by_class[0]}
    metrics["accuracy"] = _compute_mean(predicted == labels, weights)
    if predictions.calls is not None:
        metrics["withheld"] = _compute_mean(predicted < 0, weights)
    if predictions.burdens is not None and predictions.true_burdens is not None:
        metrics |= _compute_burden_metrics(predictions.burdens[repeat], predictions.true_burdens, weights)
    return metrics


def _compute_ranking_metrics(scores: Floats, is_positive: Mask, weights: Floats) -> dict[str, Floats]:
    """Return the AUC, in which ties count half, and the average precision."""
    order = np.argsort(-scores)
    tie_starts = np.unique(-scores[order], return_index=True)[1]
    positives, negatives = (
        np.add.reduceat((weights * mask)[:, order], tie_starts, axis=1) for mask in (is_positive, ~is_positive)
    )
    true_positives, false_positives = positives.cumsum(axis=1), negatives.cumsum(axis=1)
    positive_total, negative_total = true_positives[:, -1], false_positives[:, -1]
    weighted_precisions = positives * true_positives / (true_positives + false_positives)
    return {
        "auc": (negatives * (true_positives - positives / 2)).sum(axis=1) / (positive_total * negative_total),
        "average_precision": np.nansum(weighted_precisions, axis=1) / positive_total,
    }


def _get_calls(predictions: Predictions, repeat: int) -> Integers:
    return predictions.probabilities[repeat].argmax(axis=1) if predictions.calls is None else predictions.calls


def _compute_label_metrics(
    is_predicted: Mask, is_withheld: Mask, is_positive: Mask, weights: Floats
) -> dict[str, Floats]:
    """A withheld call is neither a true positive nor a true negative."""
    true_positives = weights @ (is_predicted & is_positive)
    return {
        "f1": 2 * true_positives / (weights @ is_predicted + weights @ is_positive),
        "precision": true_positives / np.maximum(weights @ is_predicted, 1),
        "recall": true_positives / (weights @ is_positive),
        "specificity": weights @ (~is_predicted & ~is_withheld & ~is_positive) / (weights @ ~is_positive),
    }


def _compute_burden_metrics(predicted: Floats, actual: Floats, weights: Floats) -> dict[str, Floats]:
    """Return the mean absolute error and Pearson's correlation."""

    def compute_covariance(first: Floats, second: Floats) -> Floats:
        return _compute_mean(first * second, weights) - _compute_mean(first, weights) * _compute_mean(second, weights)

    variance_product = compute_covariance(predicted, predicted) * compute_covariance(actual, actual)
    return {
        "burden_error": _compute_mean(np.abs(predicted - actual), weights),
        "burden_correlation": (compute_covariance(predicted, actual) / np.sqrt(variance_product)).clip(-1, 1),
    }


def _compute_mean(values: Floats | Mask, weights: Floats) -> Floats:
    mean: Floats = weights @ values / weights.sum(axis=1)
    return mean


def _compute_score_intervals(
    metrics: Mapping[str, float], predictions: Predictions, cross_validated: bool = False
) -> dict[str, tuple[float, float]]:
    """Return Newcombe's interval for the AUC and Wilson's for the rates, with subjects as the unit."""
    subjects, is_positive = predictions.subjects, predictions.labels == predictions.labels.max()
    positive_count, negative_count = len(set(subjects[is_positive])), len(set(subjects[~is_positive]))
    intervals = {"auc": _compute_newcombe_interval(metrics["auc"], positive_count, negative_count, cross_validated)}
    denominators = dict.fromkeys(("recall", "f1", "average_precision"), positive_count)
    called_counts = [
        len(set(subjects[_get_calls(predictions, repeat) == predictions.labels.max()]))
        for repeat in range(len(predictions.probabilities))
    ]
    denominators["precision"] = max(round(float(np.mean(called_counts))), 1)
    denominators |= {"specificity": negative_count, "accuracy": len(set(subjects))}
    for name, count in denominators.items():
        intervals[name] = binomtest(round(metrics[name] * count), count).proportion_ci(method="wilson")
    return {name: (float(low), float(high)) for name, (low, high) in intervals.items()}


def _compute_newcombe_interval(
    auc: float, positive_count: int, negative_count: int, cross_validated: bool
) -> tuple[float, float]:
    """Return the range of A with |A - auc| <= 1.96 sqrt(V(A)), for m positive and n negative subjects.

    V(A) = A (1 - A) (1 + ((m + n) / 2 - 1) ((1 - A) / (2 - A) + A / (1 + A))) / (m n)
    """
    grid = np.linspace(0, 1, 10_001)
    pair_terms = ((positive_count + negative_count) / 2 - 1) * ((1 - grid) / (2 - grid) + grid / (1 + grid))
    variance = grid * (1 - grid) * (1 + pair_terms) / (positive_count * negative_count)
    if cross_validated:
        # Cross-validated predictions are correlated, so scale the variance by 2 at AUC 0.5, falling to 1 at AUC 1.
        variance *= 2 - np.abs(2 * grid - 1)
    accepted = grid[(grid - auc) ** 2 <= 1.96**2 * variance + 1e-8]
    return accepted[0], accepted[-1]
