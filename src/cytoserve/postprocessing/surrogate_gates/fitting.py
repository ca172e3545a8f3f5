"""Fits a decision tree to a trained model's cell scores, and compares the scores with a clustering."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.tree import DecisionTreeClassifier
from threadpoolctl import threadpool_limits

from cytoserve.data.arrays import Floats, Integers, Mask
from cytoserve.postprocessing.surrogate_gates.gates import (
    Agreement,
    Bound,
    ClusterCheck,
    Gating,
    Population,
    SampleFractions,
)
from cytoserve.preprocessing.panel import Panel

UNIFORM_CELLS_PER_COHORT = 20_000
"""The cells drawn uniformly from a cohort. Up to as many again are drawn by the rank of their scores."""
MIN_UNIFORM_CELLS_PER_SAMPLE = 100
REFERENCE_QUANTILE = 0.99

MAX_LEAVES = 32
MAX_DEPTH = 8
MIN_LEAF_CELLS = 10
MAX_POPULATIONS = 6
MIN_POPULATION_RECALL = 0.02

MAX_CLUSTERS = 50
CELLS_PER_CLUSTER = 40
SPECIFIC_ENRICHMENT_RATIO = 20


@dataclass(frozen=True)
class DrawnCells:
    """A weighted subsample of scored cells.

    Attributes:
        intensities: [explained markers, cells], compensated but not transformed.
        scores: [cells].
        weights: [cells]: the fraction of its sample that each cell represents.
        is_uniform: [cells]: whether the cell is part of the uniform draw, which ignores the scores.
    """

    intensities: Floats
    scores: Floats
    weights: Floats
    is_uniform: Mask


@dataclass(frozen=True)
class DrawnSample:
    """The subsample of one training sample, with the sample's class index and subject."""

    cells: DrawnCells
    label: int
    subject: str


def draw_cells(
    scores: Floats, scored_count: int, sample_count: int, read_intensities: Callable[[Integers], Floats]
) -> DrawnCells:
    """Draw cells with a probability that falls with the score's rank, to cover a rare population and its boundary.

    Args:
        scores: [events], NaN where an event was not scored.
        scored_count: The number of scored events.
        sample_count: The number of samples in the cohort, which share `UNIFORM_CELLS_PER_COHORT`.
        read_intensities: Returns [explained markers, rows] for the given rows.
    """
    uniform_count = max(UNIFORM_CELLS_PER_COHORT // sample_count, MIN_UNIFORM_CELLS_PER_SAMPLE)
    rows = np.argsort(-scores, kind="stable")[:scored_count]
    uniform_probability = uniform_count / len(rows)
    rank_probabilities = uniform_count / math.log1p(len(rows)) / np.arange(1, len(rows) + 1)
    probabilities = np.minimum(uniform_probability + rank_probabilities, 1)
    variates = np.random.default_rng(len(scores)).random(len(scores))[rows]
    is_drawn = variates < probabilities
    weights = 1 / probabilities[is_drawn]
    return DrawnCells(
        intensities=read_intensities(rows[is_drawn]),
        scores=scores[rows[is_drawn]],
        weights=weights / weights.sum(),
        is_uniform=variates[is_drawn] < uniform_probability,
    )


def fit_gating(
    panel: Panel,
    markers: Sequence[int],
    samples: Sequence[DrawnSample],
    *,
    class_count: int,
    threshold: float | None,
    per_cell: bool,
) -> Gating:
    """Fit one tube's surrogate gates.

    Args:
        panel: The tube's panel.
        markers: The panel indices of the rows of each sample's `intensities`.
        samples: The subsample of each training sample.
        class_count: With two classes the first is the reference, and with more, all cells are.
        threshold: The score above which a cell scores high. None takes `REFERENCE_QUANTILE` of the reference cells.
        per_cell: Whether the scores are contributions to a logit, multiplied by the sample's cell count.
    """
    fields = zip(*(vars(sample.cells).values() for sample in samples), strict=True)
    cells = DrawnCells(*(np.concatenate(arrays, axis=-1) for arrays in fields))
    sample_indices = np.repeat(np.arange(len(samples)), [len(sample.cells.scores) for sample in samples])
    labels = np.array([sample.label for sample in samples])
    is_reference = labels[sample_indices] == 0 if class_count == 2 else np.ones(len(sample_indices), bool)
    if threshold is None:
        threshold = _compute_reference_threshold(cells, is_reference)
    if per_cell:
        # Pathological cells take attention from the others, whose negative contributions then rise towards zero.
        threshold = max(threshold, _compute_quantile(np.abs(cells.scores), 0.5, cells.weights, is_reference))
    is_high = cells.scores > threshold
    values = dict(zip(markers, cells.intensities, strict=True))

    def apply_populations(populations: Sequence[Population]) -> Mask:
        masks = [np.zeros_like(is_high), *(population.contains(values) for population in populations)]
        is_gated: Mask = np.logical_or.reduce(masks)
        return is_gated

    def sum_by_sample(is_selected: Mask) -> list[float]:
        return [float(fraction) for fraction in np.bincount(sample_indices, cells.weights * is_selected)]

    def compare_with_scores(is_selected: Mask) -> Agreement:
        return Agreement.from_masks(is_selected, is_high, cells.weights)

    populations = _fit_populations(markers, cells, is_high, np.ones_like(is_high))
    is_first_half = _split_subjects(samples)[sample_indices]
    gated_by_first, gated_by_second = (
        apply_populations(_fit_populations(markers, cells, is_high, is_training))
        for is_training in (is_first_half, ~is_first_half)
    )
    cluster_indices, is_specific = _find_specific_clusters(
        panel, markers, cells, labels[sample_indices] > 0, sample_indices
    )
    in_specific_cluster = is_specific[cluster_indices]
    memberships = [population.contains(values) for population in populations]
    columns = map(sum_by_sample, [is_high, in_specific_cluster, *memberships])
    fractions = [
        SampleFractions(label, high, list(by_population), specific)
        for label, high, specific, *by_population in zip(labels.tolist(), *columns, strict=True)
    ]
    return Gating(
        threshold=threshold,
        per_cell=per_cell,
        reference_fraction=float(np.average(is_high[is_reference], weights=cells.weights[is_reference])),
        populations=populations,
        agreements=[compare_with_scores(membership) for membership in memberships],
        fitted=compare_with_scores(apply_populations(populations)),
        held_out=compare_with_scores(np.where(is_first_half, gated_by_second, gated_by_first)),
        clusters=ClusterCheck(len(is_specific), int(is_specific.sum()), compare_with_scores(in_specific_cluster)),
        # The manifest's order would identify the subjects.
        samples=sorted(fractions, key=lambda sample: (-sample.label, -sample.high)),
    )


def _compute_reference_threshold(cells: DrawnCells, is_reference: Mask) -> float:
    scores = cells.scores
    quantile = _compute_quantile(scores, REFERENCE_QUANTILE, cells.weights, is_reference)
    if quantile == scores.max() > scores.min():
        # Scores by phenotype or cluster take few values, and the highest one can be common.
        quantile = float(scores[scores < quantile].max())
    higher_scores = scores[scores > quantile]
    return float((quantile + higher_scores.min()) / 2 if len(higher_scores) else quantile)


def _compute_quantile(values: Floats, level: float, weights: Floats, is_included: Mask) -> float:
    return float(np.quantile(values[is_included], level, weights=weights[is_included], method="inverted_cdf"))


def _split_subjects(samples: Sequence[DrawnSample]) -> Mask:
    """Return whether each sample is in the first half. The subjects of each class alternate between the halves."""
    subjects = list(dict.fromkeys(sample.subject for sample in sorted(samples, key=lambda sample: sample.label)))
    return np.isin([sample.subject for sample in samples], subjects[::2])


def _fit_populations(markers: Sequence[int], cells: DrawnCells, is_high: Mask, is_training: Mask) -> list[Population]:
    intensities, weights, is_high = cells.intensities[:, is_training], cells.weights[is_training], is_high[is_training]
    if is_high.all() or not is_high.any():
        return []
    classifier = DecisionTreeClassifier(
        criterion="entropy",
        max_depth=MAX_DEPTH,
        max_leaf_nodes=MAX_LEAVES,
        min_samples_leaf=MIN_LEAF_CELLS,
        random_state=0,
    )
    tree = classifier.fit(intensities.T, is_high, weights).tree_
    deviations = intensities.std(axis=1)

    def get_leaf_classes(node: int) -> set[bool]:
        if tree.children_left[node] < 0:
            return {bool(tree.value[node, 0].argmax())}
        return get_leaf_classes(tree.children_left[node]) | get_leaf_classes(tree.children_right[node])

    def collect_populations(node: int, bounds: dict[int, Bound]) -> Iterator[Population]:
        """Stop at a subtree whose leaves are all positive, since its splits would only divide one population."""
        if get_leaf_classes(node) == {True} and bounds:
            yield Population(list(bounds.values()))
        elif len(get_leaf_classes(node)) == 2:
            row = tree.feature[node]
            cutoff = _round_cutoff(tree.threshold[node], deviations[row])
            bound = bounds.get(row, Bound(markers[row]))
            yield from collect_populations(tree.children_left[node], bounds | {row: replace(bound, high=cutoff)})
            yield from collect_populations(tree.children_right[node], bounds | {row: replace(bound, low=cutoff)})

    values = dict(zip(markers, intensities, strict=True))
    candidates = [
        (Agreement.from_masks(population.contains(values), is_high, weights).recall or 0, population)
        for population in collect_populations(0, {})
    ]
    largest_candidates = sorted(candidates, key=lambda candidate: -candidate[0])[:MAX_POPULATIONS]
    return [population for recall, population in largest_candidates if recall >= MIN_POPULATION_RECALL]


def _round_cutoff(cutoff: float, deviation: float) -> float:
    """Round to three significant digits, or to more if the marker's `deviation` is small relative to `cutoff`."""
    return round(float(cutoff), 2 - math.floor(math.log10(min(abs(cutoff) or deviation, 10 * deviation))))


def _find_specific_clusters(
    panel: Panel, markers: Sequence[int], cells: DrawnCells, is_positive: Mask, sample_indices: Integers
) -> tuple[Integers, Mask]:
    """Return each cell's cluster, and for each cluster whether it is almost absent from the first class."""
    columns = zip(markers, cells.intensities, strict=True)
    points = np.stack([panel.transforms[index](values) / panel.deviations[index] for index, values in columns], axis=1)
    cluster_count = int(np.clip(cells.is_uniform.sum() // CELLS_PER_CLUSTER, 1, MAX_CLUSTERS))
    # With several threads, the order of summation and therefore the clusters would vary between runs.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        k_means = KMeans(cluster_count, n_init=1, max_iter=30, random_state=0).fit(points[cells.is_uniform])
        cluster_indices = k_means.predict(points)
    weights = cells.is_uniform / np.maximum(np.bincount(sample_indices, cells.is_uniform), 1)[sample_indices]
    negative_fractions, positive_fractions = (
        np.bincount(cluster_indices[mask], weights[mask], cluster_count) / max(weights[mask].sum(), 1)
        for mask in (~is_positive, is_positive)
    )
    return cluster_indices, positive_fractions > SPECIFIC_ENRICHMENT_RATIO * negative_fractions
