import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings

import cytoserve  # noqa: F401  (disables telemetry before any other library is imported)
from tests.support import cohorts
from tests.support.commands import run_cli
from tests.support.reports.browser import browser, page  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """`CYTOSERVE_HOME` for the session, because creating a registry takes seconds. Tests use distinct model names."""
    directory = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("CYTOSERVE_HOME", str(directory))
        monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
        yield directory


@pytest.fixture(scope="session")
def real_data():
    """The directory of the public cohorts. Without it the test is skipped, or fails under `CYTOSERVE_REQUIRE_DATA`."""
    directory = os.environ.get("CYTOSERVE_DATA")
    if directory and Path(directory).is_dir():
        return Path(directory).resolve()
    abort_test = pytest.fail if os.environ.get("CYTOSERVE_REQUIRE_DATA") else pytest.skip
    return abort_test("This test requires the public cohorts: set CYTOSERVE_DATA to their directory.")


@pytest.fixture(scope="session")
def cll(tmp_path_factory):
    """The manifest path of a simulated cohort, on which the model `cll` is trained and registered."""
    from cytoserve.data.simulation import write_cohort

    manifest_path = write_cohort(tmp_path_factory.mktemp("cll"), subject_count=12, cell_count=3000)
    options = ["--folds", 3, *cohorts.FAST_CSNN_OPTIONS]
    command_result = run_cli("train", manifest_path, "--model", "csnn-reg", "--name", "cll", *options)
    assert command_result.status == 0, command_result.stderr
    return manifest_path


@pytest.fixture(scope="session")
def follow_up(cll, tmp_path_factory):
    """A new patient for the model `cll`: the paths `diagnostic`, `positive` (with `burden`), `lower` and `negative`."""
    from cytoserve.data.simulation import simulate_specimen

    directory = tmp_path_factory.mktemp("follow-up")
    burdens = {"diagnostic": 0.5, "positive": 0.1, "lower": 0.03, "negative": 0.0}
    paths = {name: directory / f"{name}.fcs" for name in burdens}
    for name, burden in burdens.items():
        # The same seed generates the same donor and clone.
        paths[name].write_bytes(simulate_specimen(np.random.default_rng(101), 6000, burden).to_fcs())
    return SimpleNamespace(**paths, burden=burdens["positive"])


@pytest.fixture(scope="session")
def two_tubes(tmp_path_factory):
    """The manifest path of a two-tube cohort with covariates, on which the model `tubes` is trained and registered."""
    manifest_path = cohorts.write_two_tube_cohort(tmp_path_factory.mktemp("tubes"))
    options = ["--covariates", "age,sex", "--folds", 3, *cohorts.FAST_CSNN_OPTIONS]
    command_result = run_cli("train", manifest_path, "--model", "csnn-class", "--name", "tubes", *options)
    assert command_result.status == 0, command_result.stderr
    return manifest_path


@pytest.fixture(scope="session")
def service(home):
    """An HTTP client of a `cytoserve serve` subprocess."""
    from cytoserve.serving.launcher import find_free_port, run_server

    port = find_free_port()
    environment = {**os.environ, "CYTOSERVE_MAX_UPLOAD_MB": "16"}
    with run_server([sys.executable, "-m", "cytoserve", "serve", "--port", str(port)], environment, port) as client:
        yield client


@pytest.fixture(scope="session")
def unsafe_sample_path(tmp_path_factory):
    """The path of a sample for the model `unsafe-names`. The file name, markers and label need escaping."""
    from tests.support.reports.unsafe_names import register_unsafe_names_model

    return register_unsafe_names_model(tmp_path_factory.mktemp("unsafe-names"))
