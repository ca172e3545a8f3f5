"""Computes a case's uncalibrated logits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cytoserve.data.arrays import Floats
from cytoserve.data.case import Case, CaseSample
from cytoserve.engine.backends.protocol import Backend
from cytoserve.engine.result import Detail
from cytoserve.engine.slots import Slot, assign_slots
from cytoserve.engine.threads import limit_blas_threads
from cytoserve.engine.tube_scoring import ScoredSample, TubeScorer
from cytoserve.models.card import ModelSpec
from cytoserve.postprocessing.burden.diagnostic import CellClassifier
from cytoserve.preprocessing.covariates import encode_covariates


@dataclass(frozen=True)
class ScoredCase:
    """A case after the networks have run.

    Attributes:
        inputs: The case's samples, by slot.
        samples: Their scores, by slot.
        covariates: The encoded covariates.
        logits: [tubes, classes], before calibration.
        details: The heads' additional tables.
    """

    inputs: dict[Slot, CaseSample]
    samples: dict[Slot, ScoredSample]
    covariates: Floats
    logits: Floats
    details: list[Detail]


class CaseScorer:
    """Runs each tube's network on a case. It is thread-safe.

    Attributes:
        spec: The model's specification.
        tube_scorers: One for each of `spec.tubes`.
    """

    def __init__(self, spec: ModelSpec, backends: Sequence[Backend]) -> None:
        self.spec = spec
        self.tube_scorers = [TubeScorer(tube, backend) for tube, backend in zip(spec.tubes, backends, strict=True)]

    @limit_blas_threads()
    def score_case(self, case: Case, classifiers: Mapping[int, CellClassifier] | None = None) -> ScoredCase:
        """Score every sample of `case`, also with a patient's `classifiers` by tube index, and run the heads."""
        inputs = assign_slots(self.spec, case)
        covariates = encode_covariates(self.spec.covariates, case.covariates)
        samples = {
            slot: self.tube_scorers[slot.tube].score_sample(case_sample.sample, (classifiers or {}).get(slot.tube))
            for slot, case_sample in inputs.items()
        }
        outputs = self._run_heads({slot: sample.pooled[None] for slot, sample in samples.items()}, covariates)
        details = [
            Detail(name, tube.name, dict(zip(tube.detail_names[name], table[0].tolist(), strict=True)))
            for tube, (_, *tables) in zip(self.spec.tubes, outputs, strict=True)
            for name, table in zip(sorted(tube.detail_names), tables, strict=True)
        ]
        return ScoredCase(inputs, samples, covariates, np.concatenate([logits for logits, *_ in outputs]), details)

    def compute_logits(self, pooled: Mapping[Slot, Floats], covariates: Floats) -> list[Floats]:
        """Convert each slot's [perturbations, pooled values] to each tube's [perturbations, classes] logits."""
        return [logits for logits, *_ in self._run_heads(pooled, covariates)]

    def _run_heads(self, pooled: Mapping[Slot, Floats], covariates: Floats) -> list[list[Floats]]:
        outputs = []
        for tube_index, scorer in enumerate(self.tube_scorers):
            by_visit = {slot.visit: values for slot, values in pooled.items() if slot.tube == tube_index}
            row_count, pooled_size = next(iter(by_visit.values())).shape
            stacked_features = np.zeros((row_count, scorer.tube.shape.visits, pooled_size))
            presence_mask = np.zeros(stacked_features.shape[:2])
            for visit_index, values in by_visit.items():
                stacked_features[:, visit_index] = values
                presence_mask[:, visit_index] = 1
            outputs.append(
                scorer.backend.run_head(stacked_features, presence_mask, np.tile(covariates, (row_count, 1)))
            )
        return outputs
