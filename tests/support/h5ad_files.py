"""Small simulated gene expression cohorts with a known ground truth."""

import warnings

import anndata
import numpy as np
import pandas as pd
import scipy.sparse

GENES = [f"G{index}" for index in range(60)]
SIGNAL_GENES = GENES[:3]
"""The genes that blasts overexpress."""


def make_anndata(values, genes=None, obs=None, **fields):
    """Return an AnnData of `values`, [cells, genes]. `fields` are passed to its constructor."""
    genes = GENES[: values.shape[1]] if genes is None else genes
    obs = pd.DataFrame(obs, index=range(values.shape[0])).rename(index=str)
    with warnings.catch_warnings(action="ignore"):  # Some tests use duplicate gene names.
        return anndata.AnnData(values, obs, pd.DataFrame(index=genes), **fields)


def simulate_counts(sample_count=8, cell_count=60):
    """Return an AnnData of all samples' shuffled cells. In odd samples, half of them overexpress `SIGNAL_GENES`."""
    rng = np.random.default_rng(0)
    sample_indices = rng.permutation(np.repeat(np.arange(sample_count), cell_count))
    row_count = len(sample_indices)
    is_blast = (sample_indices % 2 == 1) & (rng.random(row_count) < 0.5)
    rates = np.tile(rng.uniform(0.5, 3, len(GENES)), (row_count, 1))
    rates[is_blast, : len(SIGNAL_GENES)] = 25
    counts = rng.poisson(rates * rng.uniform(0.5, 2, (row_count, 1))).astype(np.float32)
    obs = {
        "sample_id": [f"run/{index}" for index in sample_indices],
        "donor": [f"D{index}" for index in sample_indices],
        "condition": np.where(sample_indices % 2, "disease", "healthy"),
        "cell_type": np.where(is_blast, "blast", "T"),
        "batch": rng.integers(2, size=row_count),
        "age": sample_indices + 40.5,
    }
    return make_anndata(scipy.sparse.csr_matrix(counts), obs=obs)


def save_h5ad(annotated_data, path, **options):
    """Call `annotated_data.write_h5ad(path, **options)`, and return `path`."""
    annotated_data.write_h5ad(path, **options)
    return path
