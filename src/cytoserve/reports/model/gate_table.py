"""The surrogate gates of a tube, as a table for terminal output."""

from cytoserve.models.card import Tube
from cytoserve.models.findings import Table, Value
from cytoserve.postprocessing.surrogate_gates.gates import format_population_name
from cytoserve.reports.descriptions import describe_units, format_gating_path

TITLE = "Gates fitted to the cell scores"


def build_gate_table(tube: Tube) -> Table:
    """Return the recall, precision and path of each gate of `tube`, then the overall and held-out agreement."""
    gating = tube.gating
    if not gating.populations:
        return Table(TITLE, [], [], "No gate fits the scores.")
    rows: list[list[Value]] = []
    for index, (population, agreement) in enumerate(zip(gating.populations, gating.agreements, strict=True)):
        path = ", ".join(format_gating_path(tube, population))
        rows.append([format_population_name(index), agreement.recall, agreement.precision, path])
    rows.append(["all", gating.fitted.recall, gating.fitted.precision, ""])
    rows.append(["held out", gating.held_out.recall, gating.held_out.precision, ""])
    caption = (
        f"Bounds are in {describe_units(tube)}. Recall is the fraction of high-scoring cells that are inside a gate, "
        "and precision is the fraction of its cells that are high-scoring. The last row evaluates gates fitted to half "
        "of the subjects on the other half."
    )
    return Table(TITLE, ["gate", "recall", "precision", "path"], rows, caption)
