"""Finds which diseased samples hold the same leukaemia, so that cross-validation can hold a leukaemia out.

Folds by subject do not: in a spike-in cohort the subject is the donor, and every fold has every patient's cells.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cytoserve.data.arrays import Floats, Integers
from cytoserve.engine.scoring import CaseScorer
from cytoserve.postprocessing.burden.error_model import THRESHOLDS
from cytoserve.postprocessing.burden.fitting import compute_response_curve
from cytoserve.training.cohort.loading import Cohort
from cytoserve.training.folds import Fold

NO_PHENOTYPE = -1
HEALTHY_QUANTILE = 0.999
MAX_PROFILED_CELLS = 2000
MIN_ESTIMATED_CELLS = 20
SAME_PHENOTYPE_DISTANCE = 0.3
"""The root mean square difference of two samples' marker medians, in standard deviations within a population."""


@dataclass(frozen=True)
class Phenotypes:
    """The diseased populations of a cohort's cases.

    Attributes:
        burdens: [cases, tubes], from the manifest or else estimated. An estimate that shows no disease in a diseased
            case is NaN.
        indices: [cases], equal for cases of the same leukaemia, and `NO_PHENOTYPE` where there is none.
        blank_responses: [cases, tubes, thresholds + 1] the final model's response curves of the healthy cases, and zero
            for the others.
    """

    burdens: Floats
    indices: Integers
    blank_responses: Floats | float = 0.0

    @classmethod
    def from_subjects(cls, cohort: Cohort) -> Phenotypes:
        """Take the manifest's burdens, and assign each diseased subject a distinct phenotype index."""
        by_tube = [
            {sample.tube: burden for sample, burden in zip(case.case.samples, case.burdens, strict=True)}
            for case in cohort.cases
        ]
        burdens = np.array([[case[tube.name] for tube in cohort.tubes] for case in by_tube], float)
        return cls(burdens, np.where(cohort.labels == 0, NO_PHENOTYPE, cohort.subjects))


def find_phenotypes(scorer: CaseScorer, cohort: Cohort) -> Phenotypes:
    """Group the diseased cases by the marker medians of their highest-scoring cells in the burden tube.

    Without burdens in the manifest, a sample's burden is its excess of cells above the healthy `HEALTHY_QUANTILE`.
    `scorer` runs the model that was fitted to all cases.
    """
    burdens = Phenotypes.from_subjects(cohort).burdens
    burdens[cohort.labels == 0] = 0
    blank_responses, healthy_limits = _measure_healthy_cases(scorer, cohort)
    populations = {}
    for case_index in np.flatnonzero(cohort.labels).tolist():
        for slot, sample in scorer.score_case(cohort.cases[case_index].case).samples.items():
            if not cohort.has_burdens:
                excess = (sample.scores > healthy_limits[slot.tube]).sum() / sample.scored_count - (
                    1 - HEALTHY_QUANTILE
                )
                if excess * sample.scored_count >= MIN_ESTIMATED_CELLS:
                    burdens[case_index, slot.tube] = excess
            if slot.tube == cohort.burden_tube and burdens[case_index, slot.tube] > 0:
                cell_count = max(1, round(burdens[case_index, slot.tube] * sample.scored_count))
                rows = np.argsort(-sample.scores, kind="stable")[: cell_count : 1 + cell_count // MAX_PROFILED_CELLS]
                populations[case_index] = np.asarray(sample.prepared.read_block(rows).cells)

    indices = np.full(len(cohort.cases), NO_PHENOTYPE)
    cluster_profiles: list[tuple[Floats, Floats]] = []
    for case_index, cells in sorted(populations.items(), key=lambda item: -item[1].shape[1]):
        medians = np.median(cells, axis=1)
        distances = [
            np.sqrt(np.mean(((medians - centre) / deviations) ** 2)) for centre, deviations in cluster_profiles
        ]
        if distances and min(distances) < SAME_PHENOTYPE_DISTANCE + 2 / np.sqrt(cells.shape[1]):
            indices[case_index] = np.argmin(distances)
        else:
            indices[case_index] = len(cluster_profiles)
            cluster_profiles.append((medians, cells.std(axis=1) + 0.05))
    return Phenotypes(burdens, indices, blank_responses)


def hold_out_phenotypes(folds: Sequence[Fold], phenotypes: Phenotypes, burden_tube: int) -> list[Fold]:
    """Remove from one fold's training cases, in each repeat, each phenotype that folds by subject never hold out.

    It is a fold that has cases of the phenotype to measure, and that retains at least half of its training phenotypes.
    """
    indices, burdens, folds = phenotypes.indices, phenotypes.burdens[:, burden_tube], list(folds)
    initial_counts = [len(set(indices[fold.training]) - {NO_PHENOTYPE}) for fold in folds]
    removed_counts: Counter[int] = Counter()
    for repeat in range(1 + folds[-1].repeat):
        for phenotype in range(indices.max() + 1):
            held_out_burdens = {
                position: burdens[fold.held_out][indices[fold.held_out] == phenotype].sum()
                for position, fold in enumerate(folds)
                if fold.repeat == repeat and phenotype in indices[fold.held_out]
            }
            if any(phenotype not in indices[folds[position].training] for position in held_out_burdens):
                continue
            candidates = [
                position
                for position in held_out_burdens
                if 2 * (removed_counts[position] + 1) <= initial_counts[position]
            ]
            if candidates:
                position = min(candidates, key=lambda position: (removed_counts[position], -held_out_burdens[position]))
                training = folds[position].training
                folds[position] = replace(folds[position], training=training[indices[training] != phenotype])
                removed_counts[position] += 1
    return folds


def _measure_healthy_cases(scorer: CaseScorer, cohort: Cohort) -> tuple[Floats, Floats]:
    """Return `Phenotypes.blank_responses`, and each tube's median `HEALTHY_QUANTILE` of the cell scores."""
    responses = np.zeros((len(cohort.cases), len(cohort.tubes), len(THRESHOLDS) + 1))
    quantiles = np.full(responses.shape[:2], np.nan)
    for case_index in np.flatnonzero(cohort.labels == 0).tolist():
        for slot, sample in scorer.score_case(cohort.cases[case_index].case).samples.items():
            responses[case_index, slot.tube] = compute_response_curve(
                sample.scores, sample.mean_score, sample.scored_count
            )
            quantiles[case_index, slot.tube] = np.nanquantile(sample.scores, HEALTHY_QUANTILE)
    return responses, np.nanmedian(quantiles, axis=0)
