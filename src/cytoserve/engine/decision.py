"""The decision rule: from a case's logits, burdens and quality metrics to its label."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from cytoserve.data.arrays import Floats
from cytoserve.data.channels import describe_detector_changes
from cytoserve.engine.burdens import CaseBurdens
from cytoserve.engine.slots import Slot
from cytoserve.engine.tube_scoring import ScoredSample
from cytoserve.models.card import ModelCard
from cytoserve.postprocessing.burden.estimation import (
    POSITIVE_STATUSES,
    Burden,
    combine_tube_burdens,
    is_near_limit,
)
from cytoserve.postprocessing.burden.limits import BurdenLimits
from cytoserve.postprocessing.quality.checks import Flag, get_cell_type_flags, get_drift_flags

INDETERMINATE = "indeterminate"
BELOW_LIMIT_PROBABILITY = 0.95
CLOSE_CALL_MARGIN = 0.2


@dataclass(frozen=True)
class Decision:
    """The outcome of `decide_label`.

    Attributes:
        label: The most probable class, or `INDETERMINATE`.
        class_index: The index of the most probable class.
        probabilities: By class name.
        burden: The case's burden.
        tube_burdens: Each tube's burden, by tube index.
        flags: The reasons to review the case.
    """

    label: str
    class_index: int
    probabilities: dict[str, float]
    burden: Burden | None
    tube_burdens: Mapping[int, Burden]
    flags: list[Flag]


def decide_label(
    card: ModelCard, logits: Floats, burdens: CaseBurdens, samples: Mapping[Slot, ScoredSample]
) -> Decision:
    """Decide a case's label.

    If the model has limits, the label follows the burden's status. With two classes, a negative with any flag on the
    specimen becomes `INDETERMINATE`.

    Args:
        card: The model's card.
        logits: [tubes, classes], before calibration.
        burdens: The tubes' burdens, and the flags of their diagnostic samples.
        samples: The scored samples, whose quality metrics are checked against the most probable class.
    """
    log_probabilities = card.calibration.compute_log_probabilities(logits)
    tube_burdens: Mapping[int, Burden] = burdens.by_tube
    burden = None if card.burden_tube is None else tube_burdens[card.burden_tube]
    limits = {index: tube.limits for index, tube in enumerate(card.tubes) if tube.limits is not None}
    flags = list(burdens.flags)
    if burden is not None and limits:
        combined_burden = combine_tube_burdens(burden, [tube_burdens[index] for index in limits])
        if card.burden_tube in limits:  # Otherwise the burden is a mean score, and stays `uncalibrated`.
            burden = combined_burden
        flags += _get_burden_flags(card, combined_burden.status, tube_burdens, limits, math.exp(log_probabilities[1]))
        log_probabilities = reconcile_probabilities(log_probabilities, tube_burdens, limits)
    class_index = int(log_probabilities.argmax())
    flags += _get_quality_flags(card, samples, class_index)

    is_indeterminate = bool(flags) and class_index == 0 and len(card.classes) == 2
    if is_indeterminate:
        burden = burden and _mark_indeterminate(burden)
        tube_burdens = {index: _mark_indeterminate(tube_burden) for index, tube_burden in tube_burdens.items()}

    # The remaining flags concern the model rather than the specimen, so they do not withhold a label.
    flags += _get_detector_flags(card, samples)
    for index in burdens.unused_diagnostic_tubes:
        message = (
            f"The diagnostic sample was not used, because the model has no limits for tube {card.tubes[index].name}."
        )
        flags.append(Flag("unused_diagnostic", message, card.tubes[index].name))
    if all(tube.is_exploratory for tube in card.tubes):
        flags.append(Flag("exploratory_model", "No feature was significant when this model was trained.", None))
    if burden is not None and _has_unverified_limit(burden, limits):
        message = "The limit of detection holds only for leukaemias like those of training, since none was held out."
        flags.append(Flag("unverified_limit", message, None))
    probabilities = dict(zip(card.classes, np.exp(log_probabilities).tolist(), strict=True))
    second_highest, highest = sorted(probabilities.values())[-2:]
    if highest - second_highest < CLOSE_CALL_MARGIN and not (is_indeterminate or limits):
        message = f"The most probable class has {highest:.0%}, and the next has {second_highest:.0%}."
        flags.append(Flag("close_call", message, None))
    label = INDETERMINATE if is_indeterminate else card.classes[class_index]
    return Decision(label, class_index, probabilities, burden, tube_burdens, flags)


def reconcile_probabilities(
    log_probabilities: Floats, tube_burdens: Mapping[int, Burden], limits: Mapping[int, BurdenLimits]
) -> Floats:
    """Move two classes' log probabilities, if necessary, to the side of 0.5 that the burdens' status is on.

    For a positive status the odds are at least `fraction / lob`, capped at the number of healthy subjects plus one.
    For a negative one they are only held below 1, since disease can be present under the limit of detection.

    Args:
        log_probabilities: [2], calibrated.
        tube_burdens: By tube index.
        limits: By tube index, for the tubes that have limits.
    """
    burdens = [tube_burdens[index] for index in limits]
    status = combine_tube_burdens(burdens[0], burdens).status
    log_odds = float(log_probabilities[1] - log_probabilities[0])
    if status in POSITIVE_STATUSES:
        lob_multiple = max(burden.fraction / (burden.lob or 1) for burden in burdens)
        healthy_count = min(tube_limits.healthy_subject_count for tube_limits in limits.values())
        log_odds = max(log_odds, math.log(min(lob_multiple, healthy_count + 1)), 1e-6)
    else:
        log_odds = 0.0 if status == "inadequate" else min(log_odds, -1e-6)
    reconciled_log_probabilities: Floats = -np.logaddexp(0, [log_odds, -log_odds])
    return reconciled_log_probabilities


def _get_burden_flags(
    card: ModelCard, status: str, burdens: Mapping[int, Burden], limits: Mapping[int, BurdenLimits], probability: float
) -> list[Flag]:
    flags = []
    if status == "inadequate":
        has_few_cells = any(burdens[index].denominator < limits[index].adequate_cells for index in limits)
        cause = "Too few cells were scored" if has_few_cells else "The limit of detection is too high"
        flags.append(Flag("inadequate", f"{cause} to rule disease out.", None))
    if all(tube_limits.is_blind for tube_limits in limits.values()):
        message = "This model recovered almost none of its held-out burdens. Check that they were not percentages."
        flags.append(Flag("blind_model", message, None))
    if status == "not_detected" and probability > BELOW_LIMIT_PROBABILITY:
        message = "The cell scores indicate disease, but the burden is under the limit of blank."
        flags.append(Flag("below_limit", message, None))
    if status == "not_detected" and any(is_near_limit(burdens[index]) for index in limits):
        message = "Many more cells were counted than in a typical blank, though too few to call. Review the plots."
        flags.append(Flag("near_limit", message, None))
    return flags


def _get_quality_flags(card: ModelCard, samples: Mapping[Slot, ScoredSample], class_index: int) -> list[Flag]:
    flags = []
    for slot, sample in samples.items():
        tube = card.tubes[slot.tube]
        flags += get_cell_type_flags(tube.name, sample.prepared.unknown_types, sample.remaining)
        flags += get_drift_flags(tube.name, tube.drift_reference, tube.explained_names, sample.quality, class_index)
    return flags


def _has_unverified_limit(burden: Burden, limits: Mapping[int, BurdenLimits]) -> bool:
    """Return True for a negative count of the cohort model, if its recovery was measured on known phenotypes."""
    is_cohort_negative = (
        burden.status == "not_detected" and burden.threshold is not None and burden.reference == "cohort"
    )
    return is_cohort_negative and not all(tube_limits.unseen_phenotype_count for tube_limits in limits.values())


def _get_detector_flags(card: ModelCard, samples: Mapping[Slot, ScoredSample]) -> list[Flag]:
    flags = []
    for slot, sample in samples.items():
        tube = card.tubes[slot.tube]
        if changes := describe_detector_changes(tube.panel.markers, sample.prepared.sample.channels):
            message = f"Markers were read from other detectors than in training: {', '.join(changes)}."
            flags.append(Flag("other_detector", message, tube.name))
    return flags


def _mark_indeterminate(burden: Burden) -> Burden:
    """Replace `not_detected`, so that a pipeline that reads only the status does not see a negative."""
    return replace(burden, status="inadequate") if burden.status == "not_detected" else burden
