"""One registered longitudinal cytoGPNet model: its posterior, accuracy, marker masks and uncertainty."""

import base64
import json

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from sklearn.metrics import roc_auc_score

import cytoserve
from cytoserve.data.case import Case, CaseSample
from cytoserve.engine.backends.devices import create_backends
from cytoserve.engine.predictor import Predictor
from cytoserve.engine.scoring import CaseScorer
from cytoserve.errors import InputError
from cytoserve.models.card import DRAWS, VARIANCE, TrainedModel
from cytoserve.models.cytogpnet.network import ProcessNetwork
from cytoserve.models.cytogpnet.process import SparseProcess
from cytoserve.models.cytogpnet.settings import ProcessSettings
from cytoserve.models.variants import VARIANTS
from cytoserve.registry.client import Registry
from cytoserve.registry.location import get_tracking_uri
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions, TrainingOptions
from cytoserve.training.fit import fit_models
from tests.support import cohorts, longitudinal
from tests.support.commands import run_cli
from tests.support.longitudinal import MARKERS, SIGNAL_MARKERS, VISITS, write_longitudinal_cohort

CYTOGPNET = VARIANTS["cytogpnet"]
HELPER_T_GATE = "CD3>1000 & CD4>1000"
B_CELL_GATE = "CD19>1000"


def simulate_cohort(directory, **parameters):
    return load_cohort(write_longitudinal_cohort(directory, **parameters), CYTOGPNET, CohortOptions())


def compute_auc(scorer: CaseScorer, cohort, visit=None):
    """Return the AUC on `cohort`, using only the samples of `visit` unless it is None."""
    log_odds = []
    for labelled_case in cohort.cases:
        case = Case([sample for sample in labelled_case.case.samples if visit in (None, sample.visit)])
        log_odds.append(np.diff(scorer.score_case(case).logits[0])[0])
    return roc_auc_score(cohort.labels, log_odds)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """The manifest of the model `course`, which this fixture trains and registers."""
    manifest = write_longitudinal_cohort(tmp_path_factory.mktemp("course"), subject_count=40)
    settings = ["--set", "mask_steps=40", "--set", f"mask_cells={HELPER_T_GATE},{B_CELL_GATE}"]
    result = run_cli(
        "train", manifest, "--model", "cytogpnet", "--name", "course", "--folds", 0, "--jobs", 1, *settings
    )
    assert result.status == 0, result.stderr
    return manifest


@pytest.fixture(scope="module")
def predictor(manifest):
    return cytoserve.load("course")


@pytest.fixture(scope="module")
def stored_model(manifest):
    registry = Registry()
    return registry.fetch_model(registry.resolve_version("course"))


@pytest.fixture(scope="module")
def network(stored_model: TrainedModel):
    state = safetensors.torch.load(stored_model.weights[0].safetensors)
    return ProcessNetwork.restore(stored_model.card.tubes[0].shape, ProcessSettings(), state).requires_grad_(False)


@pytest.fixture(scope="module")
def held_out_cohort(tmp_path_factory):
    return simulate_cohort(tmp_path_factory.mktemp("held_out"), subject_count=100, seed=1)


@pytest.fixture(scope="module")
def files(manifest):
    """The FCS bytes of a responder's first and last visits, by form field name."""
    return {f"@{VISITS[index]}": (manifest.parent / f"s1_{index}.fcs").read_bytes() for index in (0, 2)}


@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
def test_served_mean_and_variance_match_gpytorch_at_all_input_scales(stored_model, network: ProcessNetwork, device):
    cells = torch.randn(len(MARKERS), 600, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 3, 600)
    with torch.no_grad():
        expected = SparseProcess.from_posterior(network.posterior).eval()(network.encode_cells(cells).T)
    assert expected.variance.min() < 0.9
    assert expected.variance[-1] == pytest.approx(1, abs=0.01)
    (backend,) = create_backends(stored_model, device)
    inputs = backend.arrays.to_device(cells.numpy())
    np.testing.assert_allclose(backend.run_cells(inputs)[0], expected.mean, atol=1e-4)
    np.testing.assert_allclose(backend.run_uncertainty(VARIANCE, inputs)[0], expected.variance.detach(), atol=1e-4)


def test_training_draws_have_gpytorch_mean_and_variance(network: ProcessNetwork):
    process = SparseProcess.from_posterior(network.posterior)
    latent = torch.linspace(-4, 4, 80).reshape(4, 20)
    point_count = len(network.posterior.points)
    noise = torch.eye(point_count + 2)[:, 1:]  # A zero row, then one unit vector per noise source.
    with torch.no_grad():
        draws = process.draw_values(latent, noise[:, :point_count], noise[:, point_count:])
        expected = process.eval()(latent.T)
        torch.testing.assert_close(draws[0], expected.mean, atol=1e-4, rtol=0)
        torch.testing.assert_close((draws[1:] - draws[0]).square().sum(0), expected.variance, atol=1e-4, rtol=0)


def test_first_draw_equals_cell_function(network: ProcessNetwork):
    cells = torch.linspace(-2, 2, 50 * len(MARKERS)).reshape(len(MARKERS), -1)
    torch.testing.assert_close(network.uncertainty()[DRAWS](cells)[:, 0], network.cells(cells), atol=1e-4, rtol=1e-4)


def test_change_between_visits_is_detected_without_single_visit_signal(predictor, held_out_cohort):
    assert compute_auc(predictor, held_out_cohort) >= 0.9
    for visit in VISITS:
        assert compute_auc(predictor, held_out_cohort, visit) == pytest.approx(0.5, abs=0.17)  # 3 standard errors.


@pytest.mark.parametrize(
    "reduction", [{"retained_fraction": 0.5}, {"missing_fraction": 0.1}], ids=["half_cells", "missing_visits"]
)
def test_auc_drops_under_005_with_reduced_data(predictor, held_out_cohort, reduction, tmp_path):
    training_cohort = simulate_cohort(tmp_path / "training", subject_count=41, **reduction)
    cases = np.arange(1, len(training_cohort.cases))
    (model,) = fit_models(training_cohort, [cases], CYTOGPNET, ProcessSettings(), TrainingOptions(jobs=1))
    reduced_cohort = simulate_cohort(tmp_path / "held_out", subject_count=100, seed=1, **reduction)
    assert compute_auc(model.create_scorer(), reduced_cohort) > compute_auc(predictor, held_out_cohort) - 0.05


def test_mask_ranks_planted_markers_first_in_changing_visits_and_cells(manifest):
    (record,) = run_cli("explain", "course", "--json").records
    assert sorted(list(record["marker_importances"])[:2]) == SIGNAL_MARKERS
    tables = {
        table["title"]: pd.DataFrame(table["rows"], columns=table["columns"]).set_index("marker")
        for table in record["tubes"][0]["tables"]
    }
    assert tables["Marker mask in all cells"]["all visits"].to_dict() == record["marker_importances"]
    helper_t_mask = tables[f"Marker mask in {HELPER_T_GATE}"].loc[SIGNAL_MARKERS]
    b_cell_mask = tables[f"Marker mask in {B_CELL_GATE}"].loc[SIGNAL_MARKERS]
    assert (helper_t_mask[["visit day 0", "visit day 28"]] > 0.5).all(axis=None)
    assert (helper_t_mask["visit day 7"] < helper_t_mask["visit day 28"]).all()
    assert (b_cell_mask["all visits"] < 0.5).all()
    assert f"Marker mask in {HELPER_T_GATE}" in run_cli("explain", "course").stdout


def test_interval_contains_probability_and_widens_out_of_distribution(predictor: Predictor):
    def measure_interval_width(visit_events):
        samples = [
            CaseSample(cohorts.make_sample(events, cohorts.make_channels(MARKERS)), visit=visit)
            for events, visit in zip(visit_events, VISITS, strict=True)
        ]
        prediction = predictor.predict_case(Case(samples)).prediction
        low, high = prediction.interval["1"]
        assert low <= prediction.probabilities["1"] <= high
        return high - low

    rng = np.random.default_rng(3)
    subjects = [longitudinal.simulate_visits(rng, subject % 2, 5000) for subject in range(6)]
    in_distribution_width = np.mean([measure_interval_width(visit_events) for visit_events in subjects])
    for visit_events in subjects:
        for events in visit_events:
            events[:, np.isin(MARKERS, ["CD4", "CD8", "CD19", "CD56"])] += 4000  # No training cell has two of these.
    assert np.mean([measure_interval_width(visit_events) for visit_events in subjects]) > 2 * in_distribution_width


def test_missing_visit_is_reported_and_unknown_visit_is_rejected(predictor: Predictor, files):
    result = predictor.predict(files)
    assert (result.prediction.label, result.to_dict()["missing_visits"]) == ("1", ["day 7"])
    with pytest.raises(InputError, match=r"day 9.*day 0, day 7, day 28"):
        predictor.predict({"@day 9": files["@day 0"]})


def test_all_interfaces_return_same_variances_on_request(predictor: Predictor, manifest, files, service, tmp_path):
    assert predictor.predict(files).cell_variances is None
    result = predictor.predict(files, sha256=True, variance=True)
    expected = result.to_dict(cells=True)
    assert result.cell_variances.shape == result.cell_scores.shape
    assert (result.cell_variances > 0).all()

    query = {"model": "course", "variance": True}
    assert service.post("/v1/predict", params=query, files=files).json() == expected
    headers = {"Accept": "application/vnd.apache.arrow.stream"}
    response = service.post("/v1/predict", params=query, files=files, headers=headers)
    table = pa.ipc.open_stream(response.content).read_all()
    np.testing.assert_array_equal(table["variance"], result.cell_variances)
    assert json.loads(table.schema.metadata[b"result"]) == result.to_dict()

    mlflow.set_tracking_uri(get_tracking_uri())
    frame = pd.DataFrame({"sample": map(base64.b64encode, files.values()), "visit": [name[1:] for name in files]})
    assert mlflow.pyfunc.load_model("models:/course@champion").predict(frame, {"variance": True}) == [expected]

    rows = [[manifest.parent / f"s1_{index}.fcs", "s1", VISITS[index]] for index in (0, 2)]
    case_manifest = cohorts.write_table(tmp_path / "case.csv", [["file", "subject", "visit"], *rows])
    output = run_cli("predict", "course", "--manifest", case_manifest, "--cells", tmp_path, "--variance").stdout
    assert "95% interval" in output
    assert "day 7" in output
    written_variances = pq.read_table(tmp_path / "s1_0.parquet")["variance"]
    np.testing.assert_array_equal(written_variances, result.samples[0].cell_variances)
