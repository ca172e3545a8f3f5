"""Density-dependent downsampling for dot plots. Only dense regions lose cells, so rare populations are retained."""

import numpy as np

from cytoserve.data.arrays import Floats, Integers, Mask

UNIFORM_FRACTION = 0.5
"""The fraction of the budget that is sampled uniformly, which preserves the shape of large populations."""


def downsample_cells(
    regions: Integers, marked_mask: Mask, scored_mask: Mask, max_cell_count: int
) -> tuple[Integers, Floats]:
    """Sample the scored cells with a fixed seed.

    Marked cells receive half of `max_cell_count`, plus any part that the unmarked cells do not use. All are retained
    if they fit in that budget.

    Args:
        regions: [events], the index of each event's grid region.
        marked_mask: [events], True where the score exceeds the threshold.
        scored_mask: [events], True for the events that have a score.
        max_cell_count: The upper limit of the expected number of sampled cells.

    Returns:
        The sampled row indices in ascending order, and their weights (inverse inclusion probabilities).
    """
    unmarked_mask = scored_mask & ~marked_mask
    unused_budget = max_cell_count - int(unmarked_mask.sum())
    marked_budget = min(int(marked_mask.sum()), max(max_cell_count // 2, unused_budget))
    probabilities = np.zeros(len(regions), np.float32)
    for group_mask, budget in ((marked_mask, marked_budget), (unmarked_mask, max_cell_count - marked_budget)):
        group_regions = regions[group_mask]
        probabilities[group_mask] = _compute_inclusion_probabilities(np.bincount(group_regions), budget)[group_regions]
    rows = np.flatnonzero(np.random.default_rng(0).random(len(regions), np.float32) < probabilities)
    return rows, 1 / probabilities[rows]


def _compute_inclusion_probabilities(region_counts: Integers, budget: int) -> Floats:
    """Return `p_r = min((u_r + q) / n_r, 1)` for each region `r` of `n_r` cells.

    `u_r = UNIFORM_FRACTION * budget * n_r / sum(n)` is the uniform allocation, and the quota `q` is the largest for
    which `sum_r p_r * n_r <= budget`.
    """
    if region_counts.sum() <= budget:
        return np.ones(len(region_counts))
    uniform_counts = region_counts * (UNIFORM_FRACTION * budget / region_counts.sum())
    remaining_counts = np.sort((region_counts - uniform_counts)[region_counts > 0])
    # The number of cells that a quota equal to each remaining count would select.
    selected_counts = np.cumsum(remaining_counts) + remaining_counts * np.arange(len(remaining_counts))[::-1]
    quota = np.interp((1 - UNIFORM_FRACTION) * budget, [0, *selected_counts], [0, *remaining_counts])
    probabilities: Floats = np.minimum((uniform_counts + quota) / np.maximum(region_counts, 1), 1)
    return probabilities
