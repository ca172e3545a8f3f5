"""The time of one fit on one core, including reading the cohort's files."""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.cluster import KMeans
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits

from benchmarks.measuring import print_header, print_row
from benchmarks.speed.reference.model import read_compensated
from benchmarks.speed.simulation import write_cohort
from benchmarks.speed.timing import Workload, measure_once, print_comparison, print_table_header
from cytoserve.models.variants import VARIANTS
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions, TrainingOptions
from cytoserve.training.fit import fit_models
from cytoserve.training.settings import create_settings, read_recipe

RECIPE_DIRECTORY = Path(__file__).parents[2] / "models"
SUBJECT_COUNT = 12
CELL_COUNT = 20_000
SMALL_CELL_COUNT = 250
"""Used for cytoGPNet, whose published settings take 8 optimiser steps per cell."""
SCALING_VARIANTS = ["csnn-class", "terraflow", "cytogpnet", "mil-ha", "auto"]


def fit_variant(manifest_path: Path, variant_name: str, recipe_path: Path | None = None) -> None:
    """Fit as in cross-validation: without the last subject, and without the explanations of a final model."""
    variant = VARIANTS[variant_name]
    cohort = load_cohort(manifest_path, variant, CohortOptions())
    settings = create_settings(variant, read_recipe(recipe_path) if recipe_path else {})
    list(fit_models(cohort, [np.arange(len(cohort.cases) - 1)], variant, settings, TrainingOptions(jobs=1)))


def read_cohort(manifest_path: Path) -> tuple[list[np.ndarray], pd.DataFrame]:
    table = pd.read_csv(manifest_path)[:-1]
    return [
        np.arcsinh(read_compensated((manifest_path.parent / file).read_bytes()) / 150) for file in table.file
    ], table


def fit_full_batch_csnn(manifest_path: Path, recipe_path: Path) -> None:
    """Fit with full batches at the published widths and step count, omitting the published kernel density estimates."""
    (samples, table) = read_cohort(manifest_path)
    settings = read_recipe(recipe_path)
    cells = torch.tensor(np.stack(samples)).float()
    burdens = torch.tensor(table.burden.values).float()
    widths = [cells.shape[2], *settings["hidden"], 1]
    layers = [layer for pair in pairwise(widths) for layer in (torch.nn.Linear(*pair), torch.nn.ReLU())]
    network = torch.nn.Sequential(*layers[:-1], torch.nn.Sigmoid())
    optimiser = torch.optim.Adam(network.parameters(), settings["learning_rate"])
    for _ in range(settings["steps"]):
        optimiser.zero_grad()
        (network(cells).mean(dim=(1, 2)) - burdens).square().mean().backward()
        optimiser.step()


def fit_summary_classifier(manifest_path: Path, variant_name: str) -> None:
    samples, table = read_cohort(manifest_path)
    if variant_name == "proportions-lasso":
        kmeans = KMeans(20, n_init=1).fit(np.concatenate([cells[:2000] for cells in samples]))
        features = [np.bincount(kmeans.predict(cells), minlength=20) for cells in samples]
    elif variant_name == "quantiles-lr":
        features = [np.quantile(cells, [0.1, 0.5, 0.9, 0.99], axis=0).ravel() for cells in samples]
    else:
        features = [cells.mean(axis=0) for cells in samples]
    (RandomForestClassifier(300) if variant_name == "means-rf" else LogisticRegression()).fit(
        scale(features), table.label
    )


def get_published_fit(manifest_path: Path, variant_name: str) -> Callable[[], None] | None:
    if variant_name in ("csnn-class", "csnn-reg"):
        return partial(fit_full_batch_csnn, manifest_path, RECIPE_DIRECTORY / "csnn" / f"{variant_name}.paper-cll.yaml")
    if variant_name in ("mil-ha", "cytogpnet", "cytogpnet-ae"):
        return partial(
            fit_variant, manifest_path, variant_name, next(RECIPE_DIRECTORY.glob(f"*/{variant_name}.paper.yaml"))
        )
    if variant_name in ("means-lr", "means-rf", "quantiles-lr", "proportions-lasso"):
        return partial(fit_summary_classifier, manifest_path, variant_name)
    return None


def benchmark_training(variant_names: Sequence[str]) -> None:
    print_table_header(
        f"One fit on {SUBJECT_COUNT - 1} subjects by 16 markers, compared with the published method",
        ["Variant", "Cells each"],
    )
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
        manifest_paths = {
            count: write_cohort(Path(directory, str(count)), SUBJECT_COUNT, count)
            for count in (CELL_COUNT, SMALL_CELL_COUNT)
        }
        for variant_name in variant_names:
            cell_count = SMALL_CELL_COUNT if variant_name.startswith("cytogpnet") else CELL_COUNT
            fit_variant(manifest_paths[SMALL_CELL_COUNT], variant_name)  # Warm-up.
            reference = get_published_fit(manifest_paths[cell_count], variant_name)
            candidate = measure_once(Workload(partial(fit_variant, manifest_paths[cell_count], variant_name)))
            print_comparison(
                [f"`{variant_name}`", f"{cell_count:,}"], reference and measure_once(Workload(reference)), candidate
            )


def benchmark_scaling(variant_names: Sequence[str]) -> None:
    print("\n### One fit with ten times the subjects, and ten times the cells\n")
    shapes = {"20 subjects of 2,000 cells, s": (21, 2000), "200 subjects": (201, 2000), "20,000 cells": (21, 20_000)}
    print_header("Variant", *shapes)
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
        manifest_paths = [write_cohort(Path(directory, str(shape)), *shape) for shape in shapes.values()]
        for variant_name in (variant_name for variant_name in variant_names if variant_name in SCALING_VARIANTS):
            fit_variant(manifest_paths[0], variant_name)
            print_row(
                f"`{variant_name}`",
                *(
                    f"{measure_once(Workload(partial(fit_variant, manifest_path, variant_name))).seconds:.1f}"
                    for manifest_path in manifest_paths
                ),
            )
