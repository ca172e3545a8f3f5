"""Builds the final model's card and stored cells, from one pass over the cohort and from the out-of-fold scores."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cytoserve.engine.attribution import attribute_logit
from cytoserve.engine.importance import compute_importances
from cytoserve.engine.scoring import CaseScorer
from cytoserve.models.card import ModelCard, TrainingRecord, Tube, TubeSpec
from cytoserve.models.contract import Fit
from cytoserve.models.variants import VARIANTS
from cytoserve.postprocessing.burden.limits import BurdenLimits
from cytoserve.postprocessing.calibration.parameters import Calibration
from cytoserve.postprocessing.quality.checks import QualityMetrics
from cytoserve.postprocessing.quality.fitting import fit_drift_reference
from cytoserve.postprocessing.surrogate_gates.fitting import DrawnSample, draw_cells, fit_gating
from cytoserve.postprocessing.surrogate_gates.gates import DEFAULT_SCORE_THRESHOLD
from cytoserve.preprocessing.intensities import IntensityReader
from cytoserve.training.cohort.loading import Cohort
from cytoserve.training.healthy_cells import HealthyCellCollector
from cytoserve.training.out_of_fold import OutOfFoldScores


@dataclass
class _TubeObservations:
    """The statistics of one tube's samples, accumulated in a pass over the cohort."""

    case_indices: list[int] = field(default_factory=list)
    metrics: list[QualityMetrics] = field(default_factory=list)
    subsamples: list[DrawnSample] = field(default_factory=list)


def build_card(
    scorer: CaseScorer, fits: list[Fit], cohort: Cohort, out_of_fold: OutOfFoldScores | None, record: TrainingRecord
) -> tuple[ModelCard, dict[int, bytes]]:
    """Measure the importances, quality ranges and surrogate gates of the model that was fitted to all of `cohort`.

    Args:
        scorer: Runs the final model.
        fits: The family's fit of each tube.
        cohort: The training cohort.
        out_of_fold: The source of the calibration and the limits, or None if there was no cross-validation.
        record: The model's provenance.

    Returns:
        The card, and the stored `HealthyCells` of each tube that has limits, by tube index.
    """
    spec = scorer.spec
    limits = {} if out_of_fold is None else out_of_fold.fit_limits()
    calibration = (
        Calibration.create_uniform(len(spec.tubes), len(spec.classes))
        if out_of_fold is None
        else out_of_fold.fit_calibration()
    )
    observations = [_TubeObservations() for _ in spec.tubes]
    collectors = {index: HealthyCellCollector(cohort, spec.tubes[index].shape.markers) for index in limits}
    case_importances = []
    sample_count = len(cohort.cases) * max(1, len(spec.visits))
    for case_index, case in enumerate(cohort.cases):
        scored_case = scorer.score_case(case.case)
        case_importances.append(compute_importances(scorer, calibration, scored_case, case.label))
        cell_scores = attribute_logit(spec, calibration, scored_case, case.label).scores
        for slot, sample in scored_case.samples.items():
            tube, metrics = spec.tubes[slot.tube], sample.quality
            if out_of_fold is not None:  # No cell is novel to the model that was trained on it.
                metrics = replace(metrics, novel_fraction=float(out_of_fold.novel_fractions[case_index, slot.tube]))
            scores = cell_scores[slot] * sample.scored_count if tube.attribution else cell_scores[slot]
            intensities = IntensityReader(sample.prepared.sample, tube.panel, tube.explained_markers)
            cells = draw_cells(scores, sample.scored_count, sample_count, intensities.read_rows)
            if case.label == 0 and slot.tube in collectors:
                collectors[slot.tube].add_sample(case, sample)
            observations[slot.tube].case_indices.append(case_index)
            observations[slot.tube].metrics.append(metrics)
            observations[slot.tube].subsamples.append(DrawnSample(cells, case.label, case.subject))
    has_burden = VARIANTS[spec.variant].has_burden
    tubes = [
        _build_tube(tube, fits[index], cohort, observations[index], limits.get(index), has_burden)
        for index, tube in enumerate(spec.tubes)
    ]
    card = ModelCard(
        **dict[str, Any](vars(spec), tubes=tubes),
        calibration=calibration,
        importances=_combine_importances(tubes, case_importances),
        training=record,
    )
    return card, {index: collector.to_bytes() for index, collector in collectors.items()}


def _build_tube(
    spec: TubeSpec,
    fit: Fit,
    cohort: Cohort,
    observations: _TubeObservations,
    limits: BurdenLimits | None,
    has_burden: bool,
) -> Tube:
    labels, subjects = cohort.labels[observations.case_indices], cohort.subjects[observations.case_indices]
    reference = fit_drift_reference(spec.drift_reference, observations.metrics, labels, subjects, spec.shape.classes)
    gating = fit_gating(
        spec.panel,
        spec.explained_markers,
        observations.subsamples,
        class_count=spec.shape.classes,
        threshold=DEFAULT_SCORE_THRESHOLD if has_burden else None,
        per_cell=spec.attribution is not None,
    )
    return Tube(
        **dict[str, Any](vars(spec), drift_reference=reference),
        limits=limits,
        gating=gating,
        findings=fit.findings,
        importances=fit.importances,
    )


def _combine_importances(tubes: list[Tube], case_importances: list[dict[str, float]]) -> dict[str, float]:
    """Return the family's importances, each from the tube where it is largest, or else the cases' mean magnitudes."""
    family_importances = sorted((item for tube in tubes for item in tube.importances.items()), key=lambda item: item[1])
    importances = dict(family_importances) or {
        marker: float(np.mean([abs(case[marker]) for case in case_importances])) for marker in case_importances[0]
    }
    return dict(sorted(importances.items(), key=lambda item: -item[1]))
