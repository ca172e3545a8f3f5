import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import cytoserve
from cytoserve.data.simulation import CHANNELS
from cytoserve.engine.backends.devices import choose_device
from cytoserve.engine.predictor import _read_sources
from cytoserve.errors import CytoserveError

COVARIATES = {"age": 50, "sex": "F"}


def test_path_bytes_and_data_frame_produce_same_result(predictor, specimen, tmp_path):
    path = tmp_path / "new.fcs"
    path.write_bytes(specimen.to_fcs())
    compensated_events = specimen.events.copy()
    compensated_events[:, 3:-1] = compensated_events[:, 3:-1] @ np.linalg.inv(specimen.spillover.matrix)
    table = pd.DataFrame(compensated_events, columns=[channel.name for channel in CHANNELS])
    path_result = predictor.predict(path)
    table_result = predictor.predict(table, compensated=True)
    assert path_result.to_dict() == predictor.predict(path.read_bytes()).to_dict()
    assert table_result.prediction.probabilities == pytest.approx(path_result.prediction.probabilities, abs=1e-4)
    np.testing.assert_allclose(table_result.cell_scores, path_result.cell_scores, atol=1e-4)


@pytest.mark.parametrize(
    ("source", "code", "expected_text"),
    [
        (pd.DataFrame(), "empty_sample", "the sample: the event table is empty"),
        (np.zeros((10, 3)), "bad_table", "the sample: an array has no column names"),
    ],
)
def test_source_without_columns_is_rejected(source, code, expected_text):
    with pytest.raises(CytoserveError, match=expected_text) as raised:
        _read_sources(source, "the sample", compensated=False)
    assert raised.value.code == code


def test_tubes_are_identified_by_name_or_by_markers(two_tubes):
    predictor = cytoserve.load("tubes")
    paths = {tube: two_tubes.with_name(f"Zebedee1_{tube}.fcs") for tube in "AB"}
    result = predictor.predict(paths, covariates=COVARIATES)
    assert result.to_dict() == predictor.predict([paths["B"], paths["A"]], covariates=COVARIATES).to_dict()
    assert result.burden == result.samples[0].burden != result.samples[1].burden


@pytest.mark.parametrize(
    ("tube_by_label", "covariates", "code"),
    [
        ({"A": "A"}, COVARIATES, "missing_tube"),
        ({"A": "B", "B": "A"}, COVARIATES, "missing_markers"),
        ({"A": "A", "C": "B"}, COVARIATES, "unknown_tube"),
        ({"A": "A", "a": "A"}, COVARIATES, "duplicate_sample"),
        ({"A": "A", "B": "B"}, {"age": 50}, "missing_covariate"),
        ({"A": "A", "B": "B"}, {"age": "old", "sex": "f"}, "bad_covariate"),
        ({"A": "A", "B": "B"}, {"age": 50, "sex": "x"}, "bad_covariate"),
    ],
)
def test_incomplete_or_inconsistent_case_is_rejected(two_tubes, tube_by_label, covariates, code):
    paths = {label: two_tubes.with_name(f"Zebedee1_{tube}.fcs") for label, tube in tube_by_label.items()}
    with pytest.raises(CytoserveError) as raised:
        cytoserve.load("tubes").predict(paths, covariates=covariates)
    assert raised.value.code == code


def test_cpu_serving_does_not_import_torch(cll):
    script = (
        "import sys, cytoserve, cytoserve.serving.service\n"
        f"cytoserve.load('cll', 'cpu').predict({str(cll.with_name('S001.fcs'))!r})\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_missing_gpu_raises_instead_of_falling_back_to_cpu():
    with pytest.raises(CytoserveError, match="cuda:99") as raised:
        choose_device("cuda:99")
    assert raised.value.code == "no_gpu"
