"""Trains a cross-validated, calibrated and exported model on a loaded cohort. It does not use the registry."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cytoserve.data.arrays import Integers
from cytoserve.engine.backends.onnx import OnnxBackend
from cytoserve.engine.scoring import CaseScorer
from cytoserve.evaluation.metrics import compute_metrics
from cytoserve.models.card import TrainedModel, TrainingRecord
from cytoserve.models.export import export_network
from cytoserve.models.variants import Variant
from cytoserve.postprocessing.burden.limits import AssaySettings
from cytoserve.training.cohort.loading import Cohort
from cytoserve.training.cohort.options import TrainingOptions
from cytoserve.training.cross_validation import score_folds
from cytoserve.training.fit import FittedModel, fit_models
from cytoserve.training.folds import count_folds_per_repeat, create_folds
from cytoserve.training.model_card import build_card
from cytoserve.training.out_of_fold import FoldScores, OutOfFoldScores, Predictions
from cytoserve.training.phenotypes import find_phenotypes, hold_out_phenotypes
from cytoserve.training.tuning import Tuner, get_tunable_settings
from cytoserve.workflows.reporter import ProgressCallback
from cytoserve.workflows.results import TrainingResult, tabulate_predictions

BRIER_TIE_WEIGHT = 1e-3


def train_model(
    cohort: Cohort,
    variant: Variant,
    settings: Any,
    options: TrainingOptions,
    *,
    fixed_settings: Collection[str] = (),
    cache_directory: Path | None = None,
    report_progress: ProgressCallback = lambda finished, total: None,
) -> TrainingResult:
    """Cross-validate `variant`, fit it to all cases, and calibrate it on the out-of-fold scores.

    Args:
        cohort: The cohort.
        variant: The variant to train.
        settings: The variant's settings.
        options: The folds, the seed and the number of tuning trials.
        fixed_settings: The names of the settings that tuning must not vary.
        cache_directory: If given, finished folds and searches are stored there and not repeated.
        report_progress: Called after each fit.
    """
    folds = create_folds(cohort, options)
    paths = [cache_directory and cache_directory / f"fold{index}.npz" for index in range(len(folds))]
    scores = {index: FoldScores.load(path) for index, path in enumerate(paths) if path and path.exists()}
    pending_indices = [index for index in range(len(folds)) if index not in scores]
    step_count = len(folds) + 2
    report_progress(len(scores), step_count)

    tunable_settings = get_tunable_settings(settings, fixed_settings) if options.trials else {}
    objective = partial(_compute_tuning_objective, seed=options.seed)
    tuner = Tuner(cohort, variant, settings, tunable_settings, options, objective, cache_directory)

    def fit_subsets(subsets: list[Integers]) -> Iterator[FittedModel]:
        subset_settings = [tuner.tune_settings(subset) if tunable_settings else settings for subset in subsets]
        return fit_models(cohort, subsets, variant, subset_settings, options)

    # The final model comes first, so that it is exported while the folds are being fitted.
    all_cases, phenotypes = np.arange(len(cohort.cases)), None
    if folds and isinstance(settings, AssaySettings) and not cohort.visits:
        (final_model,) = fit_subsets([all_cases])
        phenotypes = find_phenotypes(final_model.create_scorer(), cohort)
        folds = hold_out_phenotypes(folds, phenotypes, cohort.burden_tube)
        models = fit_subsets([folds[index].training for index in pending_indices]) if pending_indices else iter([])
    else:
        models = fit_subsets([all_cases, *(folds[index].training for index in pending_indices)])
        final_model = next(models)
    weights = [export_network(network) for network in final_model.networks]
    report_progress(len(scores) + 1, step_count)
    pending_folds = [folds[index] for index in pending_indices]
    for index, fold_scores in zip(pending_indices, score_folds(cohort, pending_folds, models), strict=True):
        scores[index] = fold_scores
        if path := paths[index]:
            fold_scores.save(path)
        report_progress(len(scores) + 1, step_count)

    out_of_fold, predictions, metrics = None, None, {}
    if folds:
        out_of_fold = OutOfFoldScores(
            cohort, folds, [scores[index] for index in range(len(folds))], variant, settings, phenotypes
        )
        predictions = out_of_fold.compute_predictions()
        metrics = compute_metrics(predictions, options.seed, cross_validated=True)
    record = TrainingRecord(
        fingerprint=cohort.fingerprint,
        sample_hashes=cohort.sample_hashes,
        subjects=len(set(cohort.subjects)),
        cases=len(cohort.cases),
        seed=options.seed,
        metrics=metrics,
    )
    scorer = CaseScorer(final_model.spec, [OnnxBackend(tube_weights) for tube_weights in weights])
    card, healthy_cells = build_card(scorer, final_model.fits, cohort, out_of_fold, record)
    weights = [replace(item, healthy_cells=healthy_cells.get(index)) for index, item in enumerate(weights)]
    report_progress(step_count, step_count)
    return TrainingResult(
        variant=variant.name,
        metrics=metrics,
        oof_predictions=tabulate_predictions(cohort, folds, predictions),
        folds=count_folds_per_repeat(folds),
        trials=options.trials if tunable_settings else 0,
        model=TrainedModel(card, weights),
        predictions=predictions,
    )


def _compute_tuning_objective(predictions: Predictions, seed: int) -> float:
    """Return the AUC, with a small Brier term to break the ties that are common in a small cohort."""
    metrics = compute_metrics(predictions, seed)
    return metrics["auc"] - BRIER_TIE_WEIGHT * metrics["brier"]
