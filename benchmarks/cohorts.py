"""Accuracy of each variant on the public cohorts, with identical folds: `python -m benchmarks.cohorts [VARIANT...]`.

Each value is the pooled held-out AUC, averaged over the repeats. A dash marks a cohort that the variant rejects.
"""

import argparse
import sys
import tempfile
import time
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.measuring import get_data_directory, print_header, print_machine, print_row
from cytoserve.data.arrays import Floats
from cytoserve.data.io.marker_list import read_marker_file
from cytoserve.errors import InputError
from cytoserve.evaluation.metrics import bootstrap_metrics
from cytoserve.models.variants import VARIANTS, Variant, find_variant
from cytoserve.training.cohort.loading import Cohort, load_cohort
from cytoserve.training.cohort.options import CohortOptions, TrainingOptions
from cytoserve.training.cross_validation import cross_validate
from cytoserve.training.folds import create_folds
from cytoserve.training.out_of_fold import Predictions

HARD_COHORTS = ["ball-relapse", "melanoma-pd1", "melanoma-scrna", "covid-scrna:age_group"]
SEPARABLE_COHORTS = ["covid-scrna", "bcrxl-paired", "aml-marrow"]


def load_public_cohort(name: str, variant: Variant) -> Cohort:
    """Load the cohort in `CYTOSERVE_DATA/<name>`. The suffix `:COLUMN` in `name` selects another label column."""
    name, _, label_column = name.partition(":")
    directory = get_data_directory() / name
    markers = read_marker_file(directory / "markers.txt") if (directory / "markers.txt").exists() else None
    source = next(directory.glob("*.h5ad"), directory / "manifest.csv")
    # Ignore visits, so that all variants score one case per sample. Visit names in covid-scrna reveal the label.
    columns = {"visit": "none"} | ({"label": label_column} if label_column else {})
    return load_cohort(source, variant, CohortOptions(markers=markers, columns=columns))


def get_held_out_predictions(
    name: str, variant: Variant, repeat: int, job_count: int | None, cache_directory: Path
) -> Predictions:
    """Return the predictions of one cross-validation repeat, computing them unless `cache_directory` has them."""
    path = cache_directory / f"{name.replace(':', '-')}.{variant.name}.{repeat}.npz"
    if not path.exists():
        start_time = time.process_time()
        options = TrainingOptions(repeats=repeat + 1, jobs=job_count)
        cohort = load_public_cohort(name, variant)
        folds = [replace(fold, repeat=0) for fold in create_folds(cohort, options) if fold.repeat == repeat]
        predictions = cross_validate(cohort, variant, variant.family.settings(), options, folds)
        np.savez(path, **{key: array for key, array in vars(predictions).items() if "burdens" not in key})
        print(f"{path.stem}: {time.process_time() - start_time:.0f} CPU s in this process", file=sys.stderr)
    return Predictions(**np.load(path), burdens=None, true_burdens=None)


def bootstrap_aucs(
    name: str, variant: Variant, repeat_count: int, job_count: int | None, cache_directory: Path
) -> Floats | None:
    """Return AUCs, [repeats, 1 + resamples], or None if the cohort is rejected. All variants use the same resamples."""
    seed = zlib.crc32(name.encode())
    try:
        return np.array(
            [
                bootstrap_metrics(get_held_out_predictions(name, variant, repeat, job_count, cache_directory), seed)[
                    "auc"
                ]
                for repeat in range(repeat_count)
            ]
        )
    except InputError as error:
        print(f"{variant.name} on {name}: {error.code}", file=sys.stderr)
        return None


def print_table(
    variants: list[Variant], cohort_names: list[str], repeat_count: int, job_count: int | None, cache_directory: Path
) -> None:
    has_hard_cohorts = set(HARD_COHORTS) <= set(cohort_names)
    summary_headings = ["Mean of the hard four", "Difference from `auto` (95% interval)"] if has_hard_cohorts else []
    print_header("Variant", *cohort_names, *summary_headings)
    mean_aucs = {}
    for variant in sorted(variants, key=lambda variant: variant.name != "auto"):
        aucs_by_repeat = {
            name: bootstrap_aucs(name, variant, repeat_count if name in HARD_COHORTS else 1, job_count, cache_directory)
            for name in cohort_names
        }
        aucs = {
            name: repeat_aucs.mean(axis=0) for name, repeat_aucs in aucs_by_repeat.items() if repeat_aucs is not None
        }
        row = [f"{aucs[name][0]:.2f}" if name in aucs else "-" for name in cohort_names]
        if has_hard_cohorts and aucs.keys() >= set(HARD_COHORTS):
            mean_aucs[variant.name] = mean = np.mean([aucs[name] for name in HARD_COHORTS], axis=0)
            auc_difference = mean - mean_aucs.get("auto", mean)
            low, high = np.nanquantile(auc_difference[1:], [0.025, 0.975])
            row += [
                f"{mean[0]:.3f}",
                f"{auc_difference[0]:+.3f} ({low:+.3f} to {high:+.3f})" if auc_difference.any() else "",
            ]
        print_row(f"`{variant.name}`", *row, *[""] * (len(cohort_names) + len(summary_headings) - len(row)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", type=find_variant, default=list(VARIANTS.values()))
    parser.add_argument(
        "--cohorts", nargs="+", default=HARD_COHORTS + SEPARABLE_COHORTS, help="directories in CYTOSERVE_DATA"
    )
    parser.add_argument("--repeats", type=int, default=3, help="repeats for the hard cohorts; the others have 1")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--keep", type=Path, help="a directory that caches predictions, to resume a run")
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as temporary_directory:
        (cache_directory := arguments.keep or Path(temporary_directory)).mkdir(parents=True, exist_ok=True)
        print_table(arguments.variants, arguments.cohorts, arguments.repeats, arguments.jobs, cache_directory)


if __name__ == "__main__":
    main()
