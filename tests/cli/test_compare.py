import json
import os
import sys

import pytest

import cytoserve
from cytoserve.registry.client import Registry
from cytoserve.serving.launcher import find_free_port, run_server
from cytoserve.training.out_of_fold import FoldScores
from tests.support import cohorts
from tests.support.commands import run_cli

VIEWPORT = {"width": 1400, "height": 1800}
FAST_OPTIONS = ["--folds", 3, "--jobs", 1, "--json"]
VARIANT_OPTIONS = ["--models", "means-lr,quantiles-lr", "--set", "means-lr.freedom=1"]


@pytest.fixture(scope="module")
def comparison_records(binary_manifest_path):
    """The JSON output of a comparison of two variants, which is registered as `candidates`."""
    result = run_cli("compare", binary_manifest_path, *VARIANT_OPTIONS, "--name", "candidates", *FAST_OPTIONS)
    assert result.status == 0, result.stderr
    return result.records


def get_version_run(name, version):
    client = Registry().client
    return client.get_run(client.get_model_version(name, str(version)).run_id)


def test_each_variant_is_registered_with_child_run_and_same_metric_names(comparison_records):
    runs = [get_version_run("candidates", record["version"]) for record in comparison_records]
    assert [record["variant"] for record in comparison_records] == ["means-lr", "quantiles-lr"]
    assert len({run.data.tags["mlflow.parentRunId"] for run in runs}) == 1
    assert runs[0].data.metrics.keys() == runs[1].data.metrics.keys() >= {"auc", "brier", "f1", "auc_against_best_low"}
    assert [run.data.params["settings.freedom"] for run in runs] == ["1.0", "0.1"]

    client = Registry().client
    version = client.get_model_version("candidates", str(comparison_records[0]["version"]))
    logged_model = client.get_logged_model(version.source.removeprefix("models:/"))
    logged_metrics = {metric.key: metric.value for metric in logged_model.metrics}
    assert logged_metrics["auc"] == comparison_records[0]["metrics"]["auc"]

    best_auc = max(record["metrics"]["auc"] for record in comparison_records)
    assert cytoserve.load("candidates").card.training.metrics["auc"] == best_auc
    for record in comparison_records:
        assert record["against_best"]["auc"] == pytest.approx(record["metrics"]["auc"] - best_auc)


def test_mlflow_ui_compares_runs_and_lists_versions(comparison_records, browser, tmp_path):
    runs = [get_version_run("candidates", record["version"]).info for record in comparison_records]
    run_ids = json.dumps([run.run_id for run in runs])
    port = find_free_port()
    command = [sys.executable, "-m", "cytoserve", "ui", "--port", str(port)]
    with run_server(command, os.environ, port, "/health") as client, browser.new_context(viewport=VIEWPORT) as context:
        page = context.new_page()
        page.set_default_timeout(90_000)
        page.goto(f'{client.base_url}/#/compare-runs?runs={run_ids}&experiments=["{runs[0].experiment_id}"]')
        for record in comparison_records:
            page.get_by_text(f"candidates {record['variant']}").first.wait_for()
            page.get_by_text(str(round(record["metrics"]["brier"], 3)), exact=True).first.wait_for()
        page.screenshot(path=tmp_path / "comparison.png", full_page=True)
        page.goto(f"{client.base_url}/#/models/candidates")
        for text in ("Version 2", "champion", "quantiles-lr, AUC"):
            page.get_by_text(text).first.wait_for()
        page.screenshot(path=tmp_path / "registry.png")


def test_interrupted_comparison_registers_nothing_and_resumes(binary_manifest_path, comparison_records, monkeypatch):
    scored_fold_count = 0
    max_fold_count = 4
    compute_scores = FoldScores.compute

    def count_folds(*arguments):
        nonlocal scored_fold_count
        if scored_fold_count == max_fold_count:
            raise KeyboardInterrupt
        scored_fold_count += 1
        return compute_scores(*arguments)

    monkeypatch.setattr(FoldScores, "compute", count_folds)
    command = ["compare", binary_manifest_path, *VARIANT_OPTIONS, "--name", "resumed", *FAST_OPTIONS]
    assert run_cli(*command).status != 0
    assert "resumed" not in {listing.name for listing in Registry().list_versions()}
    max_fold_count = None
    resumed_metrics = [record["metrics"] for record in run_cli(*command).records]
    assert resumed_metrics == [record["metrics"] for record in comparison_records]
    assert scored_fold_count == 6


def test_ray_cluster_produces_same_metrics(binary_manifest_path, comparison_records, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Keeps the cluster on loopback.
    options = ["--models", "quantiles-lr", "--name", "on-ray", "--folds", 3, "--json", "--ray", "local"]
    result = run_cli("compare", binary_manifest_path, *options)
    assert result.status == 0, result.stderr
    assert [record["metrics"] for record in result.records] == [pytest.approx(comparison_records[1]["metrics"])]


def test_variant_that_cannot_use_cohort_fails_comparison(binary_manifest_path):
    result = run_cli("compare", binary_manifest_path, "--models", "means-lr,csnn-reg", "--burden", "none")
    assert result.status == 2
    assert "(bad_manifest): for csnn-reg" in result.stderr


def test_brier_score_breaks_auc_tie_and_variants_without_tunable_settings_are_not_tuned(tmp_path):
    manifest_path = cohorts.write_binary_cohort(tmp_path, subject_count=20, cell_count=200)
    options = ["--models", "means-lr,means-rf", "--set", "freedom=0.1", "--trials", 2]
    result = run_cli("compare", manifest_path, *options, "--name", "tied", *FAST_OPTIONS)
    ridge_metrics, forest_metrics = (record["metrics"] for record in result.records)
    assert ridge_metrics["auc"] == forest_metrics["auc"] == 1
    assert forest_metrics["brier"] < ridge_metrics["brier"]
    assert cytoserve.load("tied").card.variant == "means-rf"
    (notice,) = [line for line in result.stderr.splitlines() if "--trials" in line]
    assert notice.endswith(": means-lr, means-rf.")
    assert get_version_run("tied", 1).data.params["training.trials"] == "0"


def test_comparison_warns_if_best_auc_is_not_significant(tmp_path):
    manifest_path = cohorts.write_binary_cohort(tmp_path, subject_count=12, cell_count=50, has_signal=False)
    result = run_cli("compare", manifest_path, "--models", "means-lr", "--name", "no-signal", "--folds", 2, "--jobs", 1)
    (warning,) = [line for line in result.stdout.splitlines() if "not above 0.5" in line]
    assert "the best variant" in warning


def test_comparison_under_existing_name_prints_table_and_preserves_champion(binary_manifest_path, comparison_records):
    options = ["--models", "means-lr", "--name", "candidates", "--folds", 2, "--jobs", 1]
    result = run_cli("compare", binary_manifest_path, *options)
    header, row = result.stdout.splitlines()
    assert (header.split()[:3], row.split()[:2]) == (["variant", "model", "AUC"], ["means-lr", "candidates/3"])
    assert "champion is still candidates/1" in result.stderr
