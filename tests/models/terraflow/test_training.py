"""Complete TerraFlow fits on FCS cohorts, with their findings and predictions."""

import dataclasses

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import expit

import cytoserve
from cytoserve.data.io.fcs.writer import write_fcs
from cytoserve.data.io.reading import read_sample
from cytoserve.errors import InputError
from cytoserve.models.training_set import TrainingSet
from cytoserve.models.variants import VARIANTS
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions, TrainingOptions
from cytoserve.training.fit import fit_models
from cytoserve.training.settings import create_settings
from cytoserve.training.training_data import create_training_set
from tests.support.cohorts import make_channels, make_sample, write_table
from tests.support.commands import run_cli
from tests.support.models import create_predictor
from tests.support.phenotypes import (
    MARKERS,
    PLANTED_PHENOTYPE,
    count_false_findings,
    simulate_phenotype_cells,
    write_phenotype_cohort,
)

SIGMOID = VARIANTS["terraflow"]
BOOLEAN = VARIANTS["terraflow-boolean"]
PANEL = MARKERS[:6]
HEADER = ["file", "subject", "label"]
FAST_SETTINGS = {"elimination_folds": 0, "ridge_folds": 2}


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_phenotype_cohort(tmp_path_factory.mktemp("phenotype"), 40, 1500, len(PANEL))


@pytest.fixture(scope="module")
def data(manifest):
    cohort = load_cohort(manifest, SIGMOID, CohortOptions())
    return create_training_set(cohort, np.arange(40), cohort.tubes[0], [], TrainingOptions())[0]


@pytest.fixture(scope="module")
def registered_findings(manifest):
    """The findings of the model `phenotype`, which this fixture trains and registers."""
    result = run_cli("train", manifest, "--model", "terraflow", "--name", "phenotype", "--folds", 0, "--jobs", 1)
    assert result.status == 0, result.stderr
    return run_cli("explain", "phenotype", "--json").records[0]["tubes"][0]


def fit_model(manifest, variant, **overrides):
    cohort = load_cohort(manifest, variant, CohortOptions())
    settings = create_settings(variant, FAST_SETTINGS | overrides)
    (model,) = fit_models(cohort, [np.arange(len(cohort.cases))], variant, settings, TrainingOptions(jobs=1))
    return model


def build_predictor(model, manifest):
    return create_predictor(model, load_cohort(manifest, VARIANTS[model.spec.variant], CohortOptions()))


def get_findings(model):
    return model.fits[0].findings


def get_table_rows(findings, title):
    (table,) = (table for table in findings["tables"] if table["title"] == title)
    return [dict(zip(table["columns"], row, strict=True)) for row in table["rows"]]


@pytest.mark.parametrize("variant", [SIGMOID, BOOLEAN], ids=lambda variant: variant.name)
@pytest.mark.parametrize("seed", range(2))
def test_phenotype_without_marginal_effects_is_recovered_exactly(variant, seed, tmp_path):
    manifest = write_phenotype_cohort(tmp_path, 40, 1500, 8, seed)
    names = get_findings(fit_model(manifest, variant))["facts"]["findings"]
    assert names[0] == PLANTED_PHENOTYPE
    assert not [name for name in names if set(name.split()) > set(PLANTED_PHENOTYPE.split())]
    assert get_findings(fit_model(manifest, variant, depth=1))["facts"]["findings"] == []


def test_false_finding_rate_is_controlled_on_permuted_labels(tmp_path):
    _, finding_count = count_false_findings(write_phenotype_cohort(tmp_path, 20, 200, 6), SIGMOID, 60, permutations=199)
    assert finding_count <= stats.binom.ppf(0.95, 60, 0.05)


def test_paired_design_detects_response_smaller_than_subject_variation(tmp_path):
    rng = np.random.default_rng(0)
    paired_rows = [HEADER]
    unpaired_rows = [HEADER]
    for subject, fraction in enumerate(rng.uniform(0.1, 0.8, 12)):
        for label, increase in {"control": 0, "stimulated": 0.06}.items():
            is_positive = rng.random((2000, 3)) < [0.5, fraction + increase, 0.5]
            events = (150 * np.sinh(rng.normal(np.where(is_positive, 4.5, 0.5), 0.2))).astype(np.float32)
            file_name = f"{label}{subject}.fcs"
            (tmp_path / file_name).write_bytes(write_fcs(events, make_channels(PANEL[:3])))
            paired_rows.append([file_name, f"s{subject}", label])
            unpaired_rows.append([file_name, file_name, label])
    paired_findings = get_findings(fit_model(write_table(tmp_path / "paired.csv", paired_rows), BOOLEAN))
    unpaired_findings = get_findings(fit_model(write_table(tmp_path / "unpaired.csv", unpaired_rows), BOOLEAN))
    top_row = get_table_rows(paired_findings, "Phenotypes")[0]
    assert (top_row["phenotype"], top_row["finding"], paired_findings["facts"]["paired_subjects"]) == ("PD1+", True, 12)
    assert top_row["pairs higher in class"] == ("12 of 12" if top_row["r"] > 0 else "0 of 12")
    assert unpaired_findings["facts"]["exploratory"]


def test_model_without_signal_uses_top_20_phenotypes_and_is_exploratory(tmp_path):
    write_phenotype_cohort(tmp_path, 40, 300, 12)
    rows = [[f"s{subject}.fcs", f"s{subject}", "ab"[subject // 2 % 2]] for subject in range(0, 40, 2)]
    model = fit_model(write_table(tmp_path / "noise.csv", [HEADER, *rows]), SIGMOID)
    findings = get_findings(model)
    predictor = build_predictor(model, tmp_path / "noise.csv")
    result = predictor.predict(tmp_path / "s1.fcs")
    assert (findings["facts"]["passes_fdr"], findings["facts"]["findings"]) == (False, [])
    assert findings["notes"][0].startswith("Exploratory")
    assert [len(detail.values) for detail in result.details] == [20, 20]
    assert [flag.code for flag in result.flags] == ["exploratory_model"]
    assert predictor.predict(tmp_path / "s0.fcs").prediction.label == "a"


def test_served_abundance_is_root_of_mean_sigmoid_product(manifest, data: TrainingSet):
    low, high = np.quantile(data.cells.numpy(), [0.001, 0.999], axis=0)
    positivity = expit(-9 + 14 * np.clip((data.get_samples()[1].numpy() - low) / (high - low), 0, 1))
    expected = np.mean(positivity[:, 0] * positivity[:, 1] * (1 - positivity[:, 2])) ** (1 / 3)
    abundances = (
        build_predictor(fit_model(manifest, SIGMOID), manifest).predict(manifest.with_name("s1.fcs")).details[0]
    )
    assert str(data.panel.transforms[0]).startswith("logicle")
    assert abundances.values[PLANTED_PHENOTYPE] == pytest.approx(expected, rel=1e-4)


def test_final_fit_adds_findings_without_changing_network(data: TrainingSet):
    def fit_seeded(final):
        torch.manual_seed(0)
        return SIGMOID.family.fit(dataclasses.replace(data, final=final), SIGMOID.family.settings(**FAST_SETTINGS))

    final_fit = fit_seeded(final=True)
    fold_fit = fit_seeded(final=False)
    torch.testing.assert_close(final_fit.network.state_dict(), fold_fit.network.state_dict(), rtol=0, atol=0)
    assert final_fit.findings
    assert not fold_fit.findings


def test_configured_and_estimated_thresholds_gate_as_reported(manifest):
    model = fit_model(manifest, BOOLEAN, thresholds="pd-1=5000")
    rows = get_table_rows(get_findings(model), "Thresholds")
    assert [row["source"] for row in rows] == ["valley", "given", *["valley"] * 4]
    assert rows[1]["threshold"] == 5000
    assert all(250 < row["threshold"] < 3000 for row in rows if row["source"] == "valley")

    sample = read_sample(manifest.with_name("s1.fcs"))
    is_positive = [row["threshold"] for row in rows[:3]] < sample.events.take(np.arange(len(sample)), [0, 1, 2]).T
    expected = np.mean((is_positive == [True, True, False]).all(axis=1))
    fractions = build_predictor(model, manifest).predict(manifest.with_name("s1.fcs")).details[1].values
    assert fractions[PLANTED_PHENOTYPE] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("thresholds", "code", "pattern"),
    [
        ("CD999=5", "bad_setting", "CD999"),
        ("CD4", "bad_setting", "CD4=1500"),
        ("CD4=nan", "bad_setting", "CD4=nan"),
        ("CD4=1,cd4=2", "bad_setting", "two.*cd4"),
        (",".join(f"{marker}=1e9" for marker in PANEL), "no_phenotypes", "units"),
    ],
)
def test_invalid_thresholds_are_rejected(manifest, thresholds, code, pattern):
    with pytest.raises(InputError, match=pattern) as raised:
        fit_model(manifest, BOOLEAN, thresholds=thresholds)
    assert raised.value.code == code


def test_three_class_model_selects_phenotypes_per_class(tmp_path):
    rng = np.random.default_rng(0)

    def simulate_events(label):
        events = simulate_phenotype_cells(rng, 1500, 6, planted=label != "a")
        if label == "c":
            events[:, 5] *= 0.02
        return events

    rows = [HEADER]
    for subject, label in enumerate("abc" * 10):
        (tmp_path / f"{subject}.fcs").write_bytes(write_fcs(simulate_events(label), make_channels(PANEL)))
        rows.append([f"{subject}.fcs", f"s{subject}", label])
    model = fit_model(write_table(tmp_path / "manifest.csv", rows), BOOLEAN)
    assert {0, 2} <= {row["class"] for row in get_table_rows(get_findings(model), "Phenotypes")}
    test_samples = [make_sample(simulate_events(label), make_channels(PANEL)) for label in "abc"]
    predictor = build_predictor(model, tmp_path / "manifest.csv")
    assert [predictor.predict(sample).prediction.label for sample in test_samples] == ["a", "b", "c"]


def test_planted_markers_are_eliminated_last(registered_findings):
    rows = get_table_rows(registered_findings, "Marker elimination")
    aucs = [row["AUC"] for row in rows]
    assert {row["adds"] for row in rows[:3]} == {"CD4", "PD1", "CCR7"}
    assert aucs[0] < 0.75
    assert min(aucs[2:]) > 0.95
    assert rows[2]["folds that kept it"] == "10 of 10"
    assert registered_findings["curves"][0]["lines"]["AUC"] == aucs
    panel_size = next(row["markers"] for row in rows if row["AUC"] >= 0.95 * max(aucs))
    assert registered_findings["facts"]["smallest_panel"] == [row["adds"] for row in rows[:panel_size]]


def test_explain_reports_phenotype_effect_p_value_and_heat_map(registered_findings, tmp_path):
    top_row = get_table_rows(registered_findings, "Phenotypes")[0]
    (heat_map,) = registered_findings["heat_maps"]
    profile = heat_map["values"][heat_map["rows"].index(PLANTED_PHENOTYPE)]
    assert (top_row["phenotype"], top_row["class"], top_row["adjusted p"]) == (PLANTED_PHENOTYPE, "disease", 0.001)
    assert top_row["% in class"] > 2 * top_row["% in others"]
    assert min(profile[:2]) > 70
    assert max(profile[2:]) < 35
    lines = run_cli("explain", "phenotype", "--out", tmp_path).stdout.splitlines()
    assert any(line.split()[:4] == [*PLANTED_PHENOTYPE.split(), "disease"] for line in lines)
    assert (tmp_path / "02-markers-within-each-phenotype.png").exists()


def test_prediction_details_list_exactly_selected_phenotypes(registered_findings, manifest):
    result = cytoserve.load("phenotype").predict(manifest.with_name("s1.fcs"))
    expected_names = [row["phenotype"] for row in get_table_rows(registered_findings, "Phenotypes")]
    assert list(result.details[0].values) == expected_names
    assert set(list(result.marker_importances)[:3]) == {"CD4", "PD1", "CCR7"}
    assert "exploratory_model" not in [flag.code for flag in result.flags]


def test_bcrxl_cohort_reaches_auc_095_and_reports_ps6_response(real_data):
    directory = real_data / "bcrxl-paired"
    options = ["--markers", directory / "markers.txt", "--set", "elimination_folds=0", "--jobs", 1, "--json"]
    (record,) = run_cli(
        "train", directory / "manifest.csv", "--model", "terraflow", "--name", "bcrxl", *options
    ).records
    rows = get_table_rows(run_cli("explain", "bcrxl", "--json").records[0]["tubes"][0], "Phenotypes")
    assert record["metrics"]["auc"] >= 0.95
    assert any("pS6+" in row["phenotype"].split() and row["r"] > 0 and row["finding"] for row in rows)
