"""Accuracy and CPU time of one fit: `python -m benchmarks.burden DIRECTORY [VARIANT [KEY=VALUE...]]`.

DIRECTORY is a spike-in cohort: `train.csv`, `test.csv`, their FCS files, and `truth/<name>.npy` with one boolean per
event.
"""

import csv
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score

from benchmarks.measuring import print_header, print_machine, print_row
from cytoserve.engine.predictor import Predictor
from cytoserve.models.variants import find_variant
from cytoserve.postprocessing.burden.estimation import POSITIVE_STATUSES
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions, TrainingOptions
from cytoserve.training.fit import fit_models
from cytoserve.training.settings import create_settings
from cytoserve.workflows.options import read_setting_overrides
from tests.support.models import create_predictor

BURDEN_LEVELS = np.array([0.0001, 0.0005, 0.001, 0.003, 0.01, 0.1])


def measure_test_samples(predictor: Predictor, directory: Path) -> pd.DataFrame:
    """Predict each file of `directory/test.csv`, and return one row of burden and per-cell accuracy for each."""
    records = []
    for row in csv.DictReader((directory / "test.csv").read_text().splitlines()):
        result = predictor.predict(directory / row["file"])
        true_burden = float(row["burden"])
        burden = result.burden
        record = row | {
            "true_burden": true_burden,
            "fraction": burden.fraction,
            "lod": burden.lod,
            "status": burden.status,
        }
        record["detected"] = burden.status in POSITIVE_STATUSES
        record["covered"] = burden.interval is not None and burden.interval[0] <= true_burden <= burden.interval[1]
        if true_burden:
            is_pathological = np.load(directory / "truth" / f"{Path(row['file']).stem}.npy")
            record["level"] = BURDEN_LEVELS[np.abs(np.log(BURDEN_LEVELS / true_burden)).argmin()]
            record["fold_error"] = max(burden.fraction / true_burden, true_burden / max(burden.fraction, 1e-9))
            record["upper_limit_ratio"] = burden.interval and burden.interval[1] / true_burden
            record["precision"] = average_precision_score(is_pathological, result.cell_scores)
        records.append(record)
    return pd.DataFrame(records)


def main(directory: str, variant_name: str = "csnn-reg", *assignments: str) -> None:
    print_machine()
    variant = find_variant(variant_name)
    settings = create_settings(variant, read_setting_overrides({"set": assignments}))
    start_time = time.process_time()
    cohort = load_cohort(Path(directory, "train.csv"), variant, CohortOptions())
    (model,) = fit_models(cohort, [np.arange(len(cohort.cases))], variant, settings, TrainingOptions(jobs=1))
    print(f"Reading the files and one fit: {time.process_time() - start_time:.1f} CPU seconds")

    samples = measure_test_samples(create_predictor(model, cohort), Path(directory))
    print(f"Healthy samples read as {samples[samples.true_burden == 0].fraction.mean():.3%} on average\n")
    print_header("True burden", "Median fold error", "Mean per-cell average precision")
    for level, rows in samples.groupby("level"):
        print_row(f"{level:.2%}", f"{rows.fold_error.median():.2f}", f"{rows.precision.mean():.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
