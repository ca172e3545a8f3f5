"""Training with default options on the public marrow cohort, and prediction through every interface."""

import base64
import json
import os
import subprocess
import sys
from pathlib import Path

import mlflow
import pandas as pd
import pytest

import cytoserve
from cytoserve.registry.location import get_tracking_uri
from cytoserve.serving.launcher import find_free_port, run_server
from tests.support.commands import run_cli

CASE_ID = "patient07"


@pytest.fixture(scope="module")
def manifest_path(real_data):
    return real_data / "aml-marrow" / "manifest.csv"


@pytest.fixture(scope="module")
def training_record(manifest_path):
    arguments = ["train", manifest_path, "--model", "csnn-class", "--name", "aml", "--json"]
    return json.loads(subprocess.check_output([sys.executable, "-m", "cytoserve", *arguments]))


@pytest.fixture(scope="module")
def tube_paths(manifest_path):
    return {tube: manifest_path.with_name(f"{CASE_ID}_{tube}.fcs") for tube in ("M1", "M2")}


@pytest.fixture(scope="module")
def expected(training_record, tube_paths):
    """The result of the Python interface, which every other interface must equal."""
    return cytoserve.load("aml").predict(tube_paths, case=CASE_ID, sha256=True).to_dict()


def test_cross_validated_auc_is_at_least_095(training_record, expected):
    assert (training_record["name"], training_record["version"]) == ("aml", 1)
    assert training_record["metrics"]["auc"] >= 0.95
    assert expected["prediction"]["label"] == "aml"
    assert expected["burden"]["status"] == "uncalibrated"


def test_command_line_produces_same_result(manifest_path, expected):
    assert expected in run_cli("predict", "aml", "--manifest", manifest_path, "--json").records


def test_curl_produces_same_result(service, tube_paths, expected):
    command = ["curl", "-sS", "--noproxy", "*", f"{service.base_url}/v1/predict?model=aml&case={CASE_ID}"]
    for tube, path in tube_paths.items():
        command += ["-F", f"{tube}=@{path}"]
    assert json.loads(subprocess.check_output(command)) == expected


def test_pyfunc_produces_same_result(tube_paths, expected):
    mlflow.set_tracking_uri(get_tracking_uri())
    contents = [path.read_bytes() for path in tube_paths.values()]
    table = pd.DataFrame({"sample": contents, "tube": list(tube_paths), "case": CASE_ID})
    assert mlflow.pyfunc.load_model("models:/aml@champion").predict(table) == [expected]


def test_mlflow_model_server_produces_same_result(tube_paths, expected):
    port = find_free_port()
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", "models:/aml/1", "--env-manager", "local"]
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "MLFLOW_TRACKING_URI": get_tracking_uri(), "PATH": search_path}
    rows = [
        {"sample": base64.b64encode(path.read_bytes()).decode(), "tube": tube, "case": CASE_ID}
        for tube, path in tube_paths.items()
    ]
    with run_server([*command, "--port", str(port)], environment, port, "/ping") as client:
        for input_key in ("dataframe_records", "inputs"):
            assert client.post("/invocations", json={input_key: rows}).json() == {"predictions": [expected]}
