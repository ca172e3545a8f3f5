"""Selection of the dot plots that a report shows initially. An axis index is an index into `marker_names`."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain, combinations

import numpy as np
from numpy.typing import NDArray

from cytoserve.data.arrays import Floats, Mask
from cytoserve.data.channel_names import make_name_key

MAX_PLOTS = 6
MAX_CANDIDATE_AXES = 10
MIN_MARKED_CELLS = 10
SIDE_SCATTER_KEYS = ("ssca", "ssc", "ssint", "ssch")
FORWARD_SCATTER_KEYS = ("fsca", "fsc", "fsint", "fsch")
_SCATTER_PATTERN = re.compile(r"[fs]sc?([ahw]|int|peak|tof)?")


def find_overview_pair(marker_names: Sequence[str]) -> tuple[int, int] | None:
    """Return the axis indices of the conventional first plot: CD45, or else forward scatter, against side scatter."""
    keys = [make_name_key(name) for name in marker_names]
    x_axis = next((keys.index(key) for key in ("cd45", *FORWARD_SCATTER_KEYS) if key in keys), None)
    y_axis = next((keys.index(key) for key in SIDE_SCATTER_KEYS if key in keys), None)
    return None if x_axis is None or y_axis is None else (x_axis, y_axis)


def select_axis_pairs(
    marker_names: Sequence[str],
    axis_bins: Sequence[NDArray[np.uint8]],
    *,
    ranked_axes: Sequence[int],
    marked_mask: Mask,
    weights: Floats,
    overview_pair: tuple[int, int] | None,
) -> list[tuple[int, int]]:
    """Return up to `MAX_PLOTS` pairs of axes, on which the marked cells overlap the unmarked cells least.

    The overlap is the unnormalised Bhattacharyya coefficient `sum_b sqrt(marked_b * unmarked_b)` of the weighted counts
    on a 16 x 16 grid. With fewer than `MIN_MARKED_CELLS` marked cells, the pairs follow the order of `ranked_axes`.

    Args:
        marker_names: The name of each marker axis.
        axis_bins: For each axis, [cells] of bins from 0 to 255.
        ranked_axes: Axis indices in descending order of importance.
        marked_mask: [cells], True where the score exceeds the threshold.
        weights: [cells], the number of cells that each plotted cell represents.
        overview_pair: A pair to put first, or None.
    """

    def compute_overlap(pair: Sequence[int]) -> float:
        grid_indices = (axis_bins[pair[0]] >> 4).astype(np.intp) * 16 + (axis_bins[pair[1]] >> 4)
        unmarked_counts, marked_counts = np.bincount(grid_indices + 256 * marked_mask, weights, 512).reshape(2, -1)
        return float(np.sqrt(unmarked_counts * marked_counts).sum())

    # The overview plot shows scatter. More scatter plots would displace the stains that define a phenotype.
    stain_axes = [axis for axis in ranked_axes if not _SCATTER_PATTERN.fullmatch(make_name_key(marker_names[axis]))]
    candidate_axes = stain_axes if overview_pair and len(stain_axes) > 1 else list(ranked_axes)
    if MIN_MARKED_CELLS <= marked_mask.sum() < len(marked_mask):
        axes_by_overlap = sorted(candidate_axes, key=lambda axis: compute_overlap([axis, axis]))
        candidate_axes = list(dict.fromkeys([*candidate_axes[: MAX_CANDIDATE_AXES // 2], *axes_by_overlap]))
        candidate_pairs = sorted(combinations(candidate_axes[:MAX_CANDIDATE_AXES], 2), key=compute_overlap)
    else:
        candidate_pairs = list(combinations(candidate_axes[:MAX_CANDIDATE_AXES], 2))
    selected_pairs = [overview_pair] if overview_pair else []
    # Select each marker once before selecting any marker again.
    for max_use_count in range(1, MAX_PLOTS + 1):
        for pair in candidate_pairs:
            use_counts = Counter(chain.from_iterable(selected_pairs))
            if max(use_counts[axis] for axis in pair) < max_use_count and set(pair) not in map(set, selected_pairs):
                selected_pairs.append(pair)
    return selected_pairs[:MAX_PLOTS]
