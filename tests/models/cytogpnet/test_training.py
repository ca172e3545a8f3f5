"""Short cytoGPNet fits on cohorts of different structure, with their cell subsets and mini-batches."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from cytoserve.errors import InputError
from cytoserve.models.cytogpnet.batches import Batch
from cytoserve.models.cytogpnet.mask import select_cells
from cytoserve.models.variants import VARIANTS
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions, TrainingOptions
from cytoserve.training.fit import fit_models
from cytoserve.training.training_data import create_training_set
from tests.support import cohorts
from tests.support.commands import run_cli
from tests.support.models import create_predictor

CYTOGPNET = VARIANTS["cytogpnet"]
OPTIONS = TrainingOptions(jobs=1)
FAST_SETTINGS = {"steps": 40, "pretraining_steps": 40, "batch_cells": 1024, "mask_steps": 5}


def load_manifest(manifest, **options):
    return load_cohort(manifest, CYTOGPNET, CohortOptions(**options))


def fit_model(cohort, held_out_count=0, **overrides):
    """Fit on all but the first `held_out_count` cases."""
    settings = CYTOGPNET.family.settings(**FAST_SETTINGS | overrides)
    (model,) = fit_models(cohort, [np.arange(held_out_count, len(cohort.cases))], CYTOGPNET, settings, OPTIONS)
    return model


@pytest.fixture(scope="module")
def typed_manifest(tmp_path_factory):
    return cohorts.write_typed_cohort(tmp_path_factory.mktemp("typed"), [0, 1], subject_count=4, feature_count=4)


@pytest.fixture(scope="module")
def typed_data(typed_manifest):
    cohort = load_manifest(typed_manifest, cell_type="cell_type")
    return create_training_set(cohort, np.arange(4), cohort.tubes[0], [], OPTIONS)[0]


def test_model_without_posterior_has_no_interval_and_rejects_variance(tmp_path):
    cohort = load_manifest(cohorts.write_binary_cohort(tmp_path, subject_count=6, cell_count=100))
    variant = VARIANTS["cytogpnet-ae"]
    (model,) = fit_models(cohort, [np.arange(5)], variant, variant.family.settings(**FAST_SETTINGS), OPTIONS)
    predictor = create_predictor(model, cohort, range(5))
    assert predictor.predict_case(cohort.cases[5].case).prediction.interval is None
    with pytest.raises(InputError, match=r"cytogpnet-ae.*variance"):
        predictor.predict_case(cohort.cases[5].case, variance=True)


def test_visits_can_be_missing_per_tube(tmp_path):
    table = pd.read_csv(cohorts.write_two_tube_cohort(tmp_path, subject_count=32, cell_count=200))
    specimen = table.index // 2
    table = table.assign(subject=specimen % 16, visit=1 + specimen // 16, age=40 + specimen % 16).drop([0, 1, 3])
    table.to_csv(tmp_path / "visits.csv", index=False)
    cohort = load_manifest(tmp_path / "visits.csv", covariates=["age"])
    predictor = create_predictor(fit_model(cohort), cohort)
    results = {labelled_case.subject: predictor.predict_case(labelled_case.case) for labelled_case in cohort.cases}
    assert [results[subject].missing_visits for subject in "012"] == [["1"], ["B@1"], []]
    assert [results[subject].prediction.label for subject in "012"] == ["healthy", "disease", "healthy"]


def test_visits_that_encode_label_are_not_longitudinal(tmp_path):
    table = pd.read_csv(cohorts.write_binary_cohort(tmp_path, subject_count=6, cell_count=50))
    table["visit"] = table["label"].map({"healthy": "control", "disease": "T0"})
    table.to_csv(tmp_path / "visits.csv", index=False)
    assert load_manifest(tmp_path / "visits.csv").visits == []


def test_batch_effect_is_detected_in_input_but_not_in_attention_layer(tmp_path):
    rng = np.random.default_rng(0)
    rows = [["file", "subject", "label", "batch"]]
    for subject in range(24):
        label = subject % 2
        batch = subject // 12
        cells = cohorts.simulate_typed_cells(rng, 300, 0, 6)
        cells["F0"] += 2 * label
        cells["F5"] += 6 * batch
        cells.to_parquet(tmp_path / f"{subject}.parquet")
        rows.append([f"{subject}.parquet", subject, label, f"run {batch}"])
    model = fit_model(load_manifest(cohorts.write_table(tmp_path / "manifest.csv", rows)))
    (table,) = model.fits[0].findings["tables"]
    p_values = {layer: p_value for layer, _, p_value in table["rows"]}
    assert list(p_values) == ["input", "autoencoder", "process", "attention"]
    assert p_values["input"] < 0.01
    assert p_values["attention"] > 0.05


def test_150_features_use_deep_encoder_and_classify_three_classes(tmp_path):
    rng = np.random.default_rng(0)
    rows = [["file", "subject", "label"]]
    for subject in range(24):
        cells = cohorts.simulate_typed_cells(rng, 100, 0, 150)
        cells.iloc[:, 10:20] += subject % 3
        cells.to_parquet(tmp_path / f"{subject}.parquet")
        rows.append([f"{subject}.parquet", subject, subject % 3])
    cohort = load_manifest(cohorts.write_table(tmp_path / "manifest.csv", rows))
    model = fit_model(cohort, held_out_count=3, steps=80)
    scorer = model.create_scorer()
    predicted_classes = [scorer.score_case(held_out.case).logits.argmax() for held_out in cohort.cases[:3]]
    assert [layer.out_features for layer in model.networks[0].encoder[::2]] == [256, 64, 16, 4]
    assert predicted_classes == [0, 1, 2]


def test_cell_type_column_is_ignored_unless_named(typed_manifest):
    assert load_manifest(typed_manifest).tubes[0].panel.cell_type_column is None


def test_subset_selects_cell_type_or_gates_in_file_units(typed_manifest, typed_data):
    cells = pd.concat(map(pd.read_parquet, typed_manifest.parent.glob("*.parquet")))
    assert select_cells(typed_data, "NK").sum() == (cells["cell_type"] == "NK").sum()
    assert select_cells(typed_data, "F0>0.5 & -1<F1<1").sum() == ((cells["F0"] > 0.5) & (abs(cells["F1"]) < 1)).sum()
    model = fit_model(load_manifest(typed_manifest, cell_type="cell_type"), mask_cells=("NK",))
    assert [table["title"] for table in model.fits[0].findings["tables"]] == ["Marker mask in NK"]


@pytest.mark.parametrize(("expression", "pattern"), [("Treg", "NK"), ("F9>1", "F9"), ("F0>99", "units")])
def test_invalid_subset_is_rejected(typed_data, expression, pattern):
    with pytest.raises(InputError, match=f"mask_cells={expression}.*{pattern}") as raised:
        select_cells(typed_data, expression)
    assert raised.value.code == "bad_setting"


def test_batch_draws_only_from_its_samples_without_replacement(typed_data):
    data = replace(typed_data, offsets=torch.tensor([0, 1, 30, 900, 1600]))
    batch = Batch.from_cases(data, torch.tensor([3, 0, 1]), 300)
    cell_samples = torch.bucketize(batch.rows.unique(), data.offsets[1:], right=True)
    assert torch.bincount(cell_samples).tolist() == [1, 29, 0, 100]


def test_gvhd_cohort_with_seven_visits_trains_and_predicts(real_data):
    directory = real_data / "gvhd-visits"
    options = ["--markers", directory / "markers.txt", "--folds", 0, "--jobs", 1]
    for name, value in FAST_SETTINGS.items():
        options += ["--set", f"{name}={value}"]
    result = run_cli("train", directory / "manifest.csv", "--model", "cytogpnet", "--name", "gvhd", *options)
    assert result.status == 0, result.stderr
    records = run_cli("predict", "gvhd", "--manifest", directory / "manifest.csv", "--json").records
    assert [[sample["visit"] for sample in record["samples"]] for record in records] == [list("1234567")] * 5
    assert min(records, key=lambda record: record["prediction"]["probabilities"]["1"])["case"] == "P10"
