"""A cohort whose marker names and label would be parsed as HTML, FCS keywords or formulas if they were not escaped."""

import numpy as np
import pandas as pd

from tests.support import cohorts
from tests.support.commands import run_cli

UNSAFE_HTML = "</script></style><img src=x onerror=alert(1)>"
MARKERS = ["CD3", "/CD4/$P1N/x/", "CD8", f"CD19 {UNSAFE_HTML}", "=CD34, \"é\" & '<b>'", "CD45"]
LABEL = "<i>disease</i>&amp;"


def simulate_table(rng, cell_count, burden):
    """Return simulated cells in a DataFrame whose columns are `MARKERS`."""
    return pd.DataFrame(cohorts.simulate_cells(rng, cell_count, burden), columns=MARKERS)


def register_unsafe_names_model(directory):
    """Register the model `unsafe-names`, which gates out CD8-bright cells, and return a new positive sample's path."""
    rng = np.random.default_rng(0)
    rows = [["file", "subject", "label"]]
    for subject_index in range(12):
        simulate_table(rng, 800, 0.2 * (subject_index % 2)).to_parquet(directory / f"{subject_index}.parquet")
        rows.append([f"{subject_index}.parquet", subject_index, LABEL if subject_index % 2 else "healthy"])
    manifest_path = cohorts.write_table(directory / "manifest.csv", rows)
    options = ["--folds", 0, "--jobs", 1, "--gate", "CD8<1000", "--transform", "arcsinh:150"]
    command_result = run_cli("train", manifest_path, "--model", "means-lr", "--name", "unsafe-names", *options)
    assert command_result.status == 0, command_result.stderr
    sample_path = directory / "<img src=x onerror=alert(2)>.parquet"
    simulate_table(rng, 2000, 0.2).to_parquet(sample_path)
    return sample_path
