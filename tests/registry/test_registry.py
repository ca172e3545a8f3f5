"""Registration, lookup and loading of models, and the pyfunc interface."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import mlflow
import pandas as pd
import pytest

import cytoserve
from cytoserve.engine.predictor import Predictor
from cytoserve.errors import CytoserveError, InputError, get_interface
from cytoserve.registry import publishing, schema
from cytoserve.registry.client import Registry
from cytoserve.registry.serialization import load_model, save_model
from cytoserve.workflows import pipeline
from tests.support.cohorts import FAST_CSNN_OPTIONS
from tests.support.commands import run_cli
from tests.support.processes import PROJECT_ROOT


def train_model(manifest, name):
    return run_cli("train", manifest, "--model", "csnn-class", "--name", name, "--folds", 0, *FAST_CSNN_OPTIONS)


def load_pyfunc_model(reference):
    mlflow.set_tracking_uri(Registry().uri)
    return mlflow.pyfunc.load_model(f"models:/{reference}")


def test_first_version_is_champion_until_another_is_promoted(cll):
    assert [train_model(cll, "twice").status for _ in range(2)] == [0, 0]
    references = ("twice", "twice@champion", "twice/2")
    assert [cytoserve.load(reference).identity.version for reference in references] == [1, 1, 2]
    assert run_cli("promote", "twice/2").status == 0
    result = cytoserve.load("twice").predict(cll.with_name("S001.fcs"))
    assert (result.model.version, result.prediction.calibrated) == (2, False)
    versions = [model for model in run_cli("models", "--json").records[0]["models"] if model["name"] == "twice"]
    assert [(model["version"], model["aliases"]) for model in versions] == [(1, []), (2, ["champion"])]


@pytest.mark.parametrize(
    ("reference", "code"),
    [
        *[(reference, "model_not_found") for reference in ("nobody", "cll/99", "cll@nothing")],
        *[(reference, "bad_reference") for reference in ("", "../cll", "models:/cll/1", "cll/one", "a'b")],
    ],
)
def test_load_rejects_unknown_or_malformed_reference(cll, reference, code):
    with pytest.raises(CytoserveError) as raised:
        cytoserve.load(reference)
    assert raised.value.code == code


@pytest.mark.parametrize(
    ("module", "function_name"),
    [(pipeline, "export_network"), (publishing, "save_model"), (publishing, "_record_identity")],
)
def test_interrupted_training_registers_nothing(cll, monkeypatch, module, function_name):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(module, function_name, raise_interrupt)
    assert train_model(cll, "interrupted").status != 0
    assert "interrupted" not in {model.name for model in Registry().client.search_registered_models()}


def test_run_contains_settings_metrics_plots_and_fingerprint(cll):
    client = Registry().client
    run = client.get_run(client.get_model_version("cll", "1").run_id)
    assert run.data.params["settings.steps"] == "60"
    assert run.data.params["cohort.fingerprint"] == cytoserve.load("cll").card.training.fingerprint
    assert {"auc", "auc_low", "auc_high", "brier", "burden_error"} <= run.data.metrics.keys()
    artifact_paths = {artifact.path for artifact in client.list_artifacts(run.info.run_id)}
    assert {"roc.png", "calibration.png", "burden.png"} <= artifact_paths
    assert "auc" in {metric.key for metric in client.get_logged_model(run.outputs.model_outputs[0].model_id).metrics}


def test_registry_contains_no_pickle_subject_name_or_file_name(two_tubes, home):
    paths = [path for path in home.rglob("*") if path.is_file()]
    assert any(path.suffix == ".onnx" for path in paths)
    assert not [path for path in paths if path.suffix == ".pkl" or b"Zebedee" in path.read_bytes()]


def test_pyfunc_accepts_ragged_samples_and_matches_predictor(cll):
    paths = [cll.with_name(f"S00{number}.fcs") for number in (1, 2, 3)]
    model_input = pd.DataFrame({"sample": [path.read_bytes() for path in paths]})
    results = load_pyfunc_model("cll@champion").predict(model_input, {"cells": True})
    assert results == [cytoserve.load("cll").predict(path, sha256=True).to_dict(cells=True) for path in paths]


def test_pyfunc_groups_rows_into_cases_with_covariates(two_tubes):
    rows = pd.read_csv(two_tubes).head(4)
    rows = rows.assign(case=rows.subject, sample=[two_tubes.with_name(name).read_bytes() for name in rows.file])
    results = load_pyfunc_model("tubes/1").predict(rows[["sample", "case", "tube", "age", "sex"]])
    assert results == run_cli("predict", "tubes", "--manifest", two_tubes, "--json").records[:2]


def test_pyfunc_never_opens_a_path(cll):
    with pytest.raises(mlflow.MlflowException, match="unknown_format"):
        load_pyfunc_model("cll/1").predict(pd.DataFrame({"sample": [str(cll.with_name("S001.fcs")).encode()]}))


def test_pyfunc_uses_mlflow_interface(cll, monkeypatch):
    def raise_interface_name(*_, **__):
        raise InputError("bad_request", get_interface().name)

    model = load_pyfunc_model("cll/1")
    monkeypatch.setattr(Predictor, "predict_case", raise_interface_name)
    with pytest.raises(mlflow.MlflowException, match="bad_request: MLFLOW"):
        model.predict(pd.DataFrame({"sample": [cll.with_name("S001.fcs").read_bytes()]}))


def test_corrupt_or_newer_model_is_rejected(cll, tmp_path):
    registry = Registry()
    model = registry.fetch_model(registry.resolve_version("cll"))
    save_model(model, tmp_path)
    graph_path = tmp_path / "tube1.cells.onnx"
    graph_path.write_bytes(graph_path.read_bytes()[:-1] + b"\x07")
    with pytest.raises(CytoserveError, match="checksum") as raised:
        load_model(tmp_path)
    assert raised.value.code == "broken_model"

    with mock.patch.object(schema, "FORMAT_VERSION", 99):
        save_model(model, tmp_path)
    with pytest.raises(CytoserveError, match="99") as raised:
        load_model(tmp_path)
    assert raised.value.code == "newer_model"


def test_mlflow_run_trains_and_registers_in_project_run(cll):
    registry = Registry()
    environment = {
        **os.environ,
        "MLFLOW_TRACKING_URI": registry.uri,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    parameters = {"cohort": cll, "name": "project", "folds": 2, "options": " ".join(map(str, FAST_CSNN_OPTIONS))}
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "run",
        PROJECT_ROOT,
        "--env-manager=local",
        "--experiment-name=cytoserve",
    ]
    command += [f"-P{name}={value}" for name, value in parameters.items()]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    run = registry.client.get_run(registry.client.get_model_version("project", "1").run_id)
    assert run.data.tags["mlflow.project.entryPoint"] == "main"
    assert run.data.params["training.folds"] == "2"


def test_library_telemetry_is_disabled():
    script = (
        "import json, os, cytoserve, mlflow.telemetry, bentoml._internal.utils.analytics.usage_stats as bentoml\n"
        "onnxruntime = os.environ['ORT_DISABLE_TELEMETRY']\n"
        "print(json.dumps([mlflow.telemetry.get_telemetry_client(), bentoml.do_not_track(), onnxruntime]))"
    )
    # MLflow disables its telemetry when it detects pytest or CI variables.
    environment = {"PATH": os.environ["PATH"]}
    assert json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment)) == [None, True, "1"]
