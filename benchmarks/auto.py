"""`auto` on simulated cohorts, beside the family that suits each: `python -m benchmarks.auto [STUDY...]`."""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.measuring import print_header, print_row
from cytoserve.data.arrays import Floats
from cytoserve.data.io.fcs.writer import write_fcs
from cytoserve.evaluation.metrics import summarise
from cytoserve.models.variants import VARIANTS, VisitMode
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions, TrainingOptions
from cytoserve.training.pipeline import cross_validate
from tests.support.cohorts import channels_of, write_table

MARKERS, SUBJECTS, CELLS = 10, 40, 2000
LINEAGES = np.random.default_rng(0).random((6, MARKERS)) < 0.4


def background(rng: np.random.Generator) -> Floats:
    """Which markers each cell has, in a donor with its own mix of six lineages."""
    return LINEAGES[rng.choice(len(LINEAGES), CELLS, p=rng.dirichlet(np.full(len(LINEAGES), 8)))].astype(float)


def rare(rng: np.random.Generator, label: int) -> list[Floats]:
    """0.3% to 1% of the cells have the markers of two lineages at once."""
    cells = background(rng)
    cells[: round(label * CELLS * rng.uniform(0.003, 0.01))] = LINEAGES[0] | LINEAGES[1]
    return [cells]


def combination(rng: np.random.Generator, label: int) -> list[Floats]:
    """Every marker and every pair is alike in both classes. Only the first three together differ."""
    cells = (rng.random((CELLS, MARKERS)) < 0.5).astype(float)
    tied = rng.random(CELLS) < label * rng.uniform(0.1, 0.25)
    cells[tied, 2] = cells[tied, 0] == cells[tied, 1]
    return [cells]


def change(rng: np.random.Generator, label: int) -> list[Floats]:
    """Two markers grow more often positive together between the visits, or less, from a level that varies widely."""
    level, visits = rng.uniform(0.15, 0.85), []
    for step in (-0.05, 0.05) if label else (0.05, -0.05):
        cells = (rng.random((CELLS, MARKERS)) < 0.5).astype(float)
        cells[:, 1] = np.where(rng.random(CELLS) < level + step, cells[:, 0], 1 - cells[:, 0])
        visits.append(cells)
    return visits


def nothing(rng: np.random.Generator, label: int) -> list[Floats]:
    return [background(rng)]


Simulation = Callable[[np.random.Generator, int], list[Floats]]
STUDIES = {
    "rare": (rare, ["cellcnn", "csnn-class"]),
    "combination": (combination, ["terraflow"]),
    "change": (change, ["cytogpnet"]),
}


def auc_of(simulate: Simulation, seed: int, name: str, options: TrainingOptions) -> float:
    rng, rows = np.random.default_rng(seed), [["file", "subject", "label", "visit"]]
    channels = channels_of([f"CD{number}" for number in range(1, MARKERS + 1)])
    with tempfile.TemporaryDirectory() as folder:
        for subject in range(SUBJECTS):
            for visit, cells in enumerate(simulate(rng, subject % 2)):
                values = 0.7 + 3.3 * cells + rng.normal(0, 0.1, MARKERS) + rng.normal(0, 0.4, cells.shape)
                content = write_fcs((150 * np.sinh(rng.permutation(values))).astype(np.float32), channels)
                Path(folder, f"{subject}-{visit}.fcs").write_bytes(content)
                rows.append([f"{subject}-{visit}.fcs", f"s{subject}", str(subject % 2), str(visit)])
        variant = VARIANTS[name]
        manifest = write_table(Path(folder, "manifest.csv"), rows)
        cohort = load_cohort(manifest, variant, CohortOptions(), VisitMode.LONGITUDINAL if simulate is change else None)
        return summarise(cross_validate(cohort, variant, variant.family.settings(), options), seed)["auc"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=[*STUDIES, "shuffled"])
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--jobs", type=int)
    given = parser.parse_args()
    options = TrainingOptions(jobs=given.jobs)
    print_header("Signal", "`auto`", "The family that suits", "`means-lr`")
    for study in (study for study in given.studies if study in STUDIES):
        simulate, suited = STUDIES[study]
        auc = {name: f"{auc_of(simulate, given.seed, name, options):.2f}" for name in ("auto", *suited, "means-lr")}
        print_row(study, auc["auto"], "; ".join(f"{auc[name]}, `{name}`" for name in suited), auc["means-lr"])
    if "shuffled" in given.studies:
        aucs = [auc_of(nothing, given.seed + run, "auto", replace(options, folds=2)) for run in range(16)]
        error = np.std(aucs, ddof=1) / np.sqrt(len(aucs))
        print(f"\nWith no signal, over {len(aucs)} cohorts: {np.mean(aucs):.3f}, standard error {error:.3f}")


if __name__ == "__main__":
    main()
