"""The benchmarked models, with default settings, and their equivalence to the reference implementation."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import cytoserve
from benchmarks.speed.reference.model import ReferenceModel
from benchmarks.speed.simulation import write_cohort
from cytoserve.data.case import Case, CaseSample
from cytoserve.data.io.reading import read_sample
from cytoserve.engine.predictor import Predictor
from cytoserve.models.variants import VARIANTS
from cytoserve.workflows.results import TrainingResult


@dataclass(frozen=True)
class ModelSpec:
    """The variant and the input shape of a benchmarked model."""

    variant: str = "csnn-reg"
    marker_count: int = 16
    tube_count: int = 1
    transform: str | None = None

    @property
    def name(self) -> str:
        return "-".join(str(value) for value in vars(self).values() if value)

    def train(self) -> TrainingResult:
        """Train and register on a simulated cohort. Only burden variants are cross-validated, to fit their limits."""
        fold_count = 2 if VARIANTS[self.variant].has_burden else 0
        with tempfile.TemporaryDirectory() as directory:
            manifest_path = write_cohort(Path(directory), marker_count=self.marker_count, tube_count=self.tube_count)
            return cytoserve.train(
                manifest_path, self.variant, self.name, transform=self.transform or [], folds=fold_count, jobs=1
            )


def check_agreement(
    predictor: Predictor, reference_model: ReferenceModel, contents: list[bytes], compensated: bool = False
) -> None:
    """Exit if over 0.1% of the cell scores differ. Cells on a gate or cluster boundary can differ by rounding."""
    contents_by_tube = {tube.name or "": content for tube, content in zip(predictor.card.tubes, contents, strict=True)}
    samples = [
        CaseSample.from_label(read_sample(content, compensated=compensated), tube)
        for tube, content in contents_by_tube.items()
    ]
    scored_case = predictor.score_case(Case(samples))
    scores = np.concatenate([sample.scores for sample in scored_case.samples.values()])
    reference_scores = reference_model.predict(contents, include_scores=True)["scores"]
    if (mismatch_fraction := np.mean(np.abs(scores - reference_scores) > 1e-3 * np.abs(reference_scores).max())) > 1e-3:
        raise SystemExit(
            f"{predictor.card.variant}: the implementations differ on {mismatch_fraction:.1%} of the cells."
        )
