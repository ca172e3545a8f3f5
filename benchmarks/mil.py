"""Studies of hierarchical attention: `python -m benchmarks.mil [equal-cells] [speed] [shuffled] [memory]`."""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scipy.sparse
import torch

from benchmarks.cohorts import load_public_cohort
from benchmarks.measuring import print_machine, time_training
from cytoserve.evaluation.metrics import compute_metrics
from cytoserve.evaluation.robustness import map_samples, subsample_events
from cytoserve.models.variants import VARIANTS
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions, TrainingOptions
from cytoserve.training.cross_validation import cross_validate
from cytoserve.training.fit import fit_models
from cytoserve.training.settings import create_settings, read_recipe
from cytoserve.training.training_data import create_training_set
from tests.support.cohorts import write_typed_cohort
from tests.support.environment import use_temporary_registry

MIL_HA = VARIANTS["mil-ha"]
RECIPE_PATH = Path(__file__).parents[1] / "models" / "mil" / "mil-ha.paper.yaml"


def evaluate_equal_cell_counts() -> None:
    cohort = load_public_cohort("covid-scrna", MIL_HA)
    rng = np.random.default_rng(0)
    min_cell_count = min(len(labelled_case.case.samples[0].sample) for labelled_case in cohort.cases)
    cohort = map_samples(cohort, lambda case_sample: subsample_events(case_sample.sample, min_cell_count, rng))
    for variant in (MIL_HA, VARIANTS["mil-cta"], VARIANTS["mil-cell"], VARIANTS["mil-mean"]):
        auc = compute_metrics(cross_validate(cohort, variant, variant.family.settings(), TrainingOptions()), seed=0)[
            "auc"
        ]
        print(f"{variant.name} on covid-scrna with {min_cell_count} cells in every sample: AUC {auc:.3f}")


def benchmark_fit_time() -> None:
    """Time a single-threaded fit with published and default settings at equal width, and print 2-fold AUCs."""
    cohort = load_public_cohort("covid-scrna", MIL_HA)
    options = TrainingOptions(folds=2)
    published_settings = create_settings(MIL_HA, read_recipe(RECIPE_PATH))
    training_set, _ = create_training_set(cohort, np.arange(len(cohort.cases)), cohort.tubes[0], [], options)
    torch.set_num_threads(1)
    seconds = []
    for name, settings in {
        "published": published_settings,
        "cytoserve": MIL_HA.family.settings(hidden=published_settings.hidden),
    }.items():
        start_time = time.process_time()
        MIL_HA.family.fit(replace(training_set, final=False), settings)
        seconds.append(time.process_time() - start_time)
        auc = compute_metrics(cross_validate(cohort, MIL_HA, settings, options), seed=0)["auc"]
        print(f"{name}: {seconds[-1]:.1f} CPU seconds on {len(training_set.cells):,} cells, AUC {auc:.3f}")
    print(f"{seconds[0] / seconds[1]:.1f} times faster")


def measure_false_discovery_rate(run_count: int = 40) -> None:
    """Print how many null cohorts have a reported cell type. Under the null, that fraction equals the FDR."""
    false_discovery_count = 0
    settings = MIL_HA.family.settings(steps=1)  # The permutation test fits separate models.
    for seed in range(run_count):
        with tempfile.TemporaryDirectory() as directory:
            manifest_path = write_typed_cohort(
                Path(directory), [0, 0], seed, subject_count=24, get_cell_count=lambda _: 200, feature_count=10
            )
            cohort = load_cohort(manifest_path, MIL_HA, CohortOptions())
            (model,) = fit_models(cohort, [np.arange(24)], MIL_HA, settings, TrainingOptions(seed=seed, jobs=1))
        false_discovery_count += bool(model.fits[0].findings["facts"]["critical_cell_types"])
    print(f"With no signal, a type was reported in {false_discovery_count} of {run_count} cohorts")


def write_large_cohort(path: Path, sample_count: int = 50, cell_count: int = 20_000, gene_count: int = 2000) -> None:
    """Write sparse counts with one nonzero per 10 genes. In odd samples, type 0 overexpresses the first 100 genes."""
    rng = np.random.default_rng(0)
    nonzeros_per_cell = gene_count // 10
    row_count = sample_count * cell_count
    type_indices = rng.integers(8, size=row_count)
    sample_indices = np.arange(row_count) // cell_count
    indices = np.arange(0, gene_count, 10, np.int32) + rng.integers(
        10, size=(row_count, nonzeros_per_cell), dtype=np.int8
    )
    counts = rng.integers(1, 5, (row_count, nonzeros_per_cell), np.int8).astype(np.float32)
    counts[(type_indices == 0) & (sample_indices % 2 == 1), :10] *= 3
    row_pointers = np.arange(row_count + 1, dtype=np.int32) * nonzeros_per_cell
    columns = {
        "sample": sample_indices,
        "donor": sample_indices,
        "label": sample_indices % 2,
        "cell_type": type_indices,
    }
    obs = pd.DataFrame(
        {name: pd.Categorical(values) for name, values in columns.items()}, np.arange(row_count).astype(str)
    )
    matrix = scipy.sparse.csr_matrix((counts.ravel(), indices.ravel(), row_pointers), (row_count, gene_count))
    anndata.AnnData(matrix, obs, pd.DataFrame(index=[f"G{gene}" for gene in range(gene_count)])).write_h5ad(path)


def benchmark_memory() -> None:
    with use_temporary_registry() as directory:
        write_large_cohort(directory / "million.h5ad")
        time_training("mil-ha", "1,000,000 cells by 2,000 genes", directory / "million.h5ad")


if __name__ == "__main__":
    print_machine()
    studies = {
        "equal-cells": evaluate_equal_cell_counts,
        "speed": benchmark_fit_time,
        "shuffled": measure_false_discovery_rate,
        "memory": benchmark_memory,
    }
    for study in sys.argv[1:] or studies:
        studies[study]()
