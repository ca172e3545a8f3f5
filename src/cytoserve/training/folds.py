"""Cross-validation folds in which no subject is on both sides."""

from dataclasses import dataclass

import numpy as np
from sklearn.model_selection import GroupKFold

from cytoserve.data.arrays import Integers
from cytoserve.errors import InputError, format_option
from cytoserve.models.subjects import split_by_subject
from cytoserve.training.cohort.loading import Cohort
from cytoserve.training.cohort.options import TrainingOptions


@dataclass(frozen=True)
class Fold:
    """The case indices of one split, and the index of the repeat that it belongs to."""

    repeat: int
    training: Integers
    held_out: Integers


def create_folds(cohort: Cohort, options: TrainingOptions) -> list[Fold]:
    """Return the folds of every repeat. In each repeat, every case is held out once.

    A repeat has `options.folds` folds, or as many as the rarest class has subjects if that is fewer.

    Raises:
        InputError: `too_few_subjects`, if a fold would have to train without one of the classes.
    """
    if not options.folds:
        return []
    labels, subjects = cohort.labels, cohort.subjects
    subject_counts = [len(set(subjects[labels == label])) for label in range(len(cohort.classes))]
    if min(subject_counts) < 2:
        raise InputError(
            "too_few_subjects",
            f"only one subject is labelled {cohort.classes[int(np.argmin(subject_counts))]}, so nothing can be "
            f"cross-validated. Add subjects, or train an unvalidated model with {format_option('folds', 0)}.",
        )
    folds = []
    for repeat, seed in enumerate(range(options.seed, options.seed + options.repeats)):
        if options.by_batch:
            splits = _split_by_batch(cohort, options.folds, seed)
            remedy = f"Omit {format_option('hold_out_batches')}"
        else:
            splits = split_by_subject(labels, subjects, options.folds, seed)
            remedy = f"Add subjects, or use {format_option('folds', 0)}"
        if sum(len(held_out) for _, held_out in splits) < len(labels):
            raise InputError("too_few_subjects", f"a fold would have to train without one of the classes. {remedy}.")
        folds += [Fold(repeat, *split) for split in splits]
    return folds


def count_folds_per_repeat(folds: list[Fold]) -> int:
    """Return the number of folds in the first repeat."""
    return sum(fold.repeat == 0 for fold in folds)


def _split_by_batch(cohort: Cohort, fold_count: int, seed: int) -> list[tuple[Integers, Integers]]:
    """Exclude from training the held-out batches, and all other cases of their subjects."""
    batches, subjects = [case.batches for case in cohort.cases], cohort.subjects
    groups = [min(case_batches) for case_batches in batches if case_batches]
    if len(groups) < len(batches) or len(set(groups)) < 2:
        raise InputError(
            "bad_option", f"{format_option('hold_out_batches')} needs two batches or more, and a batch for every case."
        )
    splitter = GroupKFold(min(fold_count, len(set(groups))), shuffle=True, random_state=seed)
    splits: list[tuple[Integers, Integers]] = []
    for _, held_out in splitter.split(subjects, groups=groups):
        held_out_batches = frozenset[str]().union(*(batches[index] for index in held_out))
        is_other_batch = [held_out_batches.isdisjoint(case_batches) for case_batches in batches]
        training = np.flatnonzero(is_other_batch & ~np.isin(subjects, subjects[held_out]))
        if len(set(cohort.labels[training])) == len(cohort.classes):
            splits.append((training, held_out))
    return splits
