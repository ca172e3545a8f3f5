import csv
import shutil

import numpy as np
import openpyxl
import pandas as pd
import pyarrow.parquet as pq
import pytest

import cytoserve
from cytoserve.data.io.reading import read_sample
from cytoserve.reports.exports.case_table import build_case_row
from tests.support.commands import run_cli


def test_predict_prints_one_record_per_file_in_order_despite_invalid_file(cll, tmp_path):
    truncated_path = tmp_path / "truncated.fcs"
    truncated_path.write_bytes(cll.with_name("S001.fcs").read_bytes()[:9000])
    result = run_cli("predict", "cll", cll.with_name("S002.fcs"), truncated_path, cll.with_name("S001.fcs"), "--json")
    healthy_record, error_record, cll_record = result.records
    assert result.status == 2
    assert (healthy_record["case"], healthy_record["prediction"]["label"]) == ("S002.fcs", "healthy")
    assert (cll_record["case"], cll_record["prediction"]["label"]) == ("S001.fcs", "cll")
    assert (error_record["case"], error_record["error"]["code"]) == ("truncated.fcs", "bad_fcs")
    assert "truncated.fcs" in result.stderr


def test_files_with_same_stem_get_distinct_score_files(cll, tmp_path):
    source_by_name = {"a/x.fcs": "S001.fcs", "b/x.fcs": "S002.fcs", "b/x.lmd": "S003.fcs", "b/y.fcs": "S004.fcs"}
    paths = [tmp_path / name for name in source_by_name]
    for path, source_name in zip(paths, source_by_name.values(), strict=True):
        path.parent.mkdir(exist_ok=True)
        shutil.copy(cll.with_name(source_name), path)
    assert run_cli("predict", "cll", *paths, "--cells", tmp_path / "out").status == 0
    predictor = cytoserve.load("cll")
    for path, output_stem in zip(paths, ["a/x", "b/x.fcs", "b/x.lmd", "y"], strict=True):
        scores = pq.read_table(tmp_path / "out" / f"{output_stem}.parquet")["score"]
        np.testing.assert_array_equal(scores, predictor.predict(path).cell_scores)


@pytest.mark.parametrize(("suffix", "expected_case"), [("csv", "'=1+1.fcs"), ("xlsx", "=1+1.fcs")])
def test_directory_produces_one_row_per_case_and_escapes_formulas(cll, tmp_path, suffix, expected_case):
    directory = tmp_path / "new"
    directory.mkdir()
    shutil.copy(cll.with_name("S001.fcs"), directory / "=1+1.fcs")
    shutil.copy(cll, directory)
    (directory / "truncated.fcs").write_bytes(b"FCS3.1 cut")
    output_path = tmp_path / f"out.{suffix}"
    assert run_cli("predict", "cll", directory, "--out", output_path).status == 2
    if suffix == "csv":
        header, *rows = csv.reader(output_path.read_text("utf-8-sig").splitlines())
    else:
        header, *rows = openpyxl.load_workbook(output_path, data_only=True).active.values
    valid_row, error_row = (dict(zip(header, row, strict=True)) for row in rows)
    assert (valid_row["case"], valid_row["prediction"]) == (expected_case, "cll")
    expected = cytoserve.load("cll").predict(directory / "=1+1.fcs").prediction.probabilities["cll"]
    assert float(valid_row["probability_cll"]) == pytest.approx(expected)
    assert (error_row["case"], error_row["error_code"]) == ("truncated.fcs", "bad_fcs")
    assert error_row["prediction"] in ("", None)


@pytest.mark.parametrize(
    ("status", "expected"), [("detected", [0.01, 0.1, 5, 500]), ("inadequate", [None, None, None, 500])]
)
def test_case_table_omits_burden_of_inadequate_specimen(status, expected):
    burden = {"fraction": 0.01, "interval": [0, 0.1], "cells": 5, "denominator": 500, "status": status}
    row = build_case_row({"case": "a", "burden": burden}, [], ["healthy", "aml"])
    assert [row[f"burden_{name}"] for name in ("fraction", "high", "cells", "denominator")] == expected


@pytest.mark.parametrize("file_name", ["S7.fcs", "2026 S7 blood.fcs", "S7 blood.csv"])
def test_previous_outputs_are_not_read_as_samples(cll, tmp_path, file_name):
    source_path = cll.with_name("S001.fcs")
    if file_name.endswith(".csv"):
        sample = read_sample(source_path)
        columns = {channel.name: sample.read_channel(index) for index, channel in enumerate(sample.channels)}
        pd.DataFrame(columns).to_csv(tmp_path / file_name, index=False)
    else:
        shutil.copy(source_path, tmp_path / file_name)
    manifest_path = tmp_path / ".new.csv"
    manifest_path.write_text("sample\nS7\n")
    arguments = ["cll", "--manifest", manifest_path, "--compensated"]
    output_directory = tmp_path / "out"
    (record,) = run_cli("predict", *arguments, "--cells", output_directory, "--json").records
    assert run_cli("report", *arguments, "--out", output_directory, "--export", "fcs,h5ad").status == 0
    assert {path.suffix for path in output_directory.iterdir()} == {".parquet", ".html", ".fcs", ".h5ad"}
    assert run_cli("predict", *arguments, "--json").records == [record]
    assert run_cli("predict", "cll", tmp_path, "--compensated", "--json").records == [record | {"case": file_name}]


def test_invalid_row_fails_only_its_case_and_manifest_is_not_overwritten(two_tubes, tmp_path):
    lines = two_tubes.read_text().splitlines()[:7]
    lines[3] = lines[3].replace(".fcs", "x.fcs")
    manifest_text = "\n".join(lines)
    manifest_path = tmp_path / "new.csv"
    manifest_path.write_text(manifest_text)
    command = ["predict", "tubes", "--manifest", manifest_path, "--files", two_tubes.parent, "--json"]
    result = run_cli(*command)
    assert (result.status, ["error" in record for record in result.records]) == (2, [False, True, False])
    (record,) = run_cli(*command, "--out", manifest_path).records
    assert record["error"]["code"] == "bad_option"
    assert "overwrite" in record["error"]["message"]
    assert manifest_path.read_text() == manifest_text
