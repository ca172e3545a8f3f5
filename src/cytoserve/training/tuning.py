"""Tunes a variant's settings with Optuna, by inner cross-validation on a fold's training cases."""

import hashlib
import json
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cytoserve.data.arrays import Integers
from cytoserve.errors import InputError, format_option
from cytoserve.files import write_atomically
from cytoserve.models.variants import Variant
from cytoserve.training.cohort.loading import Cohort
from cytoserve.training.cohort.options import TrainingOptions
from cytoserve.training.cross_validation import cross_validate_candidates
from cytoserve.training.folds import create_folds
from cytoserve.training.out_of_fold import Predictions
from cytoserve.training.settings import create_settings

INNER_FOLDS = 3
TRIALS_PER_BATCH = 4
"""A constant, so that the result does not depend on the number of cores."""
MAX_FACTORS = {
    "freedom": 30, "learning_rate": 5, "weight_decay": 10, "steps": 2, "hidden": 2, "filters": 2, "clusters": 2.5,
    "top_share": 10, "shift": 3, "healthy_weight": 4, "bandwidth": 2, "normal_noise": 1.5, "phenotypes": 4,
}  # fmt: skip
"""A setting with one of these names is searched from its default divided by the factor to its default times it."""


def get_tunable_settings(settings: Any, fixed_names: Collection[str]) -> dict[str, Any]:
    """Return the settings that tuning varies, with their starting values. Those in `fixed_names` are excluded."""
    tunable_settings = {
        name: value
        for name, value in asdict(settings).items()
        if name in MAX_FACTORS and name not in fixed_names and value
    }
    if tunable_settings.get("top_share") == 1:
        del tunable_settings["top_share"]
    return tunable_settings


@dataclass(frozen=True)
class Tuner:
    """Searches for the factors by which to multiply the tunable settings.

    Attributes:
        cohort: The cohort before splitting.
        variant: The variant to tune.
        settings: The starting settings.
        tunable: The result of `get_tunable_settings`.
        options: The number of trials, the seed and the number of jobs.
        objective: The function of the inner out-of-fold predictions to maximise.
        cache_directory: If given, each finished search is stored there and not repeated.
    """

    cohort: Cohort
    variant: Variant
    settings: Any
    tunable: dict[str, Any]
    options: TrainingOptions
    objective: Callable[[Predictions], float]
    cache_directory: Path | None = None

    def tune_settings(self, case_indices: Integers) -> Any:
        """Return the best settings, using only the cases at `case_indices`."""
        if self.cache_directory is None:
            return self._apply_factors(self._search_factors(case_indices))
        path = self.cache_directory / f"tuned-{hashlib.sha256(case_indices.tobytes()).hexdigest()[:16]}.json"
        if not path.exists():
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(json.dumps(self._search_factors(case_indices)))
        return self._apply_factors(json.loads(path.read_text()))

    def _apply_factors(self, factors: dict[str, float]) -> Any:
        scaled_settings = {name: _scale_value(self.tunable[name], factor) for name, factor in factors.items()}
        return create_settings(self.variant, asdict(self.settings) | scaled_settings)

    def _search_factors(self, case_indices: Integers) -> dict[str, float]:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        options = self.options
        cohort = replace(self.cohort, cases=[self.cohort.cases[index] for index in case_indices])
        try:
            folds = create_folds(cohort, replace(options, folds=INNER_FOLDS, repeats=1, by_batch=False))
        except InputError as error:
            message = f"a class has too few training subjects for tuning's inner folds. Omit {format_option('trials')}."
            raise InputError(error.code, message) from None
        space = {
            name: optuna.distributions.FloatDistribution(1 / MAX_FACTORS[name], MAX_FACTORS[name], log=True)
            for name in self.tunable
        }
        sampler = optuna.samplers.TPESampler(n_startup_trials=2 * TRIALS_PER_BATCH, seed=options.seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        study.enqueue_trial(dict.fromkeys(space, 1.0))
        for start in range(0, options.trials, TRIALS_PER_BATCH):
            trials = [study.ask(dict(space)) for _ in range(min(TRIALS_PER_BATCH, options.trials - start))]
            candidates = [self._apply_factors(trial.params) for trial in trials]
            results = cross_validate_candidates(cohort, self.variant, candidates, options, folds)
            for trial, predictions in zip(trials, results, strict=True):
                study.tell(trial, self.objective(predictions))
        return dict(study.best_params)


def _scale_value(value: Any, factor: float) -> Any:
    if isinstance(value, tuple):
        return tuple(_scale_value(item, factor) for item in value)
    return max(2, int(np.rint(value * factor))) if isinstance(value, int) else value * factor
