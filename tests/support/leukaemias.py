"""Simulated marrow in which each patient's leukaemia has a distinct phenotype."""

import numpy as np

from cytoserve.data.io.fcs.writer import write_fcs
from tests.support import cohorts

PHENOTYPES = [
    {"CD34": 4.0, "CD19": 4.0, "CD45": 2.0},
    {"CD34": 3.0, "CD4": 3.0, "CD45": 3.0},
    {"CD34": 4.5, "CD8": 3.5, "CD19": 3.0, "CD45": 2.0},
    {"CD34": 3.5, "CD45": 2.5},
    {"CD34": 4.0, "CD3": 3.0, "CD45": 3.0},
    {"CD34": 3.0, "CD19": 2.5, "CD4": 2.5, "CD45": 1.5},
]
"""The arcsinh level of each positive marker."""


def simulate_marrow(rng, cell_count, burden, phenotype):
    """Return raw intensities whose first `burden` of the rows have `phenotype`."""
    events, blast_count = cohorts.simulate_cells(rng, cell_count, 0), round(burden * cell_count)
    centre = np.array([phenotype.get(marker, 0.7) for marker in cohorts.MARKERS])
    events[:blast_count] = 150 * np.sinh(rng.normal(centre, 0.4, (blast_count, len(centre))))
    return events


def write_specimens(directory, specimens, cell_count):
    """Write a manifest of (subject, burden, phenotype) specimens, and return its path."""
    rng, rows = np.random.default_rng(0), [["file", "subject", "label", "burden"]]
    for index, (subject, burden, phenotype) in enumerate(specimens):
        events = simulate_marrow(rng, cell_count, burden, phenotype)
        (directory / f"s{index}.fcs").write_bytes(write_fcs(events, cohorts.make_channels()))
        rows.append([f"s{index}.fcs", subject, "disease" if burden else "healthy", burden])
    return cohorts.write_table(directory / "manifest.csv", rows)


def write_patient_cohort(directory):
    """Write six donors, and a patient for each of `PHENOTYPES`."""
    donors = [(f"donor{index}", 0, {}) for index in range(6)]
    patients = [(f"patient{index}", 0.1 + 0.05 * index, phenotype) for index, phenotype in enumerate(PHENOTYPES)]
    return write_specimens(directory, donors + patients, 4000)


def write_spike_in_cohort(directory):
    """Write three donors, each alone and with the cells of each of four phenotypes."""
    specimens = [(0, {}), *((0.2, phenotype) for phenotype in PHENOTYPES[:4])]
    return write_specimens(directory, [(f"donor{index}", *item) for index in range(3) for item in specimens], 2000)
