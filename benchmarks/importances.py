"""Faithfulness of per-case marker importances on the AML cohort: `python -m benchmarks.importances`.

Importances are computed by masking one marker in a subsample. This benchmark overwrites three markers in every cell of
the file, and predicts it again. The patients are held out from training.
"""

import csv
import subprocess
import sys

import numpy as np

import cytoserve
from benchmarks.measuring import get_data_directory, print_header, print_row
from cytoserve.data.io.reading import read_sample
from tests.support.environment import use_temporary_registry
from tests.support.reports.importances import measure_log_odds_decrease

ABLATED_MARKER_COUNT = 3
CONTROL_SET_COUNT = 20
TEST_CASE_COUNT = 4


def main() -> None:
    cohort_directory = get_data_directory() / "aml-marrow"
    rng = np.random.default_rng(0)
    with use_temporary_registry() as directory:
        rows = list(csv.reader((cohort_directory / "manifest-m2.csv").read_text().splitlines()))
        test_rows = [row for row in rows if row[2] == "aml"][-TEST_CASE_COUNT:]
        (manifest_path := directory / "manifest.csv").write_text(
            "\n".join(",".join(row) for row in rows if row not in test_rows)
        )
        command = [
            "train",
            manifest_path,
            "--files",
            cohort_directory,
            "--model",
            "csnn-class",
            "--name",
            "aml",
            "--folds",
            "0",
        ]
        subprocess.run([sys.executable, "-m", "cytoserve", *command], check=True, capture_output=True)
        predictor = cytoserve.load("aml")
        print_header("Call", "Top markers", "Decrease with the top", "Mean with others", "Largest with others")
        for file_name, *_ in test_rows:
            result = predictor.predict(sample := read_sample(cohort_directory / file_name))
            ranked_markers = list(result.marker_importances)
            (negative_probability, positive_probability) = result.prediction.probabilities.values()
            control_sets = [
                rng.choice(ranked_markers[ABLATED_MARKER_COUNT:], ABLATED_MARKER_COUNT, replace=False)
                for _ in range(CONTROL_SET_COUNT)
            ]
            sign = 1 if positive_probability > negative_probability else -1
            top_decrease, *control_decreases = (
                sign * measure_log_odds_decrease(predictor, sample, marker_names)
                for marker_names in [ranked_markers[:ABLATED_MARKER_COUNT], *control_sets]
            )
            formatted_decreases = (
                f"{value:.2f}" for value in (top_decrease, np.mean(control_decreases), max(control_decreases))
            )
            print_row(result.prediction.label, ", ".join(ranked_markers[:ABLATED_MARKER_COUNT]), *formatted_decreases)


if __name__ == "__main__":
    main()
