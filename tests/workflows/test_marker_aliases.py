"""A marker's spelling can be given at prediction, in every interface."""

from dataclasses import replace

import mlflow
import numpy as np
import pandas as pd
import pytest

import cytoserve
from cytoserve.client import Client
from cytoserve.data.io.fcs.writer import write_fcs
from cytoserve.data.simulation import CHANNELS, simulate_specimen
from cytoserve.errors import InputError
from cytoserve.registry.client import Registry
from tests.support import cohorts
from tests.support.commands import run_cli

ALIAS = "CD19=B4"


def write_specimen(path, seed, burden, **changes):
    """Write a simulated specimen in which the channel of CD19 has the field values `changes`."""
    specimen = simulate_specimen(np.random.default_rng(seed), 3000, burden)
    channels = [replace(channel, **changes) if channel.marker == "CD19" else channel for channel in CHANNELS]
    detectors = {
        old_channel.detector: new_channel.detector for old_channel, new_channel in zip(CHANNELS, channels, strict=True)
    }
    spillover = replace(specimen.spillover, detectors=[detectors[name] for name in specimen.spillover.detectors])
    path.write_bytes(write_fcs(specimen.events, channels, spillover))
    return path


@pytest.fixture(scope="module")
def predictor(cll):
    return cytoserve.load("cll/1")


@pytest.fixture
def expected(predictor, tmp_path):
    result = predictor.predict(write_specimen(tmp_path / "original.fcs", 100, 0.2))
    return pytest.approx(result.burden.fraction)


@pytest.fixture
def renamed_path(tmp_path):
    return write_specimen(tmp_path / "renamed.fcs", 100, 0.2, marker="B4")


def test_python_and_pyfunc_accept_alias(predictor, renamed_path, expected):
    with pytest.raises(InputError, match=r'alias=\{"CD19"'):
        predictor.predict(renamed_path)
    assert predictor.predict(renamed_path, alias={"CD19": "B4"}).burden.fraction == expected
    frame = pd.DataFrame({"sample": [renamed_path.read_bytes()]})
    mlflow.set_tracking_uri(Registry().uri)
    (record,) = mlflow.pyfunc.load_model("models:/cll/1").predict(frame, {"alias": [ALIAS]})
    assert record["burden"]["fraction"] == expected


def test_client_and_service_accept_alias(service, renamed_path, expected):
    with Client(str(service.base_url)) as client:
        assert client.predict("cll/1", renamed_path, alias={"CD19": "B4"})["burden"]["fraction"] == expected
    response = service.post("/v1/predict?model=cll/1&alias=CD19", content=renamed_path.read_bytes())
    assert response.json()["error"]["code"] == "bad_option"


def test_commands_accept_alias(renamed_path, expected, tmp_path):
    (record,) = run_cli("predict", "cll/1", renamed_path, "--alias", ALIAS, "--json").records
    assert record["burden"]["fraction"] == expected
    assert run_cli("report", "cll/1", renamed_path, "--alias", ALIAS, "--out", tmp_path).status == 0


def test_validation_and_promotion_accept_alias(cll, tmp_path):
    rows = [["file", "subject", "label"]]
    for index in range(4):
        path = write_specimen(tmp_path / f"{index}.fcs", 200 + index, 0.3 * (index % 2), marker="B4")
        rows.append([path.name, index, "cll" if index % 2 else "healthy"])
    manifest_path = cohorts.write_table(tmp_path / "manifest.csv", rows)
    for _ in range(2):
        cytoserve.train(cll, model="means-lr", folds=0, name="spellings")
    (record,) = run_cli("validate", "spellings/1", manifest_path, "--alias", ALIAS, "--out", tmp_path, "--json").records
    assert record["cases"] == 4
    arguments = ["promote", "spellings/2", "--manifest", manifest_path, "--dry-run"]
    assert "--marker-alias" in run_cli(*arguments, "--alias", ALIAS).stderr
    assert run_cli(*arguments, "--marker-alias", ALIAS).status == 0


def test_marker_on_other_detector_is_flagged(predictor, tmp_path):
    result = predictor.predict(write_specimen(tmp_path / "moved.fcs", 100, 0.2, detector="BUV395-A"))
    (flag,) = (flag for flag in result.flags if flag.code == "other_detector")
    assert "CD19 from BUV395-A" in flag.message
