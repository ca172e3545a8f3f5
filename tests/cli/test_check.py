import subprocess
import sys

import numpy as np
import pytest

from cytoserve.data.io.fcs.writer import write_fcs
from cytoserve.data.sample import Channel
from tests.support import cohorts
from tests.support.commands import run_cli
from tests.support.h5ad_files import save_h5ad, simulate_counts


def test_inspect_reports_event_count_names_and_uncompensated_medians(tmp_path):
    path = tmp_path / "a.fcs"
    path.write_bytes(write_fcs(np.array([[1, 2], [3, 6.0]]), [Channel("FSC-A"), Channel("FL1-A", "CD3")]))
    expected = {
        "events": 2,
        "channels": ["FSC-A", "FL1-A"],
        "markers": [None, "CD3"],
        "medians": [2, 4],
        "notes": [],
        "data_sets": [],
    }
    assert run_cli("inspect", path, "--json").records == [expected]


def test_check_reports_unmatched_entries_and_panel_differences(invalid_manifest_path):
    result = run_cli("check", invalid_manifest_path, "--json")
    (report,) = result.records
    assert (result.status, report["ok"]) == (2, False)
    assert report["unmatched_rows"] == [{"line": 3, "name": "s1.fcs"}]
    assert report["unmatched_files"] == [str(invalid_manifest_path.with_name("unlisted.fcs"))]
    assert report["panel_differences"] == [{"tube": None, "files": ["s5.fcs"], "lacking": ["CD45"], "extra": ["CD7"]}]
    assert "s5.fcs: lacking CD45; extra CD7" in run_cli("check", invalid_manifest_path).stdout


def test_check_resolves_sample_ids_without_importing_torch_or_mlflow(tmp_path):
    sample_directory = tmp_path / "exports"
    sample_directory.mkdir()
    text = cohorts.write_binary_cohort(sample_directory, subject_count=4, cell_count=100).read_text()
    manifest_path = tmp_path / "sheet.csv"
    manifest_path.write_text(text.replace("file", "Sample ID").replace(".fcs", ""))
    script = (
        "import sys, cytoserve.cli.main as cli\n"
        "try: cli.main()\n"
        "finally: assert not {'torch', 'mlflow'} & sys.modules.keys()"
    )
    arguments = ["check", manifest_path, "--files", sample_directory, "--model", "csnn-reg"]
    process = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "positive class is disease" in process.stderr


@pytest.mark.parametrize(
    ("modify_obs", "options", "status", "expected_text"),
    [
        (lambda obs: obs.drop(columns="sample_id"), ["--covariates", "age"], 0, "8 cases from 8 subjects"),
        (lambda obs: obs.rename(columns={"sample_id": "lib"}), ["--sample", "lib"], 0, "file = lib"),
        (lambda obs: obs.drop(columns=["sample_id", "donor"]), [], 2, "with --sample"),
        (lambda obs: obs.drop(columns="donor"), [], 2, "no subject column"),
        (lambda obs: obs, ["--label", "cell_type"], 2, "cell_type is the label, but differs"),
        (lambda obs: obs.assign(sample_id=obs.sample_id.where(obs.donor != "D1")), [], 2, "60 cells have no sample_id"),
        (lambda obs: obs.assign(condition=obs.condition.where(obs.donor != "D1")), [], 2, "run/1: label is empty"),
        (lambda obs: obs, ["--matrix", "counts"], 2, "no matrix counts. Its matrices are: X"),
        (lambda obs: obs, ["--gate", "G1>0"], 2, "--gate are for cytometry"),
    ],
)
def test_obs_is_validated_as_manifest(tmp_path, modify_obs, options, status, expected_text):
    counts = simulate_counts()
    counts.obs = modify_obs(counts.obs)
    result = run_cli("check", save_h5ad(counts, tmp_path / "cohort.h5ad"), *options)
    assert expected_text in result.stdout + result.stderr
    assert result.status == status
