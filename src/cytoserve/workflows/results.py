"""The results of training and comparison."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from cytoserve.engine.predictor import Predictor
from cytoserve.evaluation.metrics import get_ranking_key
from cytoserve.models.card import TrainedModel
from cytoserve.training.cohort.loading import Cohort
from cytoserve.training.folds import Fold
from cytoserve.training.out_of_fold import Predictions


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainingResult:
    """A trained model and its cross-validation.

    Attributes:
        name: The registered name, or None if the model was not registered.
        version: The registered version number, or None.
        variant: The name of the variant.
        metrics: The cross-validated metrics, each with its 95% interval under the suffixes `_low` and `_high`. It is
            empty with `folds=0`.
        oof_predictions: The out-of-fold predictions, with a row for each case in each repeat. The columns are `case`,
            `subject`, `repeat` and `fold` (both from 0), the true `label`, and the calibrated `probability_<class>`.
            They are followed by the uncalibrated `log_odds_<class>`, from which the AUC is computed, and for a model
            with limits by `burden` and `true_burden`.
        folds: The number of folds in each repeat.
        trials: The number of tuning trials in each fold.
        warnings: What can make the metrics misleading, such as a label that follows the batch.
        model: The card and the weights.
        predictions: The out-of-fold predictions as arrays, or None with `folds=0`.
    """

    name: str | None = None
    version: int | None = None
    variant: str
    metrics: dict[str, float]
    oof_predictions: pd.DataFrame = field(repr=False)
    folds: int
    trials: int = 0
    warnings: list[str] = field(default_factory=list)
    model: TrainedModel = field(repr=False)
    predictions: Predictions | None = field(repr=False)

    @cached_property
    def predictor(self) -> Predictor:
        """The final model, which was fitted to all cases, loaded on `CYTOSERVE_DEVICE`."""
        return Predictor.from_model(self.model, None, self.name, self.version)

    def __getstate__(self) -> dict[str, object]:
        """Omit the cached predictor, whose runtime sessions cannot be pickled."""
        return {name: value for name, value in vars(self).items() if name != "predictor"}


@dataclass(frozen=True, eq=False)
class ComparisonResult:
    """Several variants, cross-validated on the same folds.

    Attributes:
        results: By variant name, in the order requested.
        against_best: By variant name: its metrics minus those of the best variant, with paired intervals.
        skipped: By variant name: why `models="all"` left it out.
        warnings: What can make the metrics misleading.
    """

    results: dict[str, TrainingResult]
    against_best: dict[str, dict[str, float]] = field(repr=False)
    skipped: dict[str, str]
    warnings: list[str]

    @property
    def ranking(self) -> list[TrainingResult]:
        """The results from best to worst: by AUC, with ties broken by the Brier score."""
        return sorted(self.results.values(), key=lambda result: get_ranking_key(result.metrics), reverse=True)

    @property
    def best(self) -> TrainingResult:
        """The first of `ranking`."""
        return self.ranking[0]

    @property
    def metrics(self) -> pd.DataFrame:
        """A row for each variant in the order of `ranking`, and a column for each metric."""
        rows = {result.variant: result.metrics for result in self.ranking}
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("variant")

    @property
    def oof_predictions(self) -> pd.DataFrame:
        """Every variant's `TrainingResult.oof_predictions`, with the column `variant` first."""
        tables = {variant: result.oof_predictions for variant, result in self.results.items()}
        return pd.concat(tables, names=["variant"]).reset_index("variant").reset_index(drop=True)


def tabulate_predictions(cohort: Cohort, folds: Sequence[Fold], predictions: Predictions | None) -> pd.DataFrame:
    """Return the table of `TrainingResult.oof_predictions`, by repeat and then in the cohort's order."""
    repeat_count, case_count = (0 if predictions is None else len(predictions.probabilities)), len(cohort.cases)
    fold_indices = np.zeros((repeat_count, case_count), int)
    for repeat in range(repeat_count):
        for fold_index, fold in enumerate(fold for fold in folds if fold.repeat == repeat):
            fold_indices[repeat, fold.held_out] = fold_index
    columns: dict[str, object] = {
        "case": [case.case.id for case in cohort.cases] * repeat_count,
        "subject": [case.subject for case in cohort.cases] * repeat_count,
        "repeat": np.repeat(np.arange(repeat_count), case_count),
        "fold": fold_indices.ravel(),
        "label": [cohort.classes[case.label] for case in cohort.cases] * repeat_count,
    }
    for prefix, attribute in (("probability", "probabilities"), ("log_odds", "rankings")):
        values = np.zeros((0, len(cohort.classes))) if predictions is None else getattr(predictions, attribute)
        columns |= {f"{prefix}_{name}": values[..., index].ravel() for index, name in enumerate(cohort.classes)}
    if predictions is not None and predictions.burdens is not None:
        columns["burden"] = predictions.burdens.ravel()
    if predictions is not None and predictions.true_burdens is not None:
        columns["true_burden"] = np.tile(predictions.true_burdens, repeat_count)
    return pd.DataFrame(columns)
