"""Tests whether the label can be predicted from a cohort's metadata alone."""

from collections.abc import Sequence, Set

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import MultiLabelBinarizer, StandardScaler

from cytoserve.data.arrays import Floats, Integers
from cytoserve.errors import format_option
from cytoserve.evaluation.metrics import compute_metrics
from cytoserve.models.subjects import split_by_subject
from cytoserve.training.cohort.loading import Cohort
from cytoserve.training.out_of_fold import Predictions

FOLD_COUNT = 5
REPEAT_COUNT = 3


def find_confounders(cohort: Cohort, seed: int) -> list[str]:
    """Return a warning for each of the cell count, batch and visit pattern that predicts the label.

    A logistic regression is cross-validated on each, and warned about if its AUC's interval is above 0.5. The folds
    are independent of the training options. A cohort that is too small to split gets no warning.
    """
    repeats = (
        split_by_subject(cohort.labels, cohort.subjects, FOLD_COUNT, seed + index) for index in range(REPEAT_COUNT)
    )
    splits = [folds for folds in repeats if sum(len(held_out) for _, held_out in folds) == len(cohort.cases)]
    if not splits:
        return []
    subject_visits: dict[str, set[str]] = {case.subject: set() for case in cohort.cases}
    for case in cohort.cases:
        subject_visits[case.subject] |= {str(case_sample.visit) for case_sample in case.case.samples}
    log_counts = [[np.log([len(member.sample) for member in case.case.samples]).mean()] for case in cohort.cases]
    visit_patterns = [
        {*subject_visits[case.subject], *(f"this {case_sample.visit}" for case_sample in case.case.samples)}
        for case in cohort.cases
    ]
    candidates = [
        (
            "the number of cells",
            StandardScaler().fit_transform(log_counts),
            "Check that the classes were acquired and filtered in the same way.",
        ),
        (
            "the batch",
            _encode_sets([case.batches for case in cohort.cases]),
            f"A model can learn the batch, not the disease. {format_option('hold_out_batches', True)} tests that.",
        ),
        (
            "the pattern of visits",
            _encode_sets(visit_patterns),
            "A model can learn which visits a subject attended instead of the outcome.",
        ),
    ]
    warnings = []
    for name, features, remedy in candidates:
        if np.ptp(features, axis=0).any():
            metrics = _cross_validate_features(features, cohort, splits, seed)
            if metrics["auc_low"] > 0.5:
                warnings.append(
                    f"The label can be predicted from {name} alone, with AUC {metrics['auc']:.2f}. {remedy}"
                )
    return warnings


def _encode_sets(sets: Sequence[Set[str]]) -> Floats:
    return np.asarray(MultiLabelBinarizer().fit_transform(sets), float)


def _cross_validate_features(
    features: Floats, cohort: Cohort, splits: Sequence[Sequence[tuple[Integers, Integers]]], seed: int
) -> dict[str, float]:
    labels = cohort.labels
    probabilities = np.zeros((len(splits), len(labels), len(cohort.classes)))
    for repeat, folds in enumerate(splits):
        for training, held_out in folds:
            classifier = LogisticRegression(class_weight="balanced").fit(features[training], labels[training])
            probabilities[repeat, held_out] = classifier.predict_proba(features[held_out])
    return compute_metrics(Predictions(labels, cohort.subjects, probabilities, probabilities), seed)
