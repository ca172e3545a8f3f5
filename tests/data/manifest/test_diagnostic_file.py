"""The `diagnostic_file` column of a manifest."""

import pandas as pd
import pytest

from cytoserve.data.manifest.cases import group_cases, read_case
from cytoserve.data.manifest.reading import ManifestOptions, read_manifest
from cytoserve.errors import InputError
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions
from cytoserve.workflows.checking import check_cohort
from cytoserve.workflows.reporter import Reporter
from tests.support import cohorts


def read_cases(source, longitudinal=False, **options):
    manifest = read_manifest(source, ManifestOptions(**options), labelled=False)
    assert not manifest.column_errors
    return [read_case(group, manifest.read_sample) for group in group_cases(manifest.rows, longitudinal)]


@pytest.mark.parametrize(
    "header",
    ["diagnostic_file", "Diagnostic File", "diagnostic FCS", "diagnosis_file", "diagnostic", "Diagnostic sample"],
)
def test_diagnostic_file_is_located_by_path_or_id_and_can_be_empty_or_shared(tmp_path, header):
    cohorts.write_binary_cohort(tmp_path, subject_count=5, cell_count=50)
    rows = [[header, "sample"], ["s4.fcs", "s0"], ["s4", "s1"], ["", "s2"], ["NA", "s3"]]
    cases = read_cases(cohorts.write_table(tmp_path / "cases.csv", rows))
    assert [case.samples[0].sample.name for case in cases] == [str(tmp_path / f"s{index}.fcs") for index in range(4)]
    path = str(tmp_path / "s4.fcs")
    assert [[item.sample.name for item in case.diagnostic] for case in cases] == [[path], [path], [], []]


def test_case_has_one_diagnostic_sample_per_tube(tmp_path):
    cohorts.write_two_tube_cohort(tmp_path, subject_count=3, cell_count=50)
    rows = [["file", "subject", "tube", "visit", "diagnostic_file"]]
    rows += [[f"Zebedee{visit}", "p", tube, visit, "Zebedee0"] for visit in (1, 2) for tube in "AB"]
    [case] = read_cases(cohorts.write_table(tmp_path / "cases.csv", rows), longitudinal=True)
    expected = [(tube, str(tmp_path / f"Zebedee0_{tube}.fcs")) for tube in "AB"]
    assert [(item.tube, item.sample.name) for item in case.diagnostic] == expected


def test_data_frame_can_contain_in_memory_diagnostic_sample(tmp_path):
    cohorts.write_binary_cohort(tmp_path, subject_count=3, cell_count=50)
    content = (tmp_path / "s2.fcs").read_bytes()
    frame = pd.DataFrame({"file": [(tmp_path / "s0.fcs").read_bytes(), "s1.fcs", "s2.fcs"]})
    first, second, third = read_cases(frame.assign(diagnostic_file=[content, "s2.fcs", None]), files=tmp_path)
    assert first.diagnostic[0].sample.sha256 == second.diagnostic[0].sample.sha256 == third.samples[0].sample.sha256
    assert first.samples[0].sample.sha256 != first.diagnostic[0].sample.sha256
    assert not third.diagnostic


def test_missing_diagnostic_file_fails_prediction_but_not_training_or_check(tmp_path):
    manifest_path = cohorts.write_binary_cohort(tmp_path, subject_count=7, cell_count=50)
    table = pd.read_csv(manifest_path)[:6]
    table.assign(diagnostic_file=["absent.fcs", "s6.fcs", "", "", "", ""]).to_csv(manifest_path, index=False)
    with pytest.raises(InputError, match=r"line 2: the diagnostic file absent\.fcs") as error:
        read_cases(manifest_path)
    assert error.value.code == "file_not_found"
    assert not any(case.case.diagnostic for case in load_cohort(manifest_path, None, CohortOptions()).cases)
    check = check_cohort(manifest_path, None, Reporter(), folds=3)
    assert (check.errors, check.unmatched_files, check.unmatched_rows) == ([], [], [])
