import logging

import numpy as np
import pandas as pd
import pytest

from cytoserve.data.manifest.reading import read_manifest
from cytoserve.engine.predictor import Predictor
from cytoserve.evaluation.metrics import compute_metrics
from cytoserve.evaluation.robustness import drop_visits
from cytoserve.models.variants import VARIANTS
from cytoserve.training.cohort.options import CohortOptions, TrainingOptions
from cytoserve.workflows.pipeline import train_model
from cytoserve.workflows.reporter import Reporter
from cytoserve.workflows.tasks import create_tasks, load_cohorts, report_tasks
from cytoserve.workflows.training import _compute_cache_key
from tests.support import cohorts
from tests.support.h5ad_files import save_h5ad, simulate_counts
from tests.support.visit_designs import write_incomplete_tube_cohort, write_visit_cohort

OPTIONS = TrainingOptions(folds=3, jobs=1)


def load_tasks(cohort_path, variant_names, overrides=None):
    variants = [VARIANTS[name] for name in variant_names]
    cohort_by_variant, errors = load_cohorts(read_manifest(cohort_path, CohortOptions()), variants, CohortOptions())
    assert errors == {}
    return create_tasks(cohort_by_variant, overrides or {})


def test_longitudinal_variant_groups_visits_for_every_variant(tmp_path, caplog):
    overrides = {"permutations_per_type": 0, "mil-mean.steps": 40}
    _, *tasks = load_tasks(write_visit_cohort(tmp_path), ["auto", "means-lr", "mil-mean"], overrides)
    assert [(len(task.cohort.cases), task.cohort.visits) for task in tasks] == [(24, ["a", "b"])] * 2
    with caplog.at_level(logging.INFO, "cytoserve"):
        report_tasks(tasks, OPTIONS, Reporter())
    assert "visits: mil-mean." in caplog.text

    per_visit_task = tasks[1]
    result = train_model(per_visit_task.cohort, per_visit_task.variant, per_visit_task.settings, OPTIONS)
    assert result.metrics["auc"] > 0.9
    assert result.metrics["auc_low"] < compute_metrics(result.predictions, OPTIONS.seed)["auc_low"]
    single_visit_case = drop_visits(per_visit_task.cohort, 0, np.random.default_rng(0)).cases[0].case
    assert len(single_visit_case.samples) == 1
    onnx_logits = Predictor.from_model(result.model, "cpu").score_case(single_visit_case).logits
    torch_logits = Predictor.from_model(result.model, "torch-cpu").score_case(single_visit_case).logits
    np.testing.assert_allclose(onnx_logits, torch_logits, atol=1e-4, equal_nan=False)


def test_grouped_visits_may_lack_tube_for_every_variant(tmp_path):
    means_task, longitudinal_task = load_tasks(write_incomplete_tube_cohort(tmp_path), ["means-lr", "cytogpnet"])
    assert means_task.variant == VARIANTS["means-lr"]
    assert means_task.cohort.fingerprint == longitudinal_task.cohort.fingerprint


def test_single_visit_cohort_preserves_burdens_with_longitudinal_variant(tmp_path):
    manifest_path = cohorts.write_binary_cohort(tmp_path, subject_count=6, cell_count=50)
    pd.read_csv(manifest_path).assign(visit="baseline").to_csv(manifest_path, index=False)
    _, burden_task = load_tasks(manifest_path, ["cytogpnet", "csnn-reg"])
    assert burden_task.cohort.has_burdens


@pytest.mark.parametrize(
    ("variant_name", "reason"), [("cytogpnet", ": no visit occurs in two classes"), ("means-lr", ".")]
)
def test_ungrouped_visits_are_reported_and_confounders_are_checked_without_folds(
    tmp_path, caplog, variant_name, reason
):
    manifest_path = write_visit_cohort(tmp_path, get_visits=lambda label: "ab" if label else "c")
    with caplog.at_level(logging.INFO, "cytoserve"):
        warnings = report_tasks(load_tasks(manifest_path, [variant_name]), TrainingOptions(folds=0), Reporter())
    assert f"Each visit is a case of its own{reason}" in caplog.text
    assert "pattern of visits" in warnings[-1]


def test_fold_cache_key_changes_with_cell_types_of_cohort_file(tmp_path):
    counts = simulate_counts()
    cohort_path = save_h5ad(counts, tmp_path / "cohort.h5ad")

    def compute_key():
        (task,) = load_tasks(cohort_path, ["mil-mean"])
        return _compute_cache_key(task, OPTIONS, read_manifest(cohort_path, CohortOptions()))

    original_key = compute_key()
    assert compute_key() == original_key
    counts.obs["cell_type"] = counts.obs.cell_type.to_numpy()[::-1]
    save_h5ad(counts, cohort_path)
    assert compute_key() != original_key
