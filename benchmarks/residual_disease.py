"""Residual disease accuracy on spike-in cohorts: `python -m benchmarks.residual_disease VARIANT DIRECTORY...`.

Each DIRECTORY is one split. It has `train.csv`, `test-with-diagnostic.csv` or `test.csv`, and for each test sample
`truth/NAME.npy` with one boolean for each event. `DIRECTORY:TEXT` selects the test rows whose file or diagnostic file
contains TEXT, such as a patient who was held out. Training uses the default settings, and the directory's position as
its seed.
"""

import argparse
import math
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score

import cytoserve
from benchmarks.measuring import print_header, print_machine, print_row
from cytoserve.engine.predictor import Predictor
from cytoserve.postprocessing.burden.estimation import POSITIVE_STATUSES

LEVELS = np.array([0.0005, 0.001, 0.003, 0.01, 0.03, 0.1])


def measure_specimens(predictor: Predictor, split: str) -> pd.DataFrame:
    """Predict each selected test row with the cohort model alone and, if it has one, with its diagnostic file."""
    directory_name, _, name_filter = split.partition(":")
    directory = Path(directory_name)
    paired_manifest = directory / "test-with-diagnostic.csv"
    manifest = pd.read_csv(paired_manifest if paired_manifest.exists() else directory / "test.csv")
    rows = []
    for row in manifest.to_dict("records"):
        diagnostics = {"cohort": None}
        if "diagnostic_file" in row:
            diagnostics["diagnostic"] = directory / row["diagnostic_file"]
        if name_filter not in row["file"] + row.get("diagnostic_file", ""):
            continue
        true_burden, is_pathological = row["burden"], np.load(directory / "truth" / f"{Path(row['file']).stem}.npy")
        for method, diagnostic in diagnostics.items():
            result = predictor.predict(directory / row["file"], diagnostic=diagnostic)
            burden = result.burden
            measurements = {"split": split, "method": method, "file": row["file"], "truth": true_burden, **vars(burden)}
            measurements["flags"] = " ".join(flag.code for flag in result.flags)
            if true_burden:
                measurements["level"] = LEVELS[np.abs(np.log(LEVELS / true_burden)).argmin()]
                measurements["fold_error"] = math.exp(abs(math.log(max(burden.fraction, 1e-9) / true_burden)))
                measurements["precision"] = average_precision_score(is_pathological, result.cell_scores)
                measurements["is_covered"] = burden.interval[0] <= true_burden <= burden.interval[1]
            rows.append(measurements)
    return pd.DataFrame(rows)


def print_summary(specimens: pd.DataFrame) -> None:
    """Print one table for each method."""
    specimens = specimens.assign(
        is_positive=specimens.status.isin(POSITIVE_STATUSES), is_negative=specimens.status == "not_detected"
    )
    for method, rows in specimens.groupby("method"):
        blanks, spiked_rows = rows[rows.truth == 0], rows[rows.truth > 0]
        above_lod = spiked_rows[spiked_rows.truth >= spiked_rows.lod]
        withheld_count = (blanks.status == "inadequate").sum()
        print(f"\n{method}: of {len(blanks)} blanks, {blanks.is_positive.sum()} positive and {withheld_count} withheld")
        print(f"Median limit of blank {blanks.lob.median():.3%}, of detection {rows.lod.median():.3%}", end="")
        print(f" ({rows.lod.min():.3%} to {rows.lod.max():.3%})")
        print(f"Plain negatives at or above their lod: {above_lod.is_negative.sum()} of {len(above_lod)}")
        print(f"Intervals that hold the truth: {spiked_rows.is_covered.mean():.0%}\n")
        print_header("True burden", "Specimens", "Detected", "Plain negative", "Median fold error", "Average precision")
        for level, level_rows in spiked_rows.groupby("level"):
            counts = len(level_rows), level_rows.is_positive.sum(), level_rows.is_negative.sum()
            fold_error = level_rows.fold_error.median()
            print_row(f"{level:.2%}", *counts, f"{fold_error:.3g}", f"{level_rows.precision.mean():.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variant")
    parser.add_argument("splits", nargs="+", metavar="DIRECTORY")
    parser.add_argument("--manifest", default="train.csv", help="the training manifest in each directory")
    parser.add_argument("--labels-only", action="store_true", help="ignore the training burdens")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--out", type=Path, help="write every specimen's row to this CSV file")
    arguments = parser.parse_args()
    print_machine()
    tables, durations = [], []
    for seed, split in enumerate(arguments.splits):
        manifest, start_time = Path(split.partition(":")[0], arguments.manifest), time.perf_counter()
        burden_column = "none" if arguments.labels_only else None
        result = cytoserve.train(manifest, arguments.variant, seed=seed, burden=burden_column, jobs=arguments.jobs)
        durations.append(time.perf_counter() - start_time)
        tables.append(measure_specimens(result.predictor, split))
    print(f"Training with its folds: a median of {np.median(durations):.0f} s")
    print_summary(specimens := pd.concat(tables))
    if arguments.out:
        specimens.to_csv(arguments.out, index=False)


if __name__ == "__main__":
    main()
