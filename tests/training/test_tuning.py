from dataclasses import replace

import numpy as np
import pytest

from cytoserve.errors import InputError
from cytoserve.evaluation.metrics import compute_metrics
from cytoserve.models.variants import VARIANTS
from cytoserve.training import tuning
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions, TrainingOptions
from cytoserve.workflows.pipeline import train_model
from tests.support import cohorts

MEANS_LR = VARIANTS["means-lr"]
OPTIONS = TrainingOptions(folds=3, jobs=1)


def create_tuner(manifest_path, variant, settings, trial_count, fixed_names=()):
    return tuning.Tuner(
        cohort=load_cohort(manifest_path, variant, CohortOptions()),
        variant=variant,
        settings=settings,
        tunable=tuning.get_tunable_settings(settings, fixed_names),
        options=replace(OPTIONS, trials=trial_count),
        objective=lambda predictions: compute_metrics(predictions, seed=0)["auc"],
    )


def test_too_few_subjects_for_inner_folds_names_trials_option(tmp_path):
    manifest_path = cohorts.write_binary_cohort(tmp_path, subject_count=4, cell_count=50)
    tuner = create_tuner(manifest_path, MEANS_LR, MEANS_LR.family.settings(), trial_count=1)
    with pytest.raises(InputError, match="`trials`") as raised:
        tuner.tune_settings(np.arange(2))
    assert raised.value.code == "too_few_subjects"


def test_tuning_uses_only_training_cases_and_preserves_fixed_settings(tmp_path, monkeypatch):
    used_subjects = set()
    evaluated_settings = []
    cross_validate = tuning.cross_validate_candidates

    def record_inputs(cohort, variant, candidates, *arguments):
        used_subjects.update(case.subject for case in cohort.cases)
        evaluated_settings.extend(candidates)
        return cross_validate(cohort, variant, candidates, *arguments)

    monkeypatch.setattr(tuning, "cross_validate_candidates", record_inputs)
    variant = VARIANTS["proportions-lasso"]
    initial_settings = variant.family.settings(clusters=5)
    manifest_path = cohorts.write_binary_cohort(tmp_path, subject_count=12, cell_count=100)
    tuner = create_tuner(manifest_path, variant, initial_settings, trial_count=5, fixed_names=["clusters"])
    best_settings = tuner.tune_settings(np.arange(8))
    assert used_subjects == {f"s{index}" for index in range(8)}
    assert (evaluated_settings[0], len(set(evaluated_settings))) == (initial_settings, 5)
    assert {settings.clusters for settings in evaluated_settings} == {5}
    assert best_settings in evaluated_settings


def test_interrupted_tuning_resumes_from_cached_searches(tmp_path, monkeypatch):
    manifest_path = cohorts.write_binary_cohort(tmp_path, subject_count=12, cell_count=50, has_signal=False)
    cohort = load_cohort(manifest_path, MEANS_LR, CohortOptions())
    search_count = 0
    max_search_count = 2
    cross_validate = tuning.cross_validate_candidates

    def count_searches(*arguments):
        nonlocal search_count
        if search_count == max_search_count:
            raise KeyboardInterrupt
        search_count += 1
        return cross_validate(*arguments)

    def train_for_metrics(trial_count, cache_directory=None):
        options = replace(OPTIONS, trials=trial_count)
        return train_model(
            cohort, MEANS_LR, MEANS_LR.family.settings(), options, cache_directory=cache_directory
        ).metrics

    uninterrupted_metrics = train_for_metrics(3)
    monkeypatch.setattr(tuning, "cross_validate_candidates", count_searches)
    with pytest.raises(KeyboardInterrupt):
        train_for_metrics(3, tmp_path / "folds")
    max_search_count = None
    resumed_metrics = train_for_metrics(3, tmp_path / "folds")
    assert search_count == 1 + OPTIONS.folds
    assert resumed_metrics == uninterrupted_metrics != train_for_metrics(0)
