"""Combines the logits of a case's tubes into class probabilities."""

from dataclasses import dataclass

import numpy as np

from cytoserve.data.arrays import Floats


@dataclass(frozen=True)
class Calibration:
    """Platt scaling over several tubes: `probabilities = softmax(biases + sum_t weights[t] * logits[t])`.

    Attributes:
        weights: One positive weight for each tube.
        biases: One bias for each class.
        is_fitted: Whether the parameters were fitted to held-out logits.
    """

    weights: list[float]
    biases: list[float]
    is_fitted: bool

    @classmethod
    def create_uniform(cls, tube_count: int, class_count: int) -> Calibration:
        """Return the calibration that averages the tubes' logits, for a model that was not cross-validated."""
        return cls([1 / tube_count] * tube_count, [0.0] * class_count, is_fitted=False)

    def compute_log_probabilities(self, tube_logits: Floats) -> Floats:
        """Convert logits of shape [..., tubes, classes] to log probabilities of shape [..., classes]."""
        logits = np.array(self.weights) @ tube_logits + self.biases
        log_probabilities: Floats = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
        return log_probabilities


def compute_log_odds(log_probabilities: Floats, class_index: int) -> Floats:
    """Return log(p / (1 - p)) of the class `class_index`, from log probabilities of shape [..., classes]."""
    log_complement = np.logaddexp.reduce(np.delete(log_probabilities, class_index, axis=-1), axis=-1)
    log_odds: Floats = log_probabilities[..., class_index] - log_complement
    return log_odds
