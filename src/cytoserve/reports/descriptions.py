"""Descriptions of cell scores, gates and units that the case report and the model report both use."""

from cytoserve.models.card import ModelCard, Tube
from cytoserve.models.variants import VARIANTS
from cytoserve.postprocessing.surrogate_gates.gates import Bound, Population
from cytoserve.reports.rendering import format_number, format_percent


def describe_cell_score(card: ModelCard, tube: Tube) -> str:
    """Return the definition of a cell score in `tube`, which depends on the model's variant."""
    reference_class = card.classes[0]
    if VARIANTS[card.variant].has_burden:
        return (
            "A cell's score is the model's estimate of the probability that it is pathological. "
            f"Some cells of {reference_class} samples also have high scores."
        )
    is_binary = len(card.classes) == 2
    gating = tube.gating
    if gating.per_cell:
        target_class = card.classes[1] if is_binary else "the most probable class"
        definition = f"its contribution to the log odds of {target_class}"
    else:
        target_class = card.classes[1] if is_binary else f"a class other than {reference_class}"
        definition = f"the strength of the association of similar cells with {target_class}"
    description = (
        f"A cell's score is {definition}. It is not a probability, and a high score does not make a cell pathological."
    )
    reference_samples = f"{reference_class} training samples" if is_binary else "training samples"
    percentage = format_percent(gating.reference_fraction)
    return f"{description} In the {reference_samples}, {percentage} of cells had high scores."


def format_gating_path(tube: Tube, population: Population) -> list[str]:
    """Return one inequality for each bound of `population`, such as `CD19 ≥ 1,200`."""
    return [_format_bound(tube, bound) for bound in population.bounds]


def describe_units(tube: Tube) -> str:
    """Return the units of the marker values and gate bounds of `tube`."""
    if tube.panel.expression.counts:
        return "counts per 10,000"
    if tube.panel.compensation.rule == "required":
        return "the file's units after compensation"
    return "the file's units"


def _format_bound(tube: Tube, bound: Bound) -> str:
    marker_name = tube.panel.markers[bound.marker].name
    if bound.high is None:
        return f"{marker_name} ≥ {format_number(bound.low or 0)}"
    if bound.low is None:
        return f"{marker_name} < {format_number(bound.high)}"
    return f"{format_number(bound.low)} ≤ {marker_name} < {format_number(bound.high)}"
