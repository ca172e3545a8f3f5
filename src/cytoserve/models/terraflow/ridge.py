"""Ridge logistic regression, with the penalty selected by the one-standard-error rule."""

import numpy as np
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from cytoserve.data.arrays import Floats, Integers
from cytoserve.models.subjects import Split

PENALTIES = np.geomspace(100, 0.01, 13)
"""The candidates for λ, in descending order."""
DEFAULT_PENALTY = 1.0


def fit_ridge(features: Floats, labels: Integers, folds: list[Split]) -> Floats:
    """Minimise the class-balanced mean cross-entropy + λ |w|² / 2, on standardised features.

    Args:
        features: [cases, features].
        labels: [cases] of class indices.
        folds: The splits that select λ. With fewer than two, λ is `DEFAULT_PENALTY`.

    Returns:
        [classes, features + 1] of weights on the unstandardised features. The last column is the bias.
    """
    penalty = DEFAULT_PENALTY
    if len(folds) > 1:
        fold_losses = []
        for training, held_out in folds:
            path = _fit_path(features[training], labels[training], PENALTIES)
            fold_losses.append(_compute_path_losses(path, features[held_out], labels[held_out]))
        penalty = PENALTIES[select_penalty_index(np.array(fold_losses))]
    (weights,) = _fit_path(features, labels, np.array([penalty]))
    # λ, and with it the scale of the logits, can differ a hundredfold between fits. One calibration applies to all
    # fits, so each is rescaled to the same standard deviation.
    logits = features @ weights[:, :-1].T
    logit_scale = 2 * np.sqrt((logits - logits.mean(axis=1, keepdims=True)).var(axis=0).mean())
    scaled_weights: Floats = weights / max(logit_scale, 1e-6)
    return scaled_weights


def select_penalty_index(losses: Floats) -> int:
    """Return the first column of `losses`, [folds, penalties], with a mean within one standard error of the minimum."""
    means = losses.mean(axis=0)
    standard_errors = losses.std(axis=0, ddof=1) / np.sqrt(len(losses))
    return int(np.argmax(means <= (means + standard_errors)[means.argmin()]))


def _fit_path(features: Floats, labels: Integers, penalties: Floats) -> Floats:
    """Return the weights for each of `penalties`, [penalties, classes, features + 1]."""
    scaler = StandardScaler().fit(features)
    standardised_features = scaler.transform(features)
    # Without balanced weights, each fold's class ratio would shift its held-out scores. Calibration restores the ratio.
    model = LogisticRegression(solver="newton-cholesky", class_weight="balanced", warm_start=True)
    path = []
    for penalty in penalties:
        model.alpha = penalty * len(labels)
        coefficients = model.fit(standardised_features, labels).coef_ / scaler.scale_
        weights = np.column_stack([coefficients, model.intercept_ - coefficients @ scaler.mean_])
        path.append(np.concatenate([-weights / 2, weights / 2]) if len(weights) == 1 else weights)
    return np.array(path)


def _compute_path_losses(path: Floats, features: Floats, labels: Integers) -> Floats:
    """Return the class-balanced cross-entropy of each penalty's weights, [penalties]."""
    logits = path[..., :-1] @ features.T + path[..., -1:]
    case_losses = -log_softmax(logits, axis=1)[:, labels, np.arange(len(labels))]
    losses: Floats = np.average(case_losses, axis=1, weights=1 / np.bincount(labels)[labels])
    return losses
