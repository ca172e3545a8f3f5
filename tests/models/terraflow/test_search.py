"""The stages of the search, from the lattice to the ridge penalty, on arrays."""

from itertools import product

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from cytoserve.errors import LimitError
from cytoserve.models.terraflow.design import Design
from cytoserve.models.terraflow.lattice import Lattice, count_phenotypes
from cytoserve.models.terraflow.phenotype_counts import PhenotypeCounts
from cytoserve.models.terraflow.ridge import select_penalty_index
from cytoserve.models.terraflow.search import (
    compute_adjusted_p_values,
    find_local_optima,
    group_overlapping_gates,
    prune_phenotypes,
    select_cell_types,
)
from cytoserve.models.terraflow.settings import SearchSettings
from tests.support.phenotypes import compute_naive_sums


def get_term_tuples(lattice: Lattice, phenotypes):
    return [tuple(terms[terms < 2 * lattice.padding_marker].tolist()) for terms in lattice.get_terms(phenotypes).T]


def get_parent_terms(terms):
    return [terms[:index] + terms[index + 1 :] for index in range(len(terms))]


def build_counts(samples, settings, root_transform=True):
    sizes = np.array([sample.shape[1] for sample in samples])
    return PhenotypeCounts(Lattice(len(samples[0]), settings.depth), samples, sizes, root_transform, settings)


def build_unpaired_design(labels):
    return Design(np.asarray(labels), np.arange(len(labels)), len(set(labels)))


def search_two_markers(quadrant_counts, **overrides):
    """Return the names of the phenotypes that separate odd from even samples.

    `quadrant_counts` is [samples, 4]: the number of cells that are A+ B+, A+ B-, A- B+ and A- B-.
    """
    settings = SearchSettings(**overrides)
    quadrants = np.array(list(product([1, 0], repeat=2)), np.float32).T
    samples = [np.repeat(quadrants, row, axis=1) for row in quadrant_counts]
    counts = build_counts(samples, settings, root_transform=False)
    term_values = np.array([row for positivity in np.hstack(samples) for row in (positivity, 1 - positivity)])

    def compute_memberships(phenotypes):
        return np.array(
            [term_values[list(terms)].prod(axis=0) for terms in get_term_tuples(counts.lattice, phenotypes)]
        )

    design = build_unpaired_design(np.arange(len(samples)) % 2)
    selection = select_cell_types(counts, design, compute_memberships, settings)
    return counts.lattice.format_names(selection.phenotypes, ["A", "B"])


@pytest.mark.parametrize(("marker_count", "depth"), [(1, 5), (3, 5), (5, 5), (8, 5), (7, 4), (6, 3), (6, 2), (4, 1)])
def test_lattice_sums_match_naive_sums(marker_count, depth):
    positivity = np.random.default_rng(0).random((marker_count, 2500), np.float32)
    lattice = Lattice(marker_count, depth)
    sums = lattice.compute_signed_sums(lattice.sum_products(positivity)[:, None], np.arange(len(lattice.marker_sets)))
    sums = sums[..., 0].T.ravel()
    phenotypes = np.flatnonzero(sums > 1e-3)[1:]
    sums_by_terms = dict(zip(get_term_tuples(lattice, phenotypes), sums[phenotypes], strict=True))
    assert len(phenotypes) == count_phenotypes(marker_count, depth)
    assert sums_by_terms == pytest.approx(dict(compute_naive_sums(positivity, depth)), rel=1e-4)


@pytest.mark.parametrize(("marker_count", "remedy"), [(41, "depth=4"), (200, "depth=3"), (3000, "`markers`")])
def test_oversized_panel_is_rejected_with_remedy(marker_count, remedy):
    with pytest.raises(LimitError, match=remedy) as raised:
        Lattice(marker_count, 5)
    assert raised.value.code == "too_many_markers"


@pytest.mark.parametrize(("seed", "pruning"), [(0, 0.97), (1, 0.97), (2, 0.7)])
def test_filters_optima_and_pruning_match_brute_force(seed, pruning):
    rng = np.random.default_rng(seed)
    labels = np.arange(14) % 2
    marker_means = np.array([-4, -1, 0, 0, 1, 6])[:, None]
    sizes = rng.integers(200, 400, len(labels))
    samples = [
        expit(rng.normal(marker_means + rng.normal(0, 0.3, (6, 1)), 3, (6, size))).astype(np.float32) for size in sizes
    ]
    sample_sums = [dict(compute_naive_sums(sample.astype(float), 5)) for sample in samples]
    all_terms = list(sample_sums[0])
    cell_counts = {(): sizes}
    for terms in all_terms:
        cell_counts[terms] = np.array([sums[terms] for sums in sample_sums])
    detected_terms = [terms for terms in all_terms if cell_counts[terms].mean() >= 0.01 * np.median(sizes)]
    expected_strengths = {}
    for terms in detected_terms:
        if all(cell_counts[terms].sum() <= 0.95 * cell_counts[parent].sum() for parent in get_parent_terms(terms)):
            abundances = (cell_counts[terms] / sizes) ** (1 / len(terms))
            expected_strengths[terms] = abs(stats.pearsonr(abundances, labels).statistic)
    expected_optima = set(expected_strengths)
    for child in expected_strengths:
        for parent in expected_strengths.keys() & get_parent_terms(child):
            expected_optima.discard(min(child, parent, key=expected_strengths.get))

    def prune_recursively(terms, min_strength):
        parents = [parent for parent in get_parent_terms(terms) if expected_strengths.get(parent, 0) >= min_strength]
        return prune_recursively(max(parents, key=expected_strengths.get), min_strength) if parents else terms

    counts = build_counts(samples, SearchSettings())
    lattice = counts.lattice
    correlations = build_unpaired_design(labels).compute_correlations(counts.compute_abundances(counts.phenotypes))
    strengths = np.full(lattice.size, np.nan)
    strengths[counts.phenotypes] = abs(correlations[:, 0])
    strengths_by_terms = dict(zip(get_term_tuples(lattice, counts.phenotypes), abs(correlations[:, 0]), strict=True))
    optima = find_local_optima(lattice, strengths)
    optimum_terms = get_term_tuples(lattice, optima)
    pruned_terms = get_term_tuples(lattice, prune_phenotypes(lattice, optima, strengths, pruning))

    assert len(expected_optima) < len(expected_strengths) < len(detected_terms) < len(all_terms)
    assert strengths_by_terms == pytest.approx(expected_strengths, abs=1e-3)
    assert set(optimum_terms) == expected_optima != set(pruned_terms)
    assert pruned_terms == [prune_recursively(terms, pruning * expected_strengths[terms]) for terms in optimum_terms]


@pytest.mark.parametrize(("cell_count", "limit"), [(900, 9), (12_000, 100)])
def test_detection_limit_is_minimum_of_100_cells_and_1_percent(cell_count, limit):
    positivity = (np.arange(cell_count) < np.array([[limit], [limit - 1]])).astype(np.float32)
    counts = build_counts([positivity] * 3, SearchSettings(depth=1))
    assert counts.lattice.format_names(counts.phenotypes, ["A", "B"]) == ["A+"]


def test_gates_are_grouped_by_overlap_and_correlation_sign():
    cells = np.arange(100)
    memberships = np.array([cells < 30, cells >= 50, cells < 55, cells < 14, cells >= 55], np.float32)
    groups = group_overlapping_gates(memberships, np.array([True, True, True, True, False]), 0.5)
    assert [group.tolist() for group in groups] == [[0, 2], [1], [3], [4]]


def test_ridge_penalty_follows_one_standard_error_rule():
    assert select_penalty_index(np.array([0.9, 0.62, 0.58, 0.5, 0.55]) + np.array([[-0.1], [0.1]])) == 2


def test_adjusted_p_value_of_strongest_phenotype_is_uniform_under_null():
    rng = np.random.default_rng(0)
    labels = np.arange(20) % 2
    counts = build_counts([expit(rng.normal(0, 4, (6, 200))).astype(np.float32) for _ in labels], SearchSettings())
    abundances = counts.compute_abundances(counts.phenotypes)
    adjusted_values = []
    unadjusted_values = []
    for seed in range(100):
        design = build_unpaired_design(rng.permutation(labels))
        strengths = abs(design.compute_correlations(abundances))
        adjusted_values += compute_adjusted_p_values(counts, design, strengths.max(axis=0), 99, seed).tolist()
        unadjusted_values.append(stats.pearsonr(abundances[strengths.argmax()], design.labels).pvalue)
    assert np.mean(np.array(unadjusted_values) <= 0.05) > 0.9
    assert stats.kstest(adjusted_values, "uniform").pvalue > 0.01


def test_pruning_drops_true_marker_with_small_correlation_gain():
    quadrant_counts = np.random.default_rng(0).integers([100, 200, 200, 0], [110, 240, 400, 1], (30, 4))
    quadrant_counts[1::2, 0] += 200
    quadrant_counts[:, 3] = 2000 - quadrant_counts.sum(axis=1)
    assert search_two_markers(quadrant_counts, pruning=1)[0] == "A+ B+"
    names = search_two_markers(quadrant_counts)
    assert names[0] == "A+"
    assert not {"A+ B+", "A-"} & set(names)


def test_phenotype_below_detection_limit_is_excluded():
    quadrant_counts = np.random.default_rng(0).integers([1, 300, 300, 800], [3, 600, 600, 1200], (30, 4))
    quadrant_counts[1::2, 0] += 20
    assert search_two_markers(quadrant_counts, detection_cells=5)[0] == "A+ B+"
    assert "A+ B+" not in search_two_markers(quadrant_counts)
