"""Selects highly variable genes, from the training cells only."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cytoserve.data.arrays import Floats
from cytoserve.data.channels import Marker, match_markers
from cytoserve.data.sample import Sample
from cytoserve.errors import InputError
from cytoserve.preprocessing.expression import COUNTS_PER_CELL, Expression, iterate_row_blocks

MIN_EXPRESSING_CELLS = 5
TOTAL_PROBE_CELLS = 100_000
MIN_CELLS_PER_SAMPLE = 200
MAX_MEAN_BINS = 20
MIN_GENES_PER_BIN = 20


def select_variable_genes(
    expression: Expression, genes: Sequence[Marker], samples: Sequence[Sample], gene_count: int
) -> tuple[Expression, list[Marker]]:
    """Select the genes with the highest normalised dispersion among those in at least `MIN_EXPRESSING_CELLS` cells.

    Args:
        expression: If it has raw counts, they are normalised and log-transformed first.
        genes: The genes that every sample has.
        samples: The training samples, on the matrix of `expression`.
        gene_count: The maximum number of genes to select.

    Returns:
        `expression` with its `count_fractions` set, and the selected genes in the order of `genes`.
    """
    expressing_counts, raw_totals, sums, squared_sums = np.zeros((4, len(genes)))
    cell_count = 0
    columns_by_list_id: dict[int, list[int]] = {}  # The samples of one file have the same channel list object.
    for sample in samples:
        if id(sample.channels) not in columns_by_list_id:
            columns_by_list_id[id(sample.channels)] = match_markers(genes, sample.channels)
        rows = sample.get_spaced_rows(max(MIN_CELLS_PER_SAMPLE, TOTAL_PROBE_CELLS // len(samples)))
        for block in iterate_row_blocks(sample, rows, columns_by_list_id[id(sample.channels)]):
            block = block.astype(np.float64)
            expressing_counts += (block != 0).sum(axis=0)
            raw_totals += block.sum(axis=0)
            if expression.counts:
                block = block * (COUNTS_PER_CELL / np.maximum(block.sum(axis=1), 1))[:, None]
                block = np.log1p(block) if isinstance(block, np.ndarray) else block.log1p()
            sums += block.sum(axis=0)
            squared_sums += (block * block).sum(axis=0)
        cell_count += len(rows)
    candidates = np.flatnonzero((expressing_counts >= MIN_EXPRESSING_CELLS) & np.isfinite(squared_sums))
    if len(candidates) == 0:
        raise InputError("no_markers", f"no gene is expressed in at least {MIN_EXPRESSING_CELLS} training cells.")
    means = sums[candidates] / cell_count
    scores = _normalise_dispersions(means, squared_sums[candidates] / cell_count - means**2)
    selected_indices = np.sort(candidates[np.argsort(-scores, kind="stable")[:gene_count]])
    if expression.counts:
        fractions = raw_totals / raw_totals.sum()
        count_fractions = {genes[index].name: float(f"{fractions[index]:.3g}") for index in candidates.tolist()}
        expression = replace(expression, count_fractions=count_fractions)
    return expression, [genes[index] for index in selected_indices]


def _normalise_dispersions(means: Floats, variances: Floats) -> Floats:
    """Return the z-score of each gene's `log(variance / |mean|)` within equal-count bins of the mean."""
    dispersions = np.log(np.maximum(variances, 1e-12) / np.maximum(np.abs(means), 1e-12))
    scores = np.zeros(len(means))
    bin_count = max(1, min(MAX_MEAN_BINS, len(means) // MIN_GENES_PER_BIN))
    for indices in np.array_split(np.argsort(means), bin_count):
        scores[indices] = (dispersions[indices] - dispersions[indices].mean()) / (dispersions[indices].std() + 1e-9)
    return scores
