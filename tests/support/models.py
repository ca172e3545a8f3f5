"""Predictors for models that were fitted without cross-validation or export."""

from dataclasses import replace

from cytoserve.engine.backends.torch import TorchBackend
from cytoserve.engine.predictor import Predictor
from cytoserve.models.card import TrainingRecord
from cytoserve.training.cohort.loading import Cohort
from cytoserve.training.fit import FittedModel
from cytoserve.training.model_card import build_card


def create_predictor(model: FittedModel, cohort: Cohort, case_indices=None) -> Predictor:
    """Return an uncalibrated torch predictor of `model`, which was fitted to `case_indices` of `cohort`, or to all."""
    if case_indices is not None:
        cohort = replace(cohort, cases=[cohort.cases[case_index] for case_index in case_indices])
    record = TrainingRecord(
        fingerprint="",
        sample_hashes=[],
        subjects=len(set(cohort.subjects)),
        cases=len(cohort.cases),
        seed=0,
        metrics={},
    )
    card, _ = build_card(model.create_scorer(), model.fits, cohort, None, record)
    return Predictor(card, [TorchBackend(network) for network in model.networks])
