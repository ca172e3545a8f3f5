import numpy as np
import pytest

from cytoserve.errors import InputError
from cytoserve.models.variants import VARIANTS
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions, TrainingOptions
from cytoserve.training.folds import create_folds
from tests.support.visit_designs import write_visit_cohort


def test_folds_separate_subjects_and_hold_out_each_case_once_per_repeat(load_with_subjects):
    cohort = load_with_subjects("aaabbbcccddd")
    folds = create_folds(cohort, TrainingOptions(folds=5, repeats=2))
    assert len(folds) == 2 * 4
    assert all(set(cohort.subjects[fold.training]).isdisjoint(cohort.subjects[fold.held_out]) for fold in folds)
    assert np.bincount(np.concatenate([fold.held_out for fold in folds])).tolist() == [2] * 12


def test_class_with_one_subject_is_rejected(load_with_subjects):
    with pytest.raises(InputError, match="folds=0") as raised:
        create_folds(load_with_subjects("azbzczdzezfz"), TrainingOptions())
    assert raised.value.code == "too_few_subjects"


def test_held_out_batch_is_excluded_from_training(tmp_path):
    cohort = load_cohort(write_visit_cohort(tmp_path), VARIANTS["means-lr"], CohortOptions())
    folds = create_folds(cohort, TrainingOptions(by_batch=True))
    batches = np.array([min(case.batches) for case in cohort.cases])
    assert [len(set(batches[fold.held_out])) for fold in folds] == [1, 1, 1]
    assert all(set(batches[fold.training]).isdisjoint(batches[fold.held_out]) for fold in folds)
