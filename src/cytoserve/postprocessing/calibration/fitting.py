"""Fits a `Calibration` to out-of-fold logits."""

import numpy as np
from scipy.optimize import minimize

from cytoserve.data.arrays import Floats, Integers
from cytoserve.postprocessing.calibration.parameters import Calibration

MIN_TUBE_WEIGHT = 1e-3
WEIGHT_VARIANCE_PENALTY = 1.0
"""Shrinks the tube weights towards their mean."""
RIDGE_PENALTY = 1e-3
"""Makes the solution unique, since softmax is invariant to a shift of all biases."""


def fit_calibration(logits: Floats, labels: Integers, subjects: Integers) -> Calibration:
    """Fit Platt scaling with a positive weight for each tube, by minimising the penalised cross-entropy.

    The target probability of a case's true class is 1 - 1 / (n + 2), where n is the number of subjects in that class
    (Platt, 1999). A small cohort that separates perfectly therefore does not yield probabilities of 0 and 1.

    Args:
        logits: [repeats, cases, tubes, classes], from models that were not trained on the case's subject.
        labels: [cases] class indices.
        subjects: [cases] subject indices.
    """
    repeat_count, _, tube_count, class_count = logits.shape
    class_smoothing = np.array([1 / (len(set(subjects[labels == label])) + 2) for label in range(class_count)])
    smoothing = class_smoothing[labels, None]
    targets = np.where(np.eye(class_count, dtype=bool)[labels], 1 - smoothing, smoothing / (class_count - 1))
    centred_logits = logits - logits.mean(axis=-1, keepdims=True)

    def compute_loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
        weights, biases = parameters[:tube_count], parameters[tube_count:]
        calibration = Calibration(weights.tolist(), biases.tolist(), is_fitted=True)
        log_probabilities = calibration.compute_log_probabilities(centred_logits)
        residuals = (np.exp(log_probabilities) - targets) / repeat_count
        penalty_gradient = np.concatenate(
            [WEIGHT_VARIANCE_PENALTY * (weights - weights.mean()) + RIDGE_PENALTY * weights, RIDGE_PENALTY * biases]
        )
        gradient = np.concatenate([np.einsum("rck,rctk->t", residuals, centred_logits), residuals.sum(axis=(0, 1))])
        loss = penalty_gradient @ parameters / 2 - (targets * log_probabilities).sum() / repeat_count
        return float(loss), gradient + penalty_gradient

    initial_parameters = np.concatenate([np.full(tube_count, 1 / tube_count), np.zeros(class_count)])
    bounds = [(MIN_TUBE_WEIGHT, None)] * tube_count + [(None, None)] * class_count
    solution = minimize(compute_loss_and_gradient, initial_parameters, jac=True, method="L-BFGS-B", bounds=bounds).x
    return Calibration(solution[:tube_count].tolist(), solution[tube_count:].tolist(), is_fitted=True)
