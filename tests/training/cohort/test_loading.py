import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from cytoserve.errors import InputError
from cytoserve.models.variants import VARIANTS, VisitMode
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions
from tests.support import cohorts
from tests.support.visit_designs import write_visit_cohort


def test_fingerprint_depends_on_grouping_but_not_on_subject_names(load_with_subjects):
    fingerprint = load_with_subjects("abcdefghijkl").fingerprint
    assert load_with_subjects("mnopqrstuvwx").fingerprint == fingerprint
    assert load_with_subjects("aacdefghijkl").fingerprint != fingerprint


def test_auto_does_not_group_visits_that_determine_label(tmp_path):
    manifest_path = write_visit_cohort(tmp_path, get_visits=lambda label: "ab" if label else "cd")
    assert load_cohort(manifest_path, VARIANTS["auto"], CohortOptions()).visits == []


def test_longitudinal_cohort_rejects_ambiguous_dates(tmp_path):
    cohorts.write_binary_cohort(tmp_path, subject_count=4, cell_count=100)
    rows = [["file", "subject", "label", "visit"]]
    rows += [[f"s{index}", "ab"[index // 2], index // 2, ["02/01/2024", "01/02/2024"][index % 2]] for index in range(4)]
    with pytest.raises(InputError, match=r"02/01/2024, 01/02/2024[^\n]*$") as raised:
        load_cohort(cohorts.write_table(tmp_path / "dates.csv", rows), None, CohortOptions(), VisitMode.LONGITUDINAL)
    assert raised.value.code == "ambiguous_visits"


def test_cell_tables_are_memory_mapped(tmp_path):
    rng = np.random.default_rng(0)
    rows = [["file", "subject", "label"]]
    for subject_index in range(4):
        table = pd.DataFrame(cohorts.simulate_cells(rng, 100_000, 0), columns=cohorts.MARKERS)
        table.to_parquet(tmp_path / f"{subject_index}.parquet")
        rows.append([f"{subject_index}.parquet", subject_index, subject_index % 2])
    initial_arrow_bytes = pa.total_allocated_bytes()
    tracemalloc.start()
    cohort = load_cohort(cohorts.write_table(tmp_path / "manifest.csv", rows), VARIANTS["means-lr"], CohortOptions())
    allocated_bytes = tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - initial_arrow_bytes
    tracemalloc.stop()
    assert allocated_bytes < table.to_numpy().nbytes
    np.testing.assert_array_equal(cohort.cases[3].case.samples[0].sample.read_channel(2), table["CD8"])
