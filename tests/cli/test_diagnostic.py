"""A patient's diagnostic sample on the command line, and the burden tube."""

import csv
from dataclasses import replace

import pandas as pd
import pytest

import cytoserve
from cytoserve.cli.output import print_result
from cytoserve.engine.predictor import Predictor
from tests.support import cohorts
from tests.support.commands import run_cli


def test_option_and_manifest_column_produce_result_of_python_api(follow_up, tmp_path):
    expected = cytoserve.load("cll").predict(follow_up.positive, diagnostic=follow_up.diagnostic, sha256=True).to_dict()
    assert expected["burden"]["reference"] == "diagnostic"
    assert expected["burden"]["fraction"] == pytest.approx(follow_up.burden, rel=0.25)
    [record] = run_cli("predict", "cll", follow_up.positive, "--diagnostic", follow_up.diagnostic, "--json").records
    rows = [["file", "diagnostic_file"], [follow_up.positive, follow_up.diagnostic], [follow_up.negative, ""]]
    manifest_path = cohorts.write_table(tmp_path / "cases.csv", rows)
    first, second = run_cli("predict", "cll", "--manifest", manifest_path, "--json").records
    assert record == first == expected | {"case": follow_up.positive.name}
    assert second["burden"]["reference"] == "cohort"


def test_text_and_table_have_limit_of_blank_and_reference(follow_up, tmp_path):
    burden = cytoserve.load("cll").predict(follow_up.positive, diagnostic=follow_up.diagnostic).burden
    options = ["--diagnostic", follow_up.diagnostic, "--out", tmp_path / "out.csv"]
    text = run_cli("predict", "cll", follow_up.positive, *options).stdout
    assert f"blank {burden.lob:.4%}" in text
    assert "diagnostic sample" in text
    [row] = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert (float(row["lob"]), row["burden_reference"]) == (burden.lob, "diagnostic")


@pytest.mark.parametrize(
    "rows",
    [
        [["file", "subject"], ["positive.fcs", "first"], ["negative.fcs", "second"]],
        [["file", "diagnostic_file"], ["positive.fcs", "diagnostic.fcs"]],
    ],
)
def test_option_is_rejected_with_several_subjects_or_diagnostic_column(follow_up, tmp_path, rows):
    options = ["--manifest", cohorts.write_table(tmp_path / "cases.csv", rows), "--files", follow_up.positive.parent]
    command_result = run_cli("predict", "cll", *options, "--diagnostic", follow_up.diagnostic)
    assert (command_result.status, command_result.stdout) == (2, "")
    assert "bad_option" in command_result.stderr


@pytest.mark.parametrize(("option", "name"), [("--out", "diagnostic.csv"), ("--cells", "positive.parquet")])
def test_output_does_not_overwrite_diagnostic_file(follow_up, tmp_path, option, name):
    (tmp_path / name).write_text("original")
    rows = [["file", "diagnostic_file"], [follow_up.positive, name]]
    options = ["--manifest", cohorts.write_table(tmp_path / "cases.csv", rows)]
    command_result = run_cli("predict", "cll", *options, option, tmp_path / name if option == "--out" else tmp_path)
    assert "overwrite" in command_result.stderr
    assert (tmp_path / name).read_text() == "original"


def test_burden_tube_without_positive_case_is_rejected(tmp_path):
    manifest_path = cohorts.write_two_tube_cohort(tmp_path, cell_count=50)
    command_result = run_cli("train", manifest_path, "--model", "csnn-reg", "--name", "unused", "--burden-tube", "B")
    assert command_result.status == 2
    assert "burden tube B" in command_result.stderr
    assert "--burden-tube A" in command_result.stderr


def test_diagnostic_of_each_tube_is_used_and_burden_tube_without_limits_remains_uncalibrated(tmp_path, capsys):
    manifest_path = cohorts.write_two_tube_cohort(tmp_path)
    options = ["--model", "csnn-reg", "--name", "tube-burdens", "--folds", 2, *cohorts.FAST_CSNN_OPTIONS]
    assert run_cli("train", manifest_path, *options).status == 0
    table = pd.read_csv(manifest_path)
    table[table["subject"] == "Zebedee1"].to_csv(tmp_path / "case.csv", index=False)
    options = ["--diagnostic", tmp_path / "Zebedee3_B.fcs", "--diagnostic", f"A={tmp_path / 'Zebedee3_A.fcs'}"]
    [record] = run_cli("predict", "tube-burdens", "--manifest", tmp_path / "case.csv", *options, "--json").records
    assert ["diagnostic_sha256" in sample for sample in record["samples"]] == [True, False]
    assert [flag["tube"] for flag in record["quality"]["flags"] if flag["code"] == "unused_diagnostic"] == ["B"]

    predictor = cytoserve.load("tube-burdens")
    backends = [scorer.backend for scorer in predictor.tube_scorers]
    stored_predictor = Predictor(replace(predictor.card, burden_tube=1), backends)
    result = stored_predictor.predict([tmp_path / "Zebedee1_A.fcs", tmp_path / "Zebedee1_B.fcs"])
    assert (result.prediction.label, result.burden.status) == ("disease", "uncalibrated")
    print_result(result.to_dict())
    assert "mean cell score" in capsys.readouterr().out
