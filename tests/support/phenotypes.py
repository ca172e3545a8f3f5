"""Simulated cohorts with a planted phenotype, and reference computations for TerraFlow."""

import csv
import dataclasses
from collections.abc import Iterator
from itertools import combinations, product
from pathlib import Path

import numpy as np
import torch

from cytoserve.data.arrays import Floats
from cytoserve.data.io.fcs.writer import write_fcs
from cytoserve.data.sample import Channel
from cytoserve.models.variants import Variant
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions, TrainingOptions
from cytoserve.training.training_data import create_training_set

MARKERS = ["CD4", "PD1", "CCR7", *(f"CD{number}" for number in range(101, 138))]
PLANTED_PHENOTYPE = "CD4+ PD1+ CCR7-"


def simulate_phenotype_cells(rng: np.random.Generator, cell_count: int, marker_count: int, planted: bool) -> Floats:
    """Return [cells, markers] intensities with independent binary markers, at subject-specific rates.

    With `planted`, the first three markers are each permuted among 30% of the cells to enrich `PLANTED_PHENOTYPE`.
    No marker's marginal distribution changes.
    """
    is_positive = rng.random((cell_count, marker_count)) < rng.uniform(0.2, 0.4, marker_count)
    if planted:
        is_positive[: cell_count * 3 // 10, :3].sort(axis=0)
    is_positive[:, 2] ^= True
    return (150 * np.sinh(rng.normal(np.where(is_positive, 4.5, 0.5), 0.2))).astype(np.float32)


def write_phenotype_cohort(
    directory: Path, subject_count: int, cell_count: int, marker_count: int, seed: int = 0
) -> Path:
    """Write a cohort whose odd-numbered subjects are enriched for `PLANTED_PHENOTYPE`, and return its manifest."""
    rng = np.random.default_rng(seed)
    channels = [Channel(f"FL{index}-A", MARKERS[index]) for index in range(marker_count)]
    rows = [["file", "subject", "label"]]
    for subject in range(subject_count):
        is_diseased = bool(subject % 2)
        events = simulate_phenotype_cells(rng, cell_count, marker_count, is_diseased)
        (directory / f"s{subject}.fcs").write_bytes(write_fcs(events, channels))
        rows.append([f"s{subject}.fcs", f"s{subject}", "disease" if is_diseased else "healthy"])
    manifest = directory / "manifest.csv"
    with manifest.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return manifest


def compute_naive_sums(positivity: Floats, depth: int) -> Iterator[tuple[tuple[int, ...], float]]:
    """Yield each phenotype's terms, as in `Lattice.get_terms`, and its summed membership, computed separately.

    Args:
        positivity: [markers, cells], from 0 to 1.
        depth: The maximum number of markers in a phenotype.
    """
    term_values = [row for marker_values in positivity for row in (marker_values, 1 - marker_values)]
    for length in range(1, depth + 1):
        for markers in combinations(range(len(positivity)), length):
            for terms in product(*((2 * marker, 2 * marker + 1) for marker in markers)):
                memberships = term_values[terms[0]]
                for term in terms[1:]:
                    memberships = memberships * term_values[term]
                yield terms, float(memberships.sum())


def count_false_findings(manifest: Path, variant: Variant, run_count: int, **overrides: int) -> tuple[int, int]:
    """Fit `variant` to `run_count` permutations of the labels.

    Returns:
        The number of fits in which a phenotype passed FDR control, and the number that reported a finding.
    """
    cohort = load_cohort(manifest, variant, CohortOptions())
    data, _ = create_training_set(cohort, np.arange(len(cohort.cases)), cohort.tubes[0], [], TrainingOptions())
    # Findings depend on neither the regression nor the marker elimination.
    settings = variant.family.settings(ridge_folds=2, elimination_folds=0, **overrides)
    rng = np.random.default_rng(0)
    fdr_pass_count = finding_count = 0
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for _ in range(run_count):
            permuted_data = dataclasses.replace(data, labels=torch.from_numpy(rng.permutation(cohort.labels)))
            summary_fields = variant.family.fit(permuted_data, settings).findings["facts"]
            fdr_pass_count += summary_fields["passes_fdr"]
            finding_count += bool(summary_fields["findings"])
    return fdr_pass_count, finding_count
