"""Out-of-fold scores, and the calibration, limits and predictions that are derived from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cytoserve.data.arrays import Floats, Integers
from cytoserve.engine.decision import reconcile_probabilities
from cytoserve.engine.scoring import CaseScorer
from cytoserve.files import write_atomically
from cytoserve.models.variants import BurdenMode, Variant
from cytoserve.postprocessing.burden.error_model import THRESHOLDS
from cytoserve.postprocessing.burden.fitting import (
    HeldOutSamples,
    check_burden_unit,
    compute_response_curve,
    estimate_from_curve,
    fit_limits,
)
from cytoserve.postprocessing.burden.limits import AssaySettings, BurdenLimits
from cytoserve.postprocessing.calibration.fitting import fit_calibration
from cytoserve.postprocessing.calibration.parameters import Calibration, compute_log_odds
from cytoserve.training.cohort.loading import Cohort
from cytoserve.training.folds import Fold
from cytoserve.training.phenotypes import NO_PHENOTYPE, Phenotypes


@dataclass(frozen=True)
class Predictions:
    """Predictions for labelled cases, from models that were not trained on their subjects.

    Attributes:
        labels: [cases] true class indices.
        subjects: [cases] subject indices.
        probabilities: [repeats, cases, classes]. In cross-validation, they are calibrated on the other folds.
        rankings: [repeats, cases, classes] scores for the ranking metrics. In cross-validation they are log odds with
            the tubes weighted but not calibrated, since a per-fold slope and bias would reorder the cases.
        burdens: [repeats, cases] estimated burdens.
        true_burdens: [cases].
        calls: [cases] the class indices that users receive, and -1 where the label is withheld. With None, a case's
            call is its most probable class.
    """

    labels: Integers
    subjects: Integers
    probabilities: Floats
    rankings: Floats
    burdens: Floats | None = None
    true_burdens: Floats | None = None
    calls: Integers | None = None


@dataclass(frozen=True)
class FoldScores:
    """One fold's outputs for its held-out cases. Every array's leading axes are [cases, tubes].

    Attributes:
        logits: By class, before calibration.
        novel_fractions: The largest over a case's visits.
        cell_counts: The number of scored cells.
        responses: The response curves, if the model has a burden.
    """

    logits: Floats
    novel_fractions: Floats
    cell_counts: Floats
    responses: Floats

    @classmethod
    def compute(cls, scorer: CaseScorer, cohort: Cohort, case_indices: Integers) -> FoldScores:
        """Score all cells of the cases at `case_indices`."""
        shape = len(case_indices), len(cohort.tubes)
        scores = cls(
            logits=np.zeros((*shape, len(cohort.classes))),
            novel_fractions=np.zeros(shape),
            cell_counts=np.zeros(shape),
            responses=np.zeros((*shape, len(THRESHOLDS) + 1)),
        )
        for row, case_index in enumerate(case_indices):
            scored_case = scorer.score_case(cohort.cases[case_index].case)
            scores.logits[row] = scored_case.logits
            for slot, sample in scored_case.samples.items():
                index = row, slot.tube
                scores.novel_fractions[index] = max(scores.novel_fractions[index], sample.quality.novel_fraction)
                scores.cell_counts[index] = sample.scored_count
                if scorer.spec.burden_tube is not None:
                    scores.responses[index] = compute_response_curve(
                        sample.scores, sample.mean_score, sample.scored_count
                    )
        return scores

    def save(self, path: Path) -> None:
        """Write the arrays to an `.npz` file."""
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, **vars(self))

    @classmethod
    def load(cls, path: Path) -> FoldScores:
        """Read a file written by `save`."""
        with np.load(path) as arrays:
            return cls(**arrays)


class OutOfFoldScores:
    """The `FoldScores` of all folds, as arrays whose leading axes are [repeats, cases, tubes].

    Without `phenotypes`, limits need the manifest's burdens, and each diseased subject is a distinct phenotype.

    Attributes:
        novel_fractions: [cases, tubes], averaged over the repeats.
    """

    def __init__(
        self,
        cohort: Cohort,
        folds: Sequence[Fold],
        scores: Sequence[FoldScores],
        variant: Variant,
        settings: object,
        phenotypes: Phenotypes | None = None,
    ) -> None:
        self._cohort = cohort
        self._folds = folds
        self._counts_cells = variant.burden_mode is BurdenMode.CALIBRATED_COUNT
        has_burdens = cohort.has_burdens or phenotypes is not None
        self._assay = settings if has_burdens and isinstance(settings, AssaySettings) else None
        self._phenotypes = phenotypes or Phenotypes.from_subjects(cohort)
        self._logits = self._stack_folds([fold.logits for fold in scores])
        self._responses = self._stack_folds([fold.responses for fold in scores])
        self._cell_counts = self._stack_folds([fold.cell_counts for fold in scores])
        self.novel_fractions = self._stack_folds([fold.novel_fractions for fold in scores]).mean(axis=0)
        indices = self._phenotypes.indices
        is_unseen = [~np.isin(indices[fold.held_out], [NO_PHENOTYPE, *indices[fold.training]]) for fold in folds]
        self._is_unseen = self._stack_folds([mask.astype(float) for mask in is_unseen]) > 0

    def fit_calibration(self) -> Calibration:
        """Fit the final model's calibration to all out-of-fold logits."""
        return fit_calibration(self._logits, self._cohort.labels, self._cohort.subjects)

    def fit_limits(self) -> dict[int, BurdenLimits]:
        """Fit the final model's limits, by tube index, for the tubes that have burdens."""
        # The final model's scores are not on exactly the scale of the folds', so its blanks are a lower bound.
        tubes = self._select_samples(slice(None), np.arange(len(self._cohort.cases)), self._phenotypes.blank_responses)
        limits = self._fit_tube_limits(tubes)
        if limits and self._cohort.has_burdens:
            check_burden_unit([(tubes[index], tube_limits) for index, tube_limits in limits.items()])
        return limits

    def compute_predictions(self) -> Predictions:
        """Return what would have been served for each case, with the calibration and limits of the other folds."""
        cohort = self._cohort
        labels, subjects, class_count = cohort.labels, cohort.subjects, len(cohort.classes)
        probabilities, rankings = np.zeros((2, *self._logits.shape[:2], class_count))
        burdens = np.zeros(self._logits.shape[:2])
        for fold in self._folds:
            logits, held_out = self._logits[fold.repeat], (fold.repeat, fold.held_out)
            calibration = fit_calibration(logits[None, fold.training], labels[fold.training], subjects[fold.training])
            log_probabilities = calibration.compute_log_probabilities(logits[fold.held_out])
            if self._assay is not None:
                log_probabilities, burdens[held_out] = self._apply_limits(fold, log_probabilities)
            probabilities[held_out] = np.exp(log_probabilities)
            tube_weights = np.divide(calibration.weights, sum(calibration.weights)).tolist()
            weighting = Calibration(tube_weights, [0.0] * class_count, is_fitted=False)
            uncalibrated_log_probabilities = weighting.compute_log_probabilities(logits[fold.held_out])
            rankings[held_out] = np.transpose(
                [compute_log_odds(uncalibrated_log_probabilities, label) for label in range(class_count)]
            )
        if self._assay is None:
            return Predictions(labels, subjects, probabilities, rankings)
        true_burdens = self._phenotypes.burdens[:, cohort.burden_tube] if cohort.has_burdens else None
        return Predictions(labels, subjects, probabilities, rankings, burdens, true_burdens)

    def _apply_limits(self, fold: Fold, log_probabilities: Floats) -> tuple[Floats, list[float]]:
        """Return the held-out cases' log probabilities after the decision rule, and their burdens."""
        other_cases = np.setdiff1d(np.arange(len(self._cohort.cases)), fold.held_out)
        limits = self._fit_tube_limits(self._select_samples(slice(fold.repeat, fold.repeat + 1), other_cases))
        burden_tube, reconciled_rows, fractions = self._cohort.burden_tube, [], []
        for case_index, case_log_probabilities in zip(fold.held_out, log_probabilities, strict=True):
            curves, cell_counts = self._responses[fold.repeat, case_index], self._cell_counts[fold.repeat, case_index]
            burdens = {tube: estimate_from_curve(limits[tube], curves[tube], int(cell_counts[tube])) for tube in limits}
            reconciled_rows.append(
                reconcile_probabilities(case_log_probabilities, burdens, limits) if limits else case_log_probabilities
            )
            fractions.append(burdens[burden_tube].fraction if burden_tube in burdens else curves[burden_tube, -1])
        return np.array(reconciled_rows), fractions

    def _stack_folds(self, values_by_fold: Sequence[Floats]) -> Floats:
        stacked_values = np.zeros((1 + self._folds[-1].repeat, len(self._cohort.cases), *values_by_fold[0].shape[1:]))
        for fold, values in zip(self._folds, values_by_fold, strict=True):
            stacked_values[fold.repeat, fold.held_out] = values
        return stacked_values

    def _select_samples(
        self, repeats: slice, case_indices: Integers, min_responses: Floats | float = 0.0
    ) -> list[HeldOutSamples]:
        """Average each case over `repeats` or, if its phenotype was unseen in some of them, over those."""
        is_unseen = self._is_unseen[repeats][:, case_indices]
        weights = np.where(is_unseen.any(axis=0), is_unseen, 1.0)
        responses = np.einsum("rc,rctk->ctk", weights / weights.sum(axis=0), self._responses[repeats][:, case_indices])
        responses = np.maximum(responses, min_responses)
        return [
            HeldOutSamples(
                responses=responses[:, tube],
                cell_counts=self._cell_counts[repeats][:, case_indices, tube].mean(axis=0),
                burdens=self._phenotypes.burdens[case_indices, tube],
                subjects=self._cohort.subjects[case_indices],
                phenotypes=self._phenotypes.indices[case_indices],
                is_unseen=is_unseen.any(axis=0),
            )
            for tube in range(len(self._cohort.tubes))
        ]

    def _fit_tube_limits(self, tubes: Sequence[HeldOutSamples]) -> dict[int, BurdenLimits]:
        if self._assay is None:
            return {}
        limits = {index: fit_limits(samples, self._assay, self._counts_cells) for index, samples in enumerate(tubes)}
        # Estimated burdens that held-out models cannot recover mean that the disease is not a cell population.
        return {
            index: tube_limits
            for index, tube_limits in limits.items()
            if tube_limits is not None and (self._cohort.has_burdens or not tube_limits.is_blind)
        }
