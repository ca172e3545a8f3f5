"""Cross-validation that returns the out-of-fold predictions and discards the models."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

from cytoserve.models.variants import Variant
from cytoserve.training.cohort.loading import Cohort
from cytoserve.training.cohort.options import TrainingOptions
from cytoserve.training.fit import FittedModel, fit_models
from cytoserve.training.folds import Fold, create_folds
from cytoserve.training.out_of_fold import FoldScores, OutOfFoldScores, Predictions


def cross_validate(
    cohort: Cohort, variant: Variant, settings: Any, options: TrainingOptions, folds: Sequence[Fold] | None = None
) -> Predictions:
    """Return the out-of-fold predictions of `variant`, on `folds` or else on the folds that `options` define."""
    return cross_validate_candidates(cohort, variant, [settings], options, folds or create_folds(cohort, options))[0]


def cross_validate_candidates(
    cohort: Cohort, variant: Variant, candidates: Sequence[Any], options: TrainingOptions, folds: Sequence[Fold]
) -> list[Predictions]:
    """Return the out-of-fold predictions for each of the settings in `candidates`. All fits share one worker pool."""
    all_folds = [*folds] * len(candidates)
    fold_settings = [settings for settings in candidates for _ in folds]
    models = fit_models(cohort, [fold.training for fold in all_folds], variant, fold_settings, options)
    scores_by_candidate = batched(score_folds(cohort, all_folds, models), len(folds), strict=True)
    return [
        OutOfFoldScores(cohort, folds, scores, variant, settings).compute_predictions()
        for scores, settings in zip(scores_by_candidate, candidates, strict=True)
    ]


def score_folds(cohort: Cohort, folds: Sequence[Fold], models: Iterator[FittedModel]) -> Iterator[FoldScores]:
    """Score each fold's held-out cases with its model, as soon as that model is fitted."""
    for fold, model in zip(folds, models, strict=True):
        yield FoldScores.compute(model.create_scorer(), cohort, fold.held_out)
