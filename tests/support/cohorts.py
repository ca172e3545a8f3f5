"""Small simulated cohorts with a known ground truth."""

import csv

import numpy as np
import pandas as pd

from cytoserve.data.events import RowEvents
from cytoserve.data.io.fcs.writer import write_fcs
from cytoserve.data.sample import Channel, Sample

MARKERS = ["CD3", "CD4", "CD8", "CD19", "CD34", "CD45"]
SIGNAL_MARKERS = ["CD19", "CD34"]
"""The markers that distinguish the pathological population."""
FAST_CSNN_OPTIONS = ["--jobs", 1, "--set", "restarts=1", "--set", "initial_steps=150", "--set", "steps=60"]
CELL_TYPE_FREQUENCIES = {"T": 0.4, "B": 0.2, "NK": 0.15, "monocyte": 0.14, "plasma": 0.08, "pDC": 0.03}


def simulate_cells(rng, cell_count, burden, markers=MARKERS):
    """Return raw intensities, [cells, markers], of three normal populations and one pathological population.

    The first `round(burden * cell_count)` rows are pathological, and are bright for `SIGNAL_MARKERS`.
    """
    centres = np.full((4, len(markers)), 0.7)
    for population_index, bright_markers in enumerate([[0, 1, 5], [0, 2, 5], [5], [3, 4, 5]]):
        centres[population_index, bright_markers] = 4
    population_indices = rng.choice(3, cell_count, p=rng.dirichlet([30, 20, 20]))
    population_indices[: round(burden * cell_count)] = 3
    sample_offset = rng.normal(0, 0.05, len(markers))
    values = centres[population_indices] + sample_offset + rng.normal(0, 0.4, (cell_count, len(markers)))
    return (150 * np.sinh(values)).astype(np.float32)


def make_channels(markers=MARKERS):
    """Return one channel per marker, on the detectors `FL1-A`, `FL2-A` and so on."""
    return [Channel(f"FL{number}-A", marker) for number, marker in enumerate(markers, 1)]


def make_sample(events, channels=None, **fields):
    """Return an in-memory sample of `events`, [cells, channels]. `fields` are passed to `Sample`."""
    return Sample("made", channels or make_channels(), RowEvents(np.asarray(events)), **fields)


def write_table(path, rows):
    """Write `rows` as CSV, and return `path`."""
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def write_binary_cohort(directory, subject_count=20, cell_count=600, seed=0, has_signal=True):
    """Write one FCS file per subject, and return the manifest's path. Odd subjects have the label `disease`.

    If `has_signal` is False, each subject has pathological cells with probability 0.5, independently of the label.
    """
    rng = np.random.default_rng(seed)
    rows = [["file", "subject", "label", "burden"]]
    for subject_index in range(subject_count):
        class_index = subject_index % 2
        burden = round(rng.uniform(0.05, 0.3), 3)
        has_pathological_cells = class_index if has_signal else rng.integers(2)
        events = simulate_cells(rng, int(cell_count * rng.uniform(0.6, 1.4)), burden * has_pathological_cells)
        subject = f"s{subject_index}"
        (directory / f"{subject}.fcs").write_bytes(write_fcs(events, make_channels()))
        rows.append([f"{subject}.fcs", subject, "disease" if class_index else "healthy", burden * class_index])
    return write_table(directory / "manifest.csv", rows)


def write_two_tube_cohort(directory, subject_count=12, cell_count=500):
    """Write a cohort with two panels and two covariates, and return the manifest's path. Only tube A has a signal."""
    rng = np.random.default_rng(0)
    markers_by_tube = {"A": MARKERS, "B": ["CD14", "CD16", "CD56", "CD64", "CD117", "CD45"]}
    rows = [["file", "subject", "label", "burden", "tube", "age", "sex"]]
    for subject_index in range(subject_count):
        subject = f"Zebedee{subject_index}"
        label = "disease" if subject_index % 2 else "healthy"
        age = rng.integers(20, 80)
        sex = "m" if subject_index // 2 % 2 else "f"
        for tube, markers in markers_by_tube.items():
            burden = 0.2 if label == "disease" and tube == "A" else 0.0
            file_name = f"{subject}_{tube}.fcs"
            (directory / file_name).write_bytes(
                write_fcs(simulate_cells(rng, cell_count, burden), make_channels(markers))
            )
            rows.append([file_name, subject, label, burden, tube, age, sex])
    return write_table(directory / "manifest.csv", rows)


def simulate_typed_cells(rng, cell_count, effect, feature_count=20):
    """Return a DataFrame of six cell types. `effect` is added to the features F0 to F2 of the rarest type only."""
    type_count = len(CELL_TYPE_FREQUENCIES)
    centres = np.random.default_rng(0).normal(0, 1, (type_count, feature_count))
    frequencies = rng.dirichlet(100 * np.array(list(CELL_TYPE_FREQUENCIES.values())))
    type_indices = rng.choice(type_count, cell_count, p=frequencies)
    values = (centres + rng.normal(0, 0.2, centres.shape))[type_indices] + rng.normal(0, 1, (cell_count, feature_count))
    values[type_indices == type_count - 1, :3] += effect
    table = pd.DataFrame(values.astype(np.float32), columns=[f"F{index}" for index in range(feature_count)])
    return table.assign(cell_type=np.array(list(CELL_TYPE_FREQUENCIES))[type_indices])


def write_typed_cohort(
    directory, effects, seed=0, subject_count=40, get_cell_count=lambda label: 400, feature_count=20
):
    """Write one Parquet file of typed cells per subject, and return the manifest's path.

    `effects` has one effect size per class, and `get_cell_count` maps a class index to a sample's cell count.
    """
    rng = np.random.default_rng(seed)
    rows = [["file", "subject", "label", "age"]]
    for subject_index in range(subject_count):
        subject = f"s{subject_index}"
        label = subject_index % len(effects)
        simulate_typed_cells(rng, get_cell_count(label), effects[label], feature_count).to_parquet(
            directory / f"{subject}.parquet"
        )
        rows.append([f"{subject}.parquet", subject, label, rng.integers(20, 80)])
    return write_table(directory / "manifest.csv", rows)
