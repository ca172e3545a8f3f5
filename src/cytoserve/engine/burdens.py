"""Measures each tube's burden with the cohort model and, if there is one, with the patient's diagnostic sample."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from cytoserve.data.arrays import Floats
from cytoserve.engine.diagnostic import TubeDiagnostic
from cytoserve.engine.slots import Slot
from cytoserve.engine.tube_scoring import ScoredSample
from cytoserve.models.card import ModelCard
from cytoserve.postprocessing.burden.estimation import POSITIVE_STATUSES, Burden, estimate_burden
from cytoserve.postprocessing.quality.checks import Flag


@dataclass(frozen=True)
class CaseBurdens:
    """A case's burdens before the decision rule. All are empty for a model without a burden.

    Attributes:
        by_tube: The burden of each tube index.
        diagnostic_scores: The cell scores of the tubes whose burden comes from the diagnostic sample.
        flags: The findings about the diagnostic samples.
        unused_diagnostic_tubes: The indices of the tubes that have a diagnostic sample but no limits.
    """

    by_tube: dict[int, Burden] = field(default_factory=dict)
    diagnostic_scores: dict[int, Floats] = field(default_factory=dict)
    flags: list[Flag] = field(default_factory=list)
    unused_diagnostic_tubes: list[int] = field(default_factory=list)


def measure_burdens(
    card: ModelCard, samples: Mapping[Slot, ScoredSample], diagnostics: Mapping[int, TubeDiagnostic | None]
) -> CaseBurdens:
    """Return each tube's burden: the diagnostic sample's, unless the cohort model finds more disease.

    A leukaemia can change its phenotype after diagnosis, so disease that either finds is disease.
    """
    burdens = CaseBurdens(unused_diagnostic_tubes=[index for index, item in diagnostics.items() if item is None])
    if card.burden_tube is None:
        return burdens
    for slot, sample in samples.items():
        tube, diagnostic = card.tubes[slot.tube], diagnostics.get(slot.tube)
        burden = estimate_burden(tube.limits, sample.scores, sample.mean_score, sample.scored_count)
        burdens.by_tube[slot.tube] = burden
        if diagnostic is None:
            continue
        if diagnostic.reference is None or sample.diagnostic_scores is None:
            message = "The diagnostic sample has no abnormal population, so only the cohort model was used."
            burdens.flags.append(Flag("no_diagnostic_population", message, tube.name))
            continue
        patient_burden = estimate_burden(diagnostic.reference.limits, sample.diagnostic_scores, 0, sample.scored_count)
        if _has_other_disease(burden, patient_burden):
            message = (
                f"The cohort model finds {burden.fraction:.3%}, but only {patient_burden.fraction:.3%} of the cells "
                "match the diagnostic sample. The phenotype may have changed."
            )
            burdens.flags.append(Flag("phenotype_change", message, tube.name))
        else:
            burdens.by_tube[slot.tube] = replace(patient_burden, reference="diagnostic")
            burdens.diagnostic_scores[slot.tube] = sample.diagnostic_scores
            if _exceeds_cohort_interval(burden, patient_burden):
                message = (
                    f"{patient_burden.fraction:.3%} of the cells match the diagnostic sample, but the cohort model "
                    f"finds only {burden.fraction:.3%}. They may be the patient's normal cells. Review the plots."
                )
                burdens.flags.append(Flag("diagnostic_excess", message, tube.name))
    return burdens


def _has_other_disease(cohort_burden: Burden, patient_burden: Burden) -> bool:
    """Return True if the cohort model is positive, and the patient's classifier is negative or significantly lower."""
    if cohort_burden.status not in POSITIVE_STATUSES or not (cohort_burden.interval and patient_burden.interval):
        return False
    return patient_burden.status not in POSITIVE_STATUSES or cohort_burden.interval[0] > patient_burden.interval[1]


def _exceeds_cohort_interval(cohort_burden: Burden, patient_burden: Burden) -> bool:
    """Return True if `patient_burden` is positive, and its interval is entirely above that of `cohort_burden`."""
    if patient_burden.status not in POSITIVE_STATUSES or not (cohort_burden.interval and patient_burden.interval):
        return False
    return patient_burden.interval[0] > cohort_burden.interval[1]
