"""The limits of a model for a typical specimen, which `train`, `explain` and the model report show."""

from dataclasses import dataclass

from cytoserve.models.card import ModelCard
from cytoserve.models.findings import Table, Value
from cytoserve.postprocessing.burden.estimation import estimate_from_responses


@dataclass(frozen=True)
class TypicalLimits:
    """One tube's limits without a diagnostic sample. The field names are keys of `train --json` and `explain --json`.

    Attributes:
        tube: The tube's name.
        cells: The number of scored cells for which the limits are stated.
        lob: The limit of blank.
        lod: The limit of detection.
        lloq: The lower limit of quantification.
        healthy_subjects: The number of subjects from which the blanks were measured.
        held_out_phenotypes: The number of leukaemias, unseen in training, from which the recovery was measured.
    """

    tube: str | None
    cells: int
    lob: float | None
    lod: float | None
    lloq: float | None
    healthy_subjects: int
    held_out_phenotypes: int


def compute_typical_limits(card: ModelCard) -> list[TypicalLimits]:
    """Return the limits of a median blank with the median training sample's cell count, for each tube with limits."""
    typical_limits = []
    for tube in card.tubes:
        if (limits := tube.limits) is None:
            continue
        # By default, `adequate_cells` is at most half of the median.
        cell_count = limits.typical_cell_count or max(2 * limits.adequate_cells, 1)
        responses = [calibration.blank.centre for calibration in limits.calibrations]
        blank = estimate_from_responses(limits, responses, cell_count)
        typical_limits.append(
            TypicalLimits(
                tube=tube.name,
                cells=cell_count,
                lob=blank.lob,
                lod=blank.lod,
                lloq=blank.lloq,
                healthy_subjects=limits.healthy_subject_count,
                held_out_phenotypes=limits.unseen_phenotype_count,
            )
        )
    return typical_limits


def build_limits_table(card: ModelCard) -> Table | None:
    """Return `compute_typical_limits` as a table, or None for a model without limits."""
    typical_limits = compute_typical_limits(card)
    if not typical_limits:
        return None
    columns = ["tube", "cells", "blank", "detection", "quantification", "healthy subjects", "held-out phenotypes"]
    rows: list[list[Value]] = [
        [
            limits.tube,
            f"{limits.cells:,}",
            *(None if limit is None else f"{100 * limit:.3g}%" for limit in (limits.lob, limits.lod, limits.lloq)),
            limits.healthy_subjects,
            limits.held_out_phenotypes,
        ]
        for limits in typical_limits
    ]
    caption = (
        "Without a diagnostic sample. A burden above the limit of blank is positive, and a true burden at the limit of "
        "detection is positive 95% of the time."
    )
    if not all(limits.held_out_phenotypes for limits in typical_limits):
        caption += (
            " With no held-out phenotype, the limit of detection holds only for leukaemias like those of training."
        )
    first_column = 0 if len(card.tubes) > 1 else 1
    return Table("Limits for a typical specimen", columns[first_column:], [row[first_column:] for row in rows], caption)
