"""Cross-validation splits and label permutations that are grouped by subject."""

import warnings

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from cytoserve.data.arrays import Integers

type Split = tuple[Integers, Integers]
"""The indices of a fold's training cases and of its held-out cases."""


def split_by_subject(labels: Integers, subjects: Integers, max_folds: int, seed: int) -> list[Split]:
    """Split cases into stratified folds, with no subject on both sides of a fold.

    Args:
        labels: [cases] of class indices.
        subjects: [cases] of subject indices.
        max_folds: The number of folds, reduced to the subject count of the smallest class if that is lower.
        seed: The seed of the shuffle.

    Returns:
        The folds that hold out at least one case and train on every class. Empty if a class has a single subject.
    """
    classes = set(labels.tolist())
    fold_count = min(max_folds, *(len(set(subjects[labels == label])) for label in classes))
    if fold_count < 2:
        return []
    splitter = StratifiedGroupKFold(fold_count, shuffle=True, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        splits = list(splitter.split(labels, labels, subjects))
    return [
        (training_indices, held_out_indices)
        for training_indices, held_out_indices in splits
        if len(held_out_indices) and set(labels[training_indices].tolist()) == classes
    ]


def permute_labels(labels: Integers, subjects: Integers, rng: np.random.Generator) -> Integers:
    """Return `labels` permuted under the null hypothesis, for cases that are grouped by subject.

    The exchangeable unit is one subject's cases with one label. A subject with several labels has them permuted
    among its units. All other subjects form one block, and exchange labels with each other.

    Args:
        labels: [cases] of class indices.
        subjects: [cases] of subject indices.
        rng: The source of the permutation.
    """
    (unit_subjects, unit_labels), case_units = np.unique(np.stack([subjects, labels]), axis=1, return_inverse=True)
    blocks = np.where(np.bincount(unit_subjects)[unit_subjects] > 1, unit_subjects, -1)
    permuted_labels = np.empty_like(unit_labels)
    permuted_labels[np.argsort(blocks)] = unit_labels[np.lexsort((rng.random(len(blocks)), blocks))]
    case_labels: Integers = permuted_labels[case_units]
    return case_labels
