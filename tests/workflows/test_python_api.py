"""`cytoserve.train`, `compare`, `validate`, `promote` and `rollback`."""

import logging
import os
import pickle

import anndata
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import brier_score_loss, roc_auc_score

import cytoserve
from cytoserve.data.io.reading import read_sample
from cytoserve.engine.backends.devices import choose_device
from tests.support import cohorts
from tests.support.commands import run_cli

FAST_OPTIONS = {"model": "means-lr", "folds": 3, "jobs": 1}


@pytest.fixture(scope="module")
def manifest_path(tmp_path_factory):
    return cohorts.write_binary_cohort(tmp_path_factory.mktemp("training"), 12, 300)


@pytest.fixture(scope="module")
def locked_manifest_path(tmp_path_factory):
    return cohorts.write_binary_cohort(tmp_path_factory.mktemp("locked"), 30, 300, seed=5)


@pytest.fixture(scope="module")
def result(manifest_path):
    return cytoserve.train(manifest_path, repeats=2, **FAST_OPTIONS)


def read_events(path):
    sample = read_sample(path)
    return pd.DataFrame(sample.events.matrix, columns=[channel.name for channel in sample.channels])


def test_train_without_name_does_not_touch_registry(manifest_path, tmp_path, monkeypatch):
    monkeypatch.setenv("CYTOSERVE_HOME", str(tmp_path / "home"))
    result = cytoserve.train(str(manifest_path), **FAST_OPTIONS)
    assert (result.name, result.version) == (None, None)
    assert not (tmp_path / "home").exists()
    assert result.predictor.predict(manifest_path.with_name("s1.fcs")).prediction.label == "disease"


def test_oof_predictions_hold_out_each_case_once_per_repeat_and_reproduce_metrics(result):
    table = result.oof_predictions
    assert list(table)[:7] == [
        "case",
        "subject",
        "repeat",
        "fold",
        "label",
        "probability_healthy",
        "probability_disease",
    ]
    assert table.groupby(["case", "repeat"]).size().tolist() == [1] * 24
    assert table.groupby("repeat")["fold"].nunique().tolist() == [3, 3]
    repeats = [(rows["label"] == "disease", rows) for _, rows in table.groupby("repeat")]
    aucs = [roc_auc_score(labels, rows["log_odds_disease"]) for labels, rows in repeats]
    brier_scores = [brier_score_loss(labels, rows["probability_disease"]) for labels, rows in repeats]
    assert (np.mean(aucs), np.mean(brier_scores)) == pytest.approx((result.metrics["auc"], result.metrics["brier"]))


def test_zero_folds_produce_empty_oof_table_with_same_columns(manifest_path, result):
    unvalidated_result = cytoserve.train(manifest_path, **FAST_OPTIONS | {"folds": 0})
    assert (unvalidated_result.metrics, len(unvalidated_result.oof_predictions)) == ({}, 0)
    assert list(unvalidated_result.oof_predictions) == list(result.oof_predictions)


def test_result_can_be_pickled_after_its_predictor_is_used(manifest_path, result):
    expected = result.predictor.predict(manifest_path.with_name("s1.fcs")).to_dict()
    assert pickle.loads(pickle.dumps(result)).predictor.predict(manifest_path.with_name("s1.fcs")).to_dict() == expected


def test_command_line_produces_same_metrics_and_oof_file(manifest_path, result, tmp_path):
    options = ["--model", "means-lr", "--folds", 3, "--jobs", 1, "--repeats", 2, "--oof", tmp_path / "oof.csv"]
    (record,) = run_cli("train", manifest_path, "--name", "api-cli", "--json", *options).records
    assert record["metrics"] == result.metrics
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "oof.csv"), result.oof_predictions)


def test_oof_file_cannot_overwrite_manifest(manifest_path):
    content = manifest_path.read_bytes()
    with pytest.raises(cytoserve.CytoserveError) as raised:
        cytoserve.train(manifest_path, oof=manifest_path, **FAST_OPTIONS)
    assert (raised.value.code, manifest_path.read_bytes()) == ("bad_option", content)


@pytest.mark.parametrize("form", ["paths", "data frames", "anndata"])
def test_in_memory_cohort_produces_same_probabilities_as_manifest(manifest_path, result, form):
    cohort = pd.read_csv(manifest_path).drop(columns="burden")
    paths = [manifest_path.with_name(name) for name in cohort["file"]]
    samples = [read_events(path) for path in paths]
    if form == "anndata":
        obs = cohort.loc[cohort.index.repeat(list(map(len, samples))), ["subject", "label"]]
        obs = obs.assign(sample=obs["subject"]).set_axis(map(str, range(len(obs))))
        cohort = anndata.AnnData(np.concatenate(samples), obs, pd.DataFrame(index=samples[0].columns))
    else:
        cohort["file"] = pd.Series(paths if form == "paths" else samples, dtype=object)
    table = cytoserve.train(cohort, repeats=2, **FAST_OPTIONS).oof_predictions
    np.testing.assert_allclose(table["probability_disease"], result.oof_predictions["probability_disease"], atol=1e-6)


def test_predict_accepts_anndata(manifest_path, result):
    path = manifest_path.with_name("s1.fcs")
    from_anndata = result.predictor.predict(anndata.AnnData(read_events(path).rename(index=str)))
    assert from_anndata.prediction.probabilities == pytest.approx(
        result.predictor.predict(path).prediction.probabilities
    )


def test_options_accept_python_values_and_command_line_text(manifest_path):
    python_values = {"markers": ["CD19", "CD34"], "transform": {"CD19": "logicle"}, "set": {"freedom": 0.1}}
    text_values = {"markers": "CD19,CD34", "transform": "CD19=logicle", "set": ["freedom=0.1"]}
    python_result, text_result = (
        cytoserve.train(manifest_path, seed=np.int64(3), **FAST_OPTIONS, **options)
        for options in (python_values, text_values)
    )
    assert python_result.model.card == text_result.model.card
    assert python_result.model.card.tubes[0].panel.names == ["CD19", "CD34"]
    assert python_result.model.card.settings["freedom"] == 0.1


@pytest.mark.parametrize(
    ("options", "code", "expected_text"),
    [
        ({"fold": 3}, "bad_option", "folds"),
        ({"folds": 1}, "bad_option", "`folds`"),
        ({"max_cells": "many"}, "bad_option", "`max_cells`"),
        ({"hold_out_batches": True}, "bad_option", "`hold_out_batches`"),
        ({"positive": "aml"}, "bad_option", "aml"),
        ({"label": "verdict"}, "bad_manifest", "verdict"),
        ({"set": {"depth": 1}}, "bad_setting", "depth"),
        ({"cell_labels": "gates"}, "bad_option", "`cell_labels`"),
        ({"nmae": "aml"}, "bad_option", "Did you mean name?"),
        ({"models": ["means-lr"]}, "bad_option", "Did you mean model?"),
        ({"markers": []}, "no_markers", "`markers` is empty"),
        ({"markers": [1, 2]}, "bad_option", "str | Sequence[str] | Path"),
        ({"oof": True}, "bad_option", "str | Path | None"),
        ({"model": ["means-lr"]}, "unknown_variant", "means-rf"),
        ({"name": 3}, "bad_reference", "not int"),
    ],
)
def test_invalid_option_is_named_without_command_line_syntax(manifest_path, options, code, expected_text):
    with pytest.raises(cytoserve.CytoserveError) as raised:
        cytoserve.train(manifest_path, **FAST_OPTIONS | options)
    assert raised.value.code == code
    assert expected_text in raised.value.message
    assert "--" not in raised.value.message


@pytest.mark.parametrize(
    ("function_name", "arguments", "code"),
    [
        ("compare", {"cohort": "manifest.csv", "models": [1]}, "bad_option"),
        ("validate", {"model": 2, "manifest": "manifest.csv"}, "bad_reference"),
        ("validate", {"model": "aml", "manifest": "manifest.csv", "out": 3}, "bad_option"),
        ("promote", {"model": 2}, "bad_reference"),
        ("promote", {"model": "aml/2", "alias": None}, "bad_option"),
        ("promote", {"model": "aml/2", "force": "never"}, "bad_option"),
        ("rollback", {"name": None}, "bad_reference"),
        ("load", {"reference": None}, "bad_reference"),
    ],
)
def test_argument_of_invalid_type_raises_cytoserve_error(function_name, arguments, code):
    with pytest.raises(cytoserve.CytoserveError) as raised:
        getattr(cytoserve, function_name)(**arguments)
    assert raised.value.code == code


def test_manifest_without_columns_is_rejected():
    with pytest.raises(cytoserve.CytoserveError, match="no named columns") as raised:
        cytoserve.train(pd.DataFrame(), **FAST_OPTIONS)
    assert raised.value.code == "bad_manifest"


def test_device_index_is_rejected():
    with pytest.raises(cytoserve.CytoserveError) as raised:
        choose_device(0)
    assert raised.value.code == "bad_option"


def test_training_logs_notices_and_prints_nothing(manifest_path, capsys, caplog):
    with caplog.at_level(logging.INFO, "cytoserve"):
        cytoserve.train(manifest_path, **FAST_OPTIONS)
    assert "12 cases from 12 subjects" in caplog.text
    assert capsys.readouterr().out == ""


def test_registration_leaves_tracking_uri_unset(manifest_path, monkeypatch):
    # `mlflow.set_tracking_uri` in an earlier test sets the variable.
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    result = cytoserve.train(manifest_path, name="api-environment", **FAST_OPTIONS)
    assert "MLFLOW_TRACKING_URI" not in os.environ
    assert result.predictor.identity == cytoserve.load("api-environment").identity


def test_compare_uses_same_folds_and_ranks_variants(manifest_path):
    comparison = cytoserve.compare(manifest_path, ["means-lr", "quantiles-lr"], folds=3, jobs=1)
    folds = comparison.oof_predictions.pivot(index="case", columns="variant", values="fold")
    assert folds["means-lr"].equals(folds["quantiles-lr"])
    assert comparison.metrics.index[0] == comparison.best.variant
    assert comparison.metrics["auc"].is_monotonic_decreasing
    assert (comparison.against_best[comparison.best.variant]["auc"], comparison.best.version) == (0, None)


def test_validate_accepts_unregistered_predictor_and_writes_no_file(
    result, locked_manifest_path, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    validation = cytoserve.validate(
        result.predictor, pd.read_csv(locked_manifest_path), files=locked_manifest_path.parent
    )
    assert (validation.report.cases, validation.path, list(tmp_path.iterdir())) == (30, None, [])
    assert validation.metrics["auc"] == validation.report.auc.value > 0.9


def test_promote_rejects_worse_version_unless_forced_and_rollback_undoes_it(manifest_path, locked_manifest_path):
    cytoserve.train(manifest_path, name="api", **FAST_OPTIONS)
    inverted_cohort = pd.read_csv(manifest_path).replace({"label": {"healthy": "disease", "disease": "healthy"}})
    assert (
        cytoserve.train(inverted_cohort, name="api", files=manifest_path.parent, burden="none", **FAST_OPTIONS).version
        == 2
    )

    with pytest.raises(cytoserve.CytoserveError) as raised:
        cytoserve.promote("api/2", manifest=locked_manifest_path)
    assert raised.value.code == "worse_model"
    assert raised.value.result.comparison.differences["auc"] < -0.8
    with pytest.raises(type(raised.value)):
        cytoserve.promote("api/2", manifest=locked_manifest_path, force="false")
    assert not cytoserve.promote("api/2", manifest=locked_manifest_path, dry_run=True).promoted
    assert cytoserve.load("api").identity.version == 1

    promotion = cytoserve.promote("api/2", manifest=locked_manifest_path, force=True)
    assert (promotion.promoted, promotion.previous_version, cytoserve.load("api").identity.version) == (True, 1, 2)
    assert cytoserve.rollback("api").version == cytoserve.load("api").identity.version == 1
