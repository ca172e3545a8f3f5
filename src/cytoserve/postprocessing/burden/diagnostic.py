"""Fits a patient-specific cell classifier to a diagnostic sample, in numpy and deterministically.

1. A small network learns to tell the diagnostic sample's cells from the model's stored healthy cells.
2. The leukaemic cells are those that it finds enriched, among the cohort model's highest-scoring fraction `burden`.
3. The network is refitted to tell those from the healthy cells and from the sample's lowest-scoring cells, with hard
   negatives. The patient can have normal populations that no donor has, and a follow-up specimen has them too. Between
   rounds, leukaemic cells that lie within such a population are dropped.
4. The stored donors give the blank, and the leukaemic cells the recovery.
"""

import io
import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from cytoserve.data.arrays import Array, Floats, Integers, Namespace
from cytoserve.postprocessing.burden.error_model import THRESHOLDS, fit_threshold_calibrations
from cytoserve.postprocessing.burden.estimation import POSITIVE_STATUSES, estimate_burden
from cytoserve.postprocessing.burden.limits import BurdenLimits

HIDDEN_WIDTH = 32
POSITIVE_BATCH_SIZE = 128
NEGATIVE_BATCH_SIZE = 256
LEARNING_RATE = 0.01
POSITIVE_NOISE = 0.1
NEGATIVE_NOISE = 0.2
SELECTION_STEPS = 200
REFIT_ROUNDS = ((170, 33.0), (330, 100.0))
"""The steps of each round, and the total weight of the healthy cells relative to the leukaemic ones."""

MIN_ENRICHMENT_LOGIT = 3.0
NORMAL_RANK_RATIO = 1.25
"""Cells that the cohort model ranks below this multiple of its count are the patient's normal cells."""
MIN_POSITIVE_SCORE = 0.5
MIN_LEUKAEMIC_CELLS = 50
MIN_LEUKAEMIC_FRACTION = 0.01
DONOR_DEVIATION = 0.55
"""The stored donors were seen in the fit. Their blanks are therefore measured with Gaussian noise of this standard
deviation divided by the root of their number, which stands for a new donor's distance from them."""
MIN_BLANK_NOISE = 0.2
"""Added in quadrature, since the fit has adapted to the stored cells however many donors there are."""
FALSE_POSITIVE_RATE = 0.01


@dataclass(frozen=True)
class HealthyCells:
    """A weighted subsample of the healthy training donors' cells, enriched for those that resemble disease.

    Attributes:
        cells: [cells, markers], standardised.
        weights: [cells]: the fraction of its donor's cells that each represents.
        donors: [cells] anonymous donor indices, from 0.
    """

    cells: Floats
    weights: Floats
    donors: Integers

    def to_bytes(self) -> bytes:
        """Return the stored form, an `.npz` archive with these three arrays."""
        buffer = io.BytesIO()
        np.savez(
            buffer,
            cells=self.cells.clip(-1e4, 1e4).astype(np.float16),
            weights=self.weights.astype(np.float32),
            donors=self.donors.astype(np.int32),
        )
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> HealthyCells:
        """Read the result of `to_bytes`."""
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            return cls(arrays["cells"].astype(np.float32), arrays["weights"], arrays["donors"])


@dataclass(frozen=True)
class CellClassifier:
    """A perceptron with two hidden layers, whose `weights` are [outputs, inputs] and `biases` [outputs, 1]."""

    weights: list[Array]
    biases: list[Array]

    def to_device(self, arrays: Namespace) -> CellClassifier:
        """Return a copy whose parameters are on the device of `arrays`."""
        return CellClassifier(list(map(arrays.to_device, self.weights)), list(map(arrays.to_device, self.biases)))

    def compute_activations(self, cells: Array, xp: Array = np) -> list[Array]:
        """Return the input [markers, cells], each hidden layer's output, and the scores [1, cells]."""
        activations = [cells]
        for weights, biases in zip(self.weights, self.biases, strict=True):
            values = weights @ activations[-1]
            values += biases
            is_output = len(activations) == len(self.weights)
            activations.append(0.5 + 0.5 * xp.tanh(values / 2) if is_output else xp.clip(values, 0, None, out=values))
        return activations

    def compute_scores(self, cells: Array, xp: Array = np) -> Array:
        """Return the score from 0 to 1 of each of `cells` [markers, cells], in the array namespace `xp`."""
        return self.compute_activations(cells, xp)[-1][0]


@dataclass(frozen=True)
class DiagnosticFit:
    """The model of one patient's leukaemia in one tube.

    Attributes:
        classifier: Scores a follow-up specimen's cells.
        limits: The error model of those scores.
        leukaemic_rows: The indices of the given cells that were taken as leukaemic.
    """

    classifier: CellClassifier
    limits: BurdenLimits
    leukaemic_rows: Integers


def fit_diagnostic(
    cells: Floats, cohort_scores: Floats, healthy: HealthyCells, cohort_limits: BurdenLimits
) -> DiagnosticFit | None:
    """Fit a classifier and its limits to a diagnostic sample, or return None if it has no abnormal population.

    Args:
        cells: [cells, markers], standardised and ungated.
        cohort_scores: [cells] the cohort model's scores.
        healthy: The model's stored healthy cells.
        cohort_limits: The cohort model's limits, which give the sample's burden and the assay's counting limits.
    """
    burden = estimate_burden(cohort_limits, cohort_scores, float(cohort_scores.mean()), len(cells))
    if burden.status not in POSITIVE_STATUSES:
        return None
    rng = np.random.default_rng(0)
    widths = [cells.shape[1], HIDDEN_WIDTH, HIDDEN_WIDTH, 1]
    classifier = CellClassifier(
        [
            rng.normal(0, math.sqrt(2 / inputs), (outputs, inputs)).astype(np.float32)
            for inputs, outputs in pairwise(widths)
        ],
        [np.zeros((outputs, 1), np.float32) for outputs in widths[1:]],
    )
    weights = healthy.weights.astype(np.float64) / healthy.weights.sum(dtype=np.float64)
    _train_classifier(classifier, cells, healthy.cells, weights, weights + 0.3 * weights.mean(), SELECTION_STEPS, rng)
    is_enriched = classifier.compute_scores(cells.T) > 1 / (1 + math.exp(-MIN_ENRICHMENT_LOGIT))
    ranked_rows, abnormal_count = np.argsort(-cohort_scores, kind="stable"), round(burden.fraction * len(cells))
    leukaemic_rows = np.sort(ranked_rows[:abnormal_count][is_enriched[ranked_rows[:abnormal_count]]])
    if len(leukaemic_rows) < max(MIN_LEUKAEMIC_CELLS, MIN_LEUKAEMIC_FRACTION * len(cells)):
        return None

    leukaemic_cells, normal_rows = cells[leukaemic_rows], ranked_rows[round(NORMAL_RANK_RATIO * abnormal_count) :]
    positives = leukaemic_cells
    negatives = np.concatenate([healthy.cells, cells[normal_rows]])
    weights = np.append(weights, np.full(len(normal_rows), 1 / len(cells)))
    for step_count, negative_weight in REFIT_ROUNDS:
        hardness = weights * (classifier.compute_scores(negatives.T) + 1e-9)
        probabilities = hardness / hardness.sum() + 0.3 * weights
        _train_classifier(classifier, positives, negatives, negative_weight * weights, probabilities, step_count, rng)
        scores = classifier.compute_scores(positives.T)
        positives = positives[scores >= min(MIN_POSITIVE_SCORE, np.median(scores))]

    donor_count = int(healthy.donors.max()) + 1
    noise = rng.standard_normal(healthy.cells.shape, np.float32) * np.float32(
        math.hypot(MIN_BLANK_NOISE, DONOR_DEVIATION / math.sqrt(donor_count))
    )
    bins = THRESHOLDS.searchsorted(classifier.compute_scores((healthy.cells + noise).T))
    bin_count = len(THRESHOLDS) + 1
    histograms = np.bincount(healthy.donors * bin_count + bins, healthy.weights, donor_count * bin_count)
    blank_responses = histograms.reshape(donor_count, bin_count)[:, :0:-1].cumsum(axis=1)[:, ::-1]
    # The cells that resemble disease are all kept, so their weight is one over the donor's number of cells.
    blank_cell_counts = 1 / np.array([healthy.weights[healthy.donors == donor].min() for donor in range(donor_count)])
    recoveries = (classifier.compute_scores(leukaemic_cells.T)[:, None] > THRESHOLDS).mean(axis=0, keepdims=True)
    calibrations = fit_threshold_calibrations(
        THRESHOLDS.tolist(),
        blank_responses,
        blank_cell_counts,
        recoveries,
        FALSE_POSITIVE_RATE,
    )
    return DiagnosticFit(classifier, replace(cohort_limits, calibrations=calibrations), leukaemic_rows)


def _train_classifier(
    classifier: CellClassifier,
    positives: Floats,
    negatives: Floats,
    negative_weights: Floats,
    sampling_weights: Floats,
    step_count: int,
    rng: np.random.Generator,
) -> None:
    """Minimise mean_positives softplus(-f(x)) + sum_negatives weight · softplus(f(x)) in place, by Adam.

    Negatives are drawn in proportion to `sampling_weights`, and importance weights correct for that.
    """
    probabilities = sampling_weights / sampling_weights.sum()
    positive_batches = rng.integers(len(positives), size=(step_count, POSITIVE_BATCH_SIZE))
    negative_batches = rng.choice(len(negatives), (step_count, NEGATIVE_BATCH_SIZE), p=probabilities)
    importance_weights = (negative_weights / probabilities / NEGATIVE_BATCH_SIZE).astype(np.float32)
    noise_scales = np.repeat(
        np.array([POSITIVE_NOISE, NEGATIVE_NOISE], np.float32), [POSITIVE_BATCH_SIZE, NEGATIVE_BATCH_SIZE]
    )
    parameters = [*classifier.weights, *classifier.biases]
    means, variances = ([np.zeros_like(parameter) for parameter in parameters] for _ in range(2))
    for step in range(step_count):
        cells = np.concatenate([positives[positive_batches[step]], negatives[negative_batches[step]]]).T
        *inputs, errors = classifier.compute_activations(
            cells + noise_scales * rng.standard_normal(cells.shape, np.float32)
        )
        errors[:, :POSITIVE_BATCH_SIZE] = (errors[:, :POSITIVE_BATCH_SIZE] - 1) / POSITIVE_BATCH_SIZE
        errors[:, POSITIVE_BATCH_SIZE:] *= importance_weights[negative_batches[step]]
        layer_errors = [errors]
        for weights, layer_input in zip(classifier.weights[:0:-1], inputs[:0:-1], strict=True):
            layer_errors.insert(0, np.dot(weights.T, layer_errors[0]) * (layer_input > 0))
        gradients = [error @ layer_input.T for error, layer_input in zip(layer_errors, inputs, strict=True)]
        gradients += [error.sum(axis=1, keepdims=True) for error in layer_errors]
        bias_correction = math.sqrt(1 - 0.99 ** (step + 1)) / (1 - 0.9 ** (step + 1))
        rate = LEARNING_RATE * bias_correction * (1 + math.cos(math.pi * step / step_count)) / 2
        for parameter, gradient, mean, variance in zip(parameters, gradients, means, variances, strict=True):
            mean += 0.1 * (gradient - mean)
            variance += 0.01 * (gradient * gradient - variance)
            parameter -= rate * mean / (np.sqrt(variance) + 1e-8)
