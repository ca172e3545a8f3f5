"""A weighted subsample of a sample's cells, for computations that are too slow to run on all of them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cytoserve.data.arrays import Array, Floats, Integers

CHUNK_CELLS = 1 << 17


@dataclass(frozen=True)
class Subsample:
    """Network inputs of shape [inputs, cells], and the number of the sample's cells that each represents."""

    cells: Array
    weights: Floats


def draw_rows(
    scores: Floats, hashes: NDArray[np.uint32], scored_count: int, mean_magnitude: float, size: int
) -> tuple[Integers, Floats]:
    """Draw about `size` rows by Poisson sampling, and return them with their Horvitz-Thompson weights.

        p_i = size / (2 n) * (1 + |score_i| / mean |score|)

    Half of the rows are drawn in proportion to their scores, so a rare population is always represented. A cell's hash
    is its random variate, so the draw does not depend on the order of the cells.

    Args:
        scores: [events], NaN where an event was not scored.
        hashes: [events] hashes of the measured values.
        scored_count: n, the number of scored events.
        mean_magnitude: The mean of their absolute scores.
        size: The expected number of rows.
    """
    if scored_count <= size:
        scored_rows = np.flatnonzero(~np.isnan(scores))
        return scored_rows, np.ones(len(scored_rows), np.float32)
    uniform_probability = size / (2 * scored_count)
    probability_per_score = uniform_probability / max(mean_magnitude, 1e-6)
    row_chunks, probability_chunks = [], []
    for start in range(0, len(scores), CHUNK_CELLS):
        probabilities = np.abs(scores[start : start + CHUNK_CELLS])
        probabilities *= probability_per_score
        probabilities += uniform_probability
        drawn_indices = np.flatnonzero(hashes[start : start + CHUNK_CELLS].astype(np.float32) < probabilities * 2.0**32)
        row_chunks.append(start + drawn_indices)
        probability_chunks.append(probabilities[drawn_indices])
    rows = np.concatenate(row_chunks)
    if size // 4 <= len(rows) <= 4 * size:
        return rows, 1 / np.minimum(np.concatenate(probability_chunks), 1)
    # Identical cells have one hash, so all or none of them were drawn. Use one row per hash, most frequent first.
    scored_rows = np.flatnonzero(~np.isnan(scores))
    _, first_indices, counts = np.unique(hashes[scored_rows], return_index=True, return_counts=True)
    top_indices = np.argsort(-counts, kind="stable")[:size]
    return scored_rows[first_indices[top_indices]], counts[top_indices].astype(np.float32)
