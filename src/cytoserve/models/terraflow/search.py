"""Selection of a few cell types from all detectable phenotypes: local optima, pruning, grouping and FDR control.

A phenotype's strength is the absolute correlation |r| of its abundance with a contrast.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from cytoserve.data.arrays import Floats, Integers, Mask
from cytoserve.models.terraflow.design import Design
from cytoserve.models.terraflow.lattice import Lattice
from cytoserve.models.terraflow.phenotype_counts import PhenotypeCounts
from cytoserve.models.terraflow.settings import SearchSettings

MAX_GROUPED_PHENOTYPES = 500
BLOCK_PHENOTYPES = 1 << 16
BLOCK_CORRELATIONS = 1 << 18
CORRELATION_TOLERANCE = 1e-5
"""Correlations that differ by less are treated as equal."""


@dataclass(frozen=True)
class CellType:
    """A group of phenotypes that select largely the same cells.

    Attributes:
        gates: Phenotype indices, by descending strength. The first represents the group.
        contrast: An index into `Design.contrasts`.
        strength: The strength of the first gate.
        rank: The position by strength among the cell types of the same contrast, from 0.
    """

    gates: Integers
    contrast: int
    strength: float
    rank: int


@dataclass(frozen=True)
class Selection:
    """The cell types that pass FDR control or, if `passes_fdr` is False, the strongest ones."""

    cell_types: list[CellType]
    passes_fdr: bool

    @property
    def phenotypes(self) -> Integers:
        """The representative phenotype of each cell type."""
        return np.array([cell_type.gates[0] for cell_type in self.cell_types])


def select_cell_types(
    counts: PhenotypeCounts, design: Design, compute_memberships: Callable[[Integers], Floats], settings: SearchSettings
) -> Selection:
    """Select up to `settings.phenotypes` cell types.

    Args:
        counts: The phenotypes to search, and their abundances.
        design: The contrasts.
        compute_memberships: Maps phenotype indices to [phenotypes, cells], for a fixed subsample of the cohort.
        settings: The variant's settings.
    """
    lattice = counts.lattice
    all_strengths = np.concatenate(
        [np.abs(design.compute_correlations(abundances)) for _, abundances in counts.iterate_blocks()]
    )
    cutoff = design.compute_fdr_cutoff(all_strengths, settings.fdr)
    cell_types = []
    for contrast, contrast_strengths in enumerate(all_strengths.T):
        strengths = np.full(lattice.size, np.nan, np.float32)
        strengths[counts.phenotypes] = contrast_strengths
        pruned_phenotypes = prune_phenotypes(
            lattice, find_local_optima(lattice, strengths), strengths, settings.pruning
        )
        candidates = _drop_complements(lattice, np.unique(pruned_phenotypes))
        candidates = candidates[np.argsort(-strengths[candidates], kind="stable")[:MAX_GROUPED_PHENOTYPES]]
        is_enriched = design.compute_correlations(counts.compute_abundances(candidates))[:, contrast] > 0
        groups = group_overlapping_gates(compute_memberships(candidates), is_enriched, settings.overlap)
        for rank, group in enumerate(groups):
            gates = candidates[group]
            cell_types.append(CellType(gates, contrast, float(strengths[gates[0]]), rank))
    significant_types = [cell_type for cell_type in cell_types if cell_type.strength >= cutoff]
    # Sorting by rank interleaves the contrasts, so that one easily separated class cannot fill the selection.
    selected_types: dict[int, CellType] = {}
    for cell_type in sorted(
        significant_types or cell_types, key=lambda cell_type: (cell_type.rank, -cell_type.strength)
    ):
        selected_types.setdefault(int(cell_type.gates[0]), cell_type)
    return Selection(list(selected_types.values())[: settings.phenotypes], passes_fdr=bool(significant_types))


def find_local_optima(lattice: Lattice, strengths: Floats) -> Integers:
    """Return the phenotypes that are stronger than all their parents and at least as strong as all their children.

    `strengths` is [lattice.size], with NaN for the phenotypes that are excluded from the search.
    """
    is_optimum = ~np.isnan(strengths)
    phenotypes = np.flatnonzero(is_optimum)
    for start in range(0, len(phenotypes), BLOCK_PHENOTYPES):
        children = phenotypes[start : start + BLOCK_PHENOTYPES]
        parents = lattice.get_parents(children)
        gains = strengths[children] - strengths[parents]
        is_optimum[parents[gains > 0]] = False
        is_optimum[children[((gains <= 0) & (parents != children)).any(axis=0)]] = False
    return np.flatnonzero(is_optimum)


def prune_phenotypes(lattice: Lattice, optima: Integers, strengths: Floats, min_fraction: float) -> Integers:
    """Replace each of `optima` by its strongest parent, repeatedly, while `min_fraction` of its strength remains."""
    min_strengths = min_fraction * strengths[optima]
    phenotypes = optima
    for _ in range(lattice.depth - 1):
        parents = lattice.get_parents(phenotypes)
        is_eligible = (strengths[parents] >= min_strengths) & (parents != phenotypes)
        best_positions = np.where(is_eligible, strengths[parents], -1).argmax(axis=0)
        phenotypes = np.where(is_eligible.any(axis=0), parents[best_positions, np.arange(len(optima))], phenotypes)
    return phenotypes


def _drop_complements(lattice: Lattice, phenotypes: Integers) -> Integers:
    """Remove a one-marker phenotype such as CD4- if its complement CD4+ is present, since they are redundant."""
    single_markers = phenotypes[lattice.get_lengths(phenotypes) == 1]
    return np.setdiff1d(phenotypes, single_markers[single_markers % 2 == 0] + 1)


def group_overlapping_gates(memberships: Floats, is_enriched: Mask, min_overlap: float) -> list[Integers]:
    """Cluster gates by average linkage on the Tanimoto index, which equals the Jaccard index for Boolean gates.

        T(a, b) = a · b / (|a|² + |b|² - a · b)

    Args:
        memberships: [gates, cells].
        is_enriched: [gates], whether the correlation is positive. Gates of opposite sign are never grouped.
        min_overlap: The mean T at which two groups merge.

    Returns:
        The ascending row indices of each group, with groups ordered by their first row.
    """
    if len(memberships) == 1:
        return [np.zeros(1, int)]
    intersections = memberships @ memberships.T
    unions = np.add.outer(intersections.diagonal(), intersections.diagonal()) - intersections
    distances = np.maximum(1 - intersections / np.maximum(unions, 1e-12), 0)
    distances = np.where(is_enriched[:, None] == is_enriched, distances, len(is_enriched) ** 2)
    groups = fcluster(linkage(squareform(distances, checks=False), "average"), 1 - min_overlap, "distance")
    return [np.flatnonzero(groups == group) for group in dict.fromkeys(groups)]


def compute_adjusted_p_values(
    counts: PhenotypeCounts, design: Design, strengths: Floats, permutation_count: int, seed: int
) -> Floats:
    """Return a family-wise p-value for each of `strengths`, by the maximum statistic of Westfall and Young.

        p = (1 + #{b: max |r_b| ≥ strength}) / (1 + permutation_count)

    The maximum is over all phenotypes and contrasts under permutation b. The filters that precede the search do not
    use the labels, so p is valid however a phenotype was selected.
    """
    rng = np.random.default_rng(seed)
    targets: Floats = np.concatenate([design.permute_targets(rng) for _ in range(permutation_count)], axis=1)
    max_strengths = np.zeros(targets.shape[1], np.float32)
    block_size = max(1, BLOCK_CORRELATIONS // targets.shape[1])
    for _, abundances in counts.iterate_blocks():
        normalised_abundances = design.normalise_abundances(abundances)
        for start in range(0, len(normalised_abundances), block_size):
            correlations = normalised_abundances[start : start + block_size] @ targets
            np.maximum(max_strengths, np.abs(correlations, out=correlations).max(axis=0), out=max_strengths)
    null_maxima = max_strengths.reshape(permutation_count, -1).max(axis=1)
    exceedance_counts = (null_maxima >= strengths[:, None] - CORRELATION_TOLERANCE).sum(axis=1)
    p_values: Floats = (1 + exceedance_counts) / (1 + permutation_count)
    return p_values
