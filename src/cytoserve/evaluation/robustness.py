"""Cross-validates a variant on degraded copies of a cohort, as the papers' robustness studies do."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cytoserve.data.case import CaseSample
from cytoserve.data.cell_types import read_cell_types
from cytoserve.data.sample import Sample
from cytoserve.evaluation.metrics import compute_metrics, compute_paired_differences
from cytoserve.models.variants import Variant
from cytoserve.training.cohort.loading import Cohort
from cytoserve.training.cohort.options import TrainingOptions
from cytoserve.training.cross_validation import cross_validate
from cytoserve.training.folds import Fold, create_folds

KEPT_FRACTIONS = {
    "cells": (0.75, 0.5, 0.25),
    "subjects": (0.75, 0.5, 0.25),
    "visits": (0.9, 0.75, 0.5),
    "cell-types": (0.75, 0.5),
}
"""By study: the fractions of the data that are left intact."""


@dataclass(frozen=True)
class RobustnessResult:
    """The cross-validated performance at one level of one study.

    Attributes:
        study: A key of `KEPT_FRACTIONS`, or `whole` for the intact cohort.
        kept: The fraction that was left intact.
        metrics: The metrics at this level.
        differences: These metrics minus those of the intact cohort, on the same folds.
    """

    study: str
    kept: float
    metrics: dict[str, float]
    differences: dict[str, float]


def list_applicable_studies(cohort: Cohort) -> list[str]:
    """Return the studies that `cohort` has the data for."""
    studies = ["cells", "subjects"]
    if len(cohort.visits) > 1:
        studies.append("visits")
    if all(tube.panel.cell_type_column for tube in cohort.tubes):
        studies.append("cell-types")
    return studies


def run_studies(
    cohort: Cohort, variant: Variant, settings: Any, studies: Sequence[str], options: TrainingOptions
) -> Iterator[RobustnessResult]:
    """Yield the result of the intact cohort, and then that of each level of each of `studies`."""
    folds = create_folds(cohort, options)
    baseline = cross_validate(cohort, variant, settings, options, folds)
    yield RobustnessResult("whole", 1.0, compute_metrics(baseline, options.seed, cross_validated=True), {})
    for study in studies:
        for fraction in KEPT_FRACTIONS[study]:
            rng = np.random.default_rng(options.seed)
            if study == "subjects":
                study_cohort, study_folds = cohort, [_drop_subjects(cohort, fold, fraction, rng) for fold in folds]
            else:
                study_cohort, study_folds = DEGRADATIONS[study](cohort, fraction, rng), folds
            predictions = cross_validate(study_cohort, variant, settings, options, study_folds)
            metrics = compute_metrics(predictions, options.seed, cross_validated=True)
            differences = compute_paired_differences(predictions, baseline, options.seed)
            yield RobustnessResult(study, fraction, metrics, differences)


def subsample_events(sample: Sample, event_count: int, rng: np.random.Generator) -> Sample:
    """Return a view of `event_count` random events of `sample` (at least one), in their original order."""
    return sample.select_rows(np.sort(rng.choice(len(sample), min(max(event_count, 1), len(sample)), replace=False)))


def map_samples(cohort: Cohort, transform: Callable[[CaseSample], Sample]) -> Cohort:
    """Return `cohort` with each sample replaced by `transform` of it, and without cell labels."""
    cases = []
    for case in cohort.cases:
        samples = [replace(case_sample, sample=transform(case_sample)) for case_sample in case.case.samples]
        cases.append(replace(case, case=replace(case.case, samples=samples)))
    return replace(cohort, cases=cases, cell_labels={})


def drop_cells(cohort: Cohort, kept_fraction: float, rng: np.random.Generator) -> Cohort:
    """Keep a random `kept_fraction` of each sample's events."""
    return map_samples(cohort, lambda item: subsample_events(item.sample, round(kept_fraction * len(item.sample)), rng))


def drop_visits(cohort: Cohort, kept_fraction: float, rng: np.random.Generator) -> Cohort:
    """Keep each visit with the probability `kept_fraction`. Every case keeps at least one sample of each tube."""
    cases = []
    for case in cohort.cases:
        samples = case.case.samples
        visits = sorted({str(sample.visit) for sample in samples})
        kept_visits = {visit for visit in visits if rng.random() < kept_fraction} or {visits[rng.integers(len(visits))]}
        for sample in samples:
            if not any(other.tube == sample.tube and other.visit in kept_visits for other in samples):
                kept_visits.add(str(sample.visit))
        indices = [index for index, sample in enumerate(samples) if sample.visit in kept_visits]
        kept_case = replace(case.case, samples=[samples[index] for index in indices])
        cases.append(replace(case, case=kept_case, burdens=[case.burdens[index] for index in indices]))
    return replace(cohort, cases=cases)


def corrupt_cell_types(cohort: Cohort, kept_fraction: float, rng: np.random.Generator) -> Cohort:
    """Keep each cell's type with the probability `kept_fraction`, and otherwise give it a random type."""
    columns = {tube.name: str(tube.panel.cell_type_column) for tube in cohort.tubes}
    case_samples = [case_sample for case in cohort.cases for case_sample in case.case.samples]
    type_names = {name for item in case_samples for name in read_cell_types(item.sample, columns[item.tube])}
    known_types = np.array(sorted(type_names), object)

    def relabel_cells(case_sample: CaseSample) -> Sample:
        sample, column = case_sample.sample, columns[case_sample.tube]
        names = read_cell_types(sample, column)
        names = np.where(rng.random(len(names)) < kept_fraction, names, rng.choice(known_types, len(names)))
        return replace(sample, text_columns={**sample.text_columns, column: lambda: names})

    return map_samples(cohort, relabel_cells)


DEGRADATIONS = {"cells": drop_cells, "visits": drop_visits, "cell-types": corrupt_cell_types}


def _drop_subjects(cohort: Cohort, fold: Fold, kept_fraction: float, rng: np.random.Generator) -> Fold:
    """Drop training subjects only, so that every level is evaluated on the same cases. Each class keeps one or more."""
    labels, subjects = cohort.labels[fold.training], cohort.subjects[fold.training]
    shuffled = rng.permutation(np.unique(subjects))
    by_class = (shuffled[np.isin(shuffled, subjects[labels == label])] for label in range(len(cohort.classes)))
    kept_subjects = np.concatenate([members[: max(1, round(kept_fraction * len(members)))] for members in by_class])
    return replace(fold, training=fold.training[np.isin(subjects, kept_subjects)])
