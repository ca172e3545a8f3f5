"""In-memory manifests and cohorts give the same results as the equivalent files."""

import subprocess
import sys
from dataclasses import replace

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from cytoserve.data.io.reading import read_sample
from cytoserve.data.manifest.cases import group_cases, read_case
from cytoserve.data.manifest.reading import ManifestOptions, read_manifest
from cytoserve.errors import InputError
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions
from tests.support import cohorts
from tests.support.fcs_files import read_values
from tests.support.h5ad_files import make_anndata, save_h5ad, simulate_counts


@pytest.fixture
def frame(tmp_path):
    """A manifest with one column of each dtype, whose files are in `tmp_path`."""
    cohorts.write_binary_cohort(tmp_path, subject_count=4, cell_count=50)
    columns = {
        "file": ["s0.fcs", tmp_path / "s1.fcs", "s2", "s3.fcs"],
        "subject": [10, 11, 12, 13],
        "label": [False, True, False, True],
        "burden": np.array([np.nan, 0.052, 0, 0.1], np.float32),
        "visit": pd.to_datetime(["2024-01-31"] * 4),
        "batch": pd.array([1, None, 2, 2], "Int64"),
        "sex": pd.Categorical(["F", "M", "F", "M"]),
        "age": [61.5, 1.25, 40.125, 7.0],
        "note": ['two\nlines, "quoted"', None, "\r", " "],
    }
    return pd.DataFrame(columns, index=list("wxyz"))


def test_data_frame_produces_rows_of_equivalent_csv(frame, tmp_path):
    original = frame.copy()
    frame.drop(columns="note").to_csv(tmp_path / "equivalent.csv", index=False)
    expected = read_manifest(str(tmp_path / "equivalent.csv"), ManifestOptions(), ["sex", "age"])
    manifest = read_manifest(frame, ManifestOptions(files=tmp_path), ["sex", "age"])
    assert [replace(row, location_type="line", location_id=None) for row in manifest.rows] == expected.rows
    assert [row.burden for row in manifest.rows] == [None, 0.052, 0, 0.1]
    assert (manifest.rows[0].visit, manifest.rows[1].label, manifest.column_errors) == ("2024-01-31", "True", [])
    assert (manifest.name, manifest.has_sample_files, manifest.version_stamp) == ("the DataFrame", True, 0)
    pd.testing.assert_frame_equal(frame, original)


def test_paths_default_to_working_directory_and_named_index_is_a_column(frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cohort = load_cohort(frame.set_index("subject"), None, CohortOptions())
    assert [labelled_case.subject for labelled_case in cohort.cases] == ["10", "11", "12", "13"]


@pytest.mark.parametrize(("index", "location"), [(list("wxyz"), "row y"), ([0, 0, 1, 1], "row 2")])
def test_errors_name_data_frame_row(frame, tmp_path, index, location):
    frame = frame.assign(label=["a", "b", None, "b"]).set_axis(index)
    with pytest.raises(InputError, match=rf"(?s)^the DataFrame: .*{location}: label is empty") as raised:
        load_cohort(frame, None, CohortOptions(files=tmp_path))
    assert raised.value.code == "bad_manifest"


def test_in_memory_samples_equal_their_files(tmp_path):
    frame = pd.read_csv(cohorts.write_binary_cohort(tmp_path, subject_count=6, cell_count=50))
    paths = [tmp_path / name for name in frame.file]
    samples = [read_sample(path) for path in paths]
    tables = [pd.DataFrame(read_values(sample), columns=cohorts.MARKERS) for sample in samples]
    data = make_anndata(tables[3].to_numpy(), cohorts.MARKERS)
    sources = [paths[0].read_bytes(), tables[1], pa.table(tables[2]), data, samples[4], paths[5]]
    frame["file"] = pd.Series(dict(enumerate(sources)), dtype=object)

    cohort = load_cohort(frame, None, CohortOptions())
    for labelled_case, expected in zip(cohort.cases, samples, strict=True):
        np.testing.assert_array_equal(read_values(labelled_case.case.samples[0].sample), read_values(expected))
    assert [labelled_case.case.id for labelled_case in cohort.cases[4:]] == ["row 4", "s5.fcs"]
    assert all(cell is source for cell, source in zip(frame.file, sources, strict=True))
    first, second = (read_manifest(frame, ManifestOptions()) for _ in range(2))
    assert not first.has_sample_files
    assert first.version_stamp != second.version_stamp


@pytest.mark.parametrize(("source", "code"), [(b"FCS3.1 truncated", "bad_fcs"), (object(), "bad_table")])
def test_invalid_in_memory_sample_error_names_row(frame, tmp_path, source, code):
    frame["file"] = ["s0.fcs", source, "s2.fcs", "s3.fcs"]
    with pytest.raises(InputError, match="row x: ") as raised:
        load_cohort(frame, None, CohortOptions(files=tmp_path))
    assert raised.value.code == code


@pytest.mark.parametrize("source", [[["file"], ["a.fcs"]], None, pd.DataFrame(), pd.DataFrame({"file": []})])
def test_unsupported_or_empty_source_is_rejected(source):
    with pytest.raises(InputError) as raised:
        read_manifest(source, ManifestOptions(), labelled=False)
    assert raised.value.code == "bad_manifest"


@pytest.mark.parametrize("backed", [False, True])
def test_anndata_cohort_equals_its_h5ad_file(tmp_path, backed):
    path = save_h5ad(simulate_counts(), tmp_path / "cohort.h5ad")
    data = anndata.read_h5ad(path, backed="r") if backed else simulate_counts()
    original_obs = data.obs.copy()
    expected, cohort = (load_cohort(source, None, CohortOptions(covariates=["age"])) for source in (path, data))
    assert (cohort.fingerprint, cohort.tubes, cohort.classes) == (
        expected.fingerprint,
        expected.tubes,
        expected.classes,
    )
    pd.testing.assert_frame_equal(data.obs, original_obs)

    from_file, first, second = (read_manifest(source, ManifestOptions()) for source in (path, data, data))
    assert (first.name, first.has_sample_files, from_file.has_sample_files) == ("the AnnData", False, False)
    assert from_file.version_stamp == path.stat().st_mtime_ns
    assert first.version_stamp != second.version_stamp


def test_read_case_distinguishes_missing_files_from_other_errors(frame, tmp_path):
    frame = frame.assign(file=["s0.fcs", "missing.fcs", "s2.fcs", "s3.fcs"], subject=["a", "b", None, "d"])
    manifest = read_manifest(frame, ManifestOptions(files=tmp_path), ["sex"], labelled=False)
    valid_group, *invalid_groups, _ = group_cases(manifest.rows, longitudinal=False)
    case = read_case(valid_group, manifest.read_sample)
    assert (case.id, case.covariates, case.samples[0].visit) == ("s0.fcs", {"sex": "f"}, "2024-01-31")
    for group, code in zip(invalid_groups, ["file_not_found", "bad_case"], strict=True):
        with pytest.raises(InputError) as raised:
            read_case(group, manifest.read_sample)
        assert raised.value.code == code


def test_csv_manifest_imports_neither_pandas_nor_anndata(tmp_path):
    program = (
        "import sys; from cytoserve.data.manifest.reading import ManifestOptions, read_manifest;"
        "read_manifest(sys.argv[1], ManifestOptions()); assert not {'pandas', 'anndata'} & sys.modules.keys()"
    )
    subprocess.run(
        [sys.executable, "-c", program, cohorts.write_binary_cohort(tmp_path, subject_count=2, cell_count=50)],
        check=True,
    )
