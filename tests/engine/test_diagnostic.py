"""Prediction with a patient's diagnostic sample, for a leukaemia that training never saw."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import cytoserve
from cytoserve.data.io.fcs.writer import write_fcs
from cytoserve.engine import burdens, diagnostic
from cytoserve.engine.predictor import Predictor
from cytoserve.registry.serialization import save_model
from tests.support import cohorts
from tests.support.leukaemias import simulate_marrow, write_patient_cohort

CELL_COUNT = 40_000
NEW_PHENOTYPE = {"CD34": 4.0, "CD8": 3.0, "CD45": 2.5}
OTHER_PHENOTYPE = {"CD34": 4.0, "CD19": 4.0, "CD3": 3.5, "CD45": 2.0}


@pytest.fixture(scope="module")
def training_result(tmp_path_factory):
    manifest = write_patient_cohort(tmp_path_factory.mktemp("patients"))
    return cytoserve.train(manifest, "csnn-mrd", folds=3, jobs=1, set={"steps": 450, "hidden": (32, 32)})


@pytest.fixture(scope="module")
def model(training_result):
    return training_result.predictor


def make_specimen(seed, burden, phenotype=NEW_PHENOTYPE, cell_count=CELL_COUNT):
    return cohorts.make_sample(simulate_marrow(np.random.default_rng(seed), cell_count, burden, phenotype))


DIAGNOSTIC = make_specimen(100, 0.4, cell_count=5000)


def list_flag_codes(result):
    return [flag.code for flag in result.flags]


def test_limits_are_derived_from_held_out_phenotypes(model):
    assert model.card.tubes[0].limits.unseen_phenotype_count == 6


def test_cohort_model_detects_unseen_phenotype_within_its_interval(model):
    burden = model.predict(make_specimen(1, 0.02)).burden
    assert (burden.reference, burden.status in ("detected", "quantified")) == ("cohort", True)
    assert 0 < burden.interval[0] <= 0.02 <= burden.interval[1]


def test_diagnostic_sample_measures_small_burden_and_marks_its_cells(model):
    result = model.predict(make_specimen(2, 0.003), diagnostic=DIAGNOSTIC)
    assert (result.prediction.label, result.burden.reference) == ("disease", "diagnostic")
    assert result.burden.fraction == pytest.approx(0.003, rel=0.15)
    assert average_precision_score(np.arange(CELL_COUNT) < 120, result.cell_scores) > 0.95
    assert result.to_dict()["samples"][0]["diagnostic_sha256"] == DIAGNOSTIC.sha256


@pytest.mark.parametrize("seed", [3, 4, 5])
def test_blank_is_negative_with_diagnostic_sample(model, seed):
    result = model.predict(make_specimen(seed, 0), diagnostic=DIAGNOSTIC)
    assert (result.prediction.label, result.burden.status) == ("healthy", "not_detected")
    assert result.burden.fraction < result.burden.lob < result.burden.lod < 0.003


@pytest.mark.parametrize("normal_phenotype", [{"CD8": 3.0, "CD45": 4.5}, {"CD34": 1.5, "CD45": 4.5}])
def test_patient_normal_population_in_diagnostic_sample_is_not_counted_as_disease(model, normal_phenotype):
    def make_patient_specimen(seed, burden):
        rng = np.random.default_rng(seed)
        normal_population = simulate_marrow(rng, 2000, 1, normal_phenotype)
        return cohorts.make_sample(np.vstack([simulate_marrow(rng, 18_000, burden, NEW_PHENOTYPE), normal_population]))

    patient_diagnostic = make_patient_specimen(20, 0.2)
    blank, positive = (
        model.predict(make_patient_specimen(21, burden), diagnostic=patient_diagnostic) for burden in (0, 0.01)
    )
    assert blank.burden.status == "not_detected"
    assert (positive.burden.reference, positive.burden.fraction) == ("diagnostic", pytest.approx(0.009, rel=0.2))


def test_changed_phenotype_is_detected_by_cohort_model(model):
    result = model.predict(make_specimen(6, 0.03, OTHER_PHENOTYPE), diagnostic=DIAGNOSTIC)
    assert (result.prediction.label, result.burden.reference) == ("disease", "cohort")
    assert "phenotype_change" in list_flag_codes(result)


def test_burden_above_cohort_interval_is_retained_and_flagged(model, monkeypatch):
    specimen = make_specimen(2, 0.003)
    result = model.predict(specimen, diagnostic=DIAGNOSTIC)
    assert "diagnostic_excess" not in list_flag_codes(result)
    cohort_burden = replace(result.burden, fraction=0.0, interval=[0.0, 0.001], status="not_detected")
    estimates = iter([cohort_burden, result.burden])
    monkeypatch.setattr(burdens, "estimate_burden", lambda *_: next(estimates))
    flagged_result = model.predict(specimen, diagnostic=DIAGNOSTIC)
    assert (flagged_result.prediction.label, flagged_result.burden) == ("disease", result.burden)
    assert "diagnostic_excess" in list_flag_codes(flagged_result)


def test_healthy_diagnostic_sample_sets_flag_and_withholds_negative(model):
    result = model.predict(make_specimen(7, 0), diagnostic=make_specimen(8, 0, cell_count=5000))
    assert (result.prediction.label, list_flag_codes(result)) == ("indeterminate", ["no_diagnostic_population"])


def test_fit_is_deterministic_and_cached_by_content(training_result, model, monkeypatch):
    specimen, fit_counts = make_specimen(2, 0.003), []
    fit_diagnostic = diagnostic.fit_diagnostic
    monkeypatch.setattr(diagnostic, "fit_diagnostic", lambda *args: fit_counts.append(1) or fit_diagnostic(*args))
    other = Predictor.from_model(training_result.model)
    results = [other.predict(specimen, diagnostic=make_specimen(100, 0.4, cell_count=5000)) for _ in range(2)]
    assert len(fit_counts) == 1
    assert results[0].to_dict() == results[1].to_dict() == model.predict(specimen, diagnostic=DIAGNOSTIC).to_dict()


def test_torch_backend_produces_same_burden(training_result, model):
    specimen, on_torch = make_specimen(2, 0.003), Predictor.from_model(training_result.model, "torch-cpu")
    expected = model.predict(specimen, diagnostic=DIAGNOSTIC).burden.fraction
    assert on_torch.predict(specimen, diagnostic=DIAGNOSTIC).burden.fraction == pytest.approx(expected, rel=0.03)


def test_stored_model_uses_diagnostic_sample_without_training_libraries(training_result, tmp_path):
    save_model(training_result.model, tmp_path)
    (tmp_path / "a.fcs").write_bytes(write_fcs(DIAGNOSTIC.events.matrix, DIAGNOSTIC.channels))
    script = (
        "import sys; from pathlib import Path; from cytoserve.registry.serialization import load_predictor\n"
        "result = load_predictor(Path(), 'cpu', None, None).predict('a.fcs', diagnostic='a.fcs')\n"
        "print(result.burden.reference, round(result.burden.fraction, 1),"
        " {'torch', 'sklearn', 'scipy.stats'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "diagnostic 0.4 set()\n"


def test_model_without_limits_rejects_diagnostic_sample(two_tubes):
    files = [two_tubes.with_name(f"Zebedee1_{tube}.fcs") for tube in "AB"]
    with pytest.raises(cytoserve.CytoserveError) as raised:
        cytoserve.load("tubes").predict(files, covariates={"age": 50, "sex": "f"}, diagnostic=files)
    assert raised.value.code == "no_diagnostic_support"


def test_two_diagnostic_samples_of_one_tube_are_rejected(model):
    with pytest.raises(cytoserve.CytoserveError) as raised:
        model.predict(make_specimen(2, 0), diagnostic=[DIAGNOSTIC, make_specimen(9, 0.4, cell_count=1000)])
    assert raised.value.code == "duplicate_sample"
