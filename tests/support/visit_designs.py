"""A simulated cohort with repeated visits, whose cell counts, batches and visits can be confounded with the label."""

import numpy as np
import pandas as pd

from cytoserve.data.io.fcs.writer import write_fcs
from tests.support.cohorts import make_channels, simulate_cells, write_table


def write_visit_cohort(
    directory,
    get_visits=lambda label: "ab",
    get_cell_count=lambda label: 200,
    get_batch=lambda subject_index: subject_index // 2 % 3,
):
    """Write one FCS file per visit of 24 subjects, and return the manifest's path.

    From visit `a` to visit `b`, the burden rises by 0.2 in class 1 and falls by 0.2 in class 0.
    """
    rng = np.random.default_rng(0)
    rows = [["file", "subject", "label", "visit", "batch"]]
    for subject_index in range(24):
        subject = f"s{subject_index}"
        label = subject_index % 2
        mean_burden = rng.uniform(0.2, 0.6)
        for visit in get_visits(label):
            burden = mean_burden + (0.1 if (visit == "b") == label else -0.1)
            events = simulate_cells(rng, get_cell_count(label), burden)
            (directory / f"{subject}{visit}.fcs").write_bytes(write_fcs(events, make_channels()))
            rows.append([f"{subject}{visit}.fcs", subject, label, visit, get_batch(subject_index)])
    return write_table(directory / "manifest.csv", rows)


def write_incomplete_tube_cohort(directory):
    """Write a cohort with tube A at visits `a` and `b`, and tube B at visit `a` only. Return the manifest's path."""
    manifest_path = write_visit_cohort(directory, get_visits=lambda label: "abc")
    table = pd.read_csv(manifest_path)
    table["tube"] = np.where(table["visit"] == "c", "B", "A")
    table.replace({"visit": {"c": "a"}}).to_csv(manifest_path, index=False)
    return manifest_path
