"""A simulated cohort whose label depends only on the change between visits.

The intensity of `SIGNAL_MARKERS` on helper T cells varies widely between subjects. From the first visit to the last it
increases by `LEVEL_CHANGE` in responders and decreases equally in the others. One visit yields an AUC of at most 0.55.
"""

import numpy as np

from cytoserve.data.io.fcs.writer import write_fcs
from tests.support.cohorts import make_channels, write_table

MARKERS = ["CD3", "CD4", "CD8", "CD19", "CD38", "CD45", "CD56", "HLA-DR"]
SIGNAL_MARKERS = ["CD38", "HLA-DR"]
VISITS = ("day 0", "day 7", "day 28")
POPULATION_MARKERS = [["CD3", "CD4", "CD45"], ["CD3", "CD8", "CD45"], ["CD19", "CD45"], ["CD56", "CD45"]]
# These two are on the arcsinh scale.
LEVEL_RANGE = (1.2, 4.2)
LEVEL_CHANGE = 0.15


def simulate_visits(rng, is_responder, cell_count, visit_count=3):
    """Return one matrix of raw intensities per visit, each with 0.6 to 1.4 times `cell_count` rows."""
    centres = np.array([np.where(np.isin(MARKERS, bright_markers), 4, 0.7) for bright_markers in POPULATION_MARKERS])
    centres += rng.normal(0, 0.05, len(MARKERS))
    frequencies = rng.dirichlet([40, 25, 20, 15])
    mean_level = rng.uniform(*LEVEL_RANGE)
    slope = LEVEL_CHANGE if is_responder else -LEVEL_CHANGE
    samples = []
    for time in np.linspace(-0.5, 0.5, visit_count):
        centres[0, np.isin(MARKERS, SIGNAL_MARKERS)] = mean_level + time * slope
        population_indices = rng.choice(len(frequencies), int(cell_count * rng.uniform(0.6, 1.4)), p=frequencies)
        values = rng.normal(centres[population_indices] + rng.normal(0, 0.02, len(MARKERS)), 0.4)
        samples.append((150 * np.sinh(values)).astype(np.float32))
    return samples


def write_longitudinal_cohort(
    directory, subject_count=60, cell_count=1000, seed=0, visits=VISITS, retained_fraction=1.0, missing_fraction=0.0
):
    """Write one FCS file per subject and visit, and return the manifest's path. Odd subjects are responders.

    `retained_fraction` applies to the cells of each sample, and `missing_fraction` is the fraction of visits to omit.
    Neither changes the simulated values.
    """
    directory.mkdir(exist_ok=True)
    rng = np.random.default_rng(seed)
    sample_count = subject_count * len(visits)
    omission_ranks = np.random.default_rng([seed, 1]).permutation(sample_count).reshape(subject_count, -1)
    is_missing = omission_ranks < missing_fraction * sample_count
    rows = [["file", "subject", "label", "visit"]]
    for subject_index in range(subject_count):
        label = subject_index % 2
        for visit_index, events in enumerate(simulate_visits(rng, label, cell_count, len(visits))):
            if not is_missing[subject_index, visit_index]:
                file_name = f"s{subject_index}_{visit_index}.fcs"
                retained_events = events[: int(retained_fraction * len(events))]
                (directory / file_name).write_bytes(write_fcs(retained_events, make_channels(MARKERS)))
                rows.append([file_name, f"s{subject_index}", label, visits[visit_index]])
    return write_table(directory / "manifest.csv", rows)
