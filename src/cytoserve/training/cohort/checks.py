"""Checks that a manifest's rows are sufficient for training, without reading files."""

from collections.abc import Sequence

from cytoserve.data.manifest.cases import RowGroup
from cytoserve.data.manifest.reading import Row
from cytoserve.errors import InputError, format_option

GROUPING_ROLES = frozenset({"subject", "label", "case", "tube", "visit"})


def find_missing_tubes(groups: Sequence[RowGroup], tubes: Sequence[str | None]) -> list[str]:
    """Return a message for each of `tubes` that a case lacks."""
    # A row that cannot be assigned to a case may be the missing tube, and already has an error.
    skipped_subjects = {
        row.subject for group in groups for row in group.rows if row.cell_errors.keys() & GROUPING_ROLES
    }
    return [
        f"{group.rows[0].location}: the case {group.id} has no tube {tube}. Add it with the same subject and label, "
        "or remove the case."
        for group in groups
        for tube in tubes
        if all(row.tube != tube for row in group.rows) and group.rows[0].subject not in skipped_subjects
    ]


def check_burden_tube(rows: Sequence[Row], tube: str | None) -> None:
    """Raise `bad_manifest` if only tubes other than the burden tube `tube` have a burden above zero."""
    positive_tubes = list(dict.fromkeys(row.tube for row in rows if row.burden and row.tube))
    if positive_tubes and not any(row.burden or "burden" in row.cell_errors for row in rows if row.tube == tube):
        raise InputError(
            "bad_manifest",
            f"the burden tube {tube} has no burden above zero, so its burden cannot be calibrated. Select a tube that "
            f"has one, as with {format_option('burden_tube', positive_tubes[0])}.",
        )


def find_burden_errors(
    groups: Sequence[RowGroup], labels: Sequence[int], classes: Sequence[str], variant_name: str
) -> list[str]:
    """Return a message for each burden that contradicts its case's label, or one message if there are no burdens.

    Args:
        groups: The labelled cases.
        labels: The class index of each group, or empty if the classes could not be determined.
        classes: The names of the negative and the positive class.
        variant_name: The variant that requires burdens.
    """
    if groups and not any(row.burden or "burden" in row.cell_errors for group in groups for row in group.rows):
        return [
            f"{variant_name} learns from burdens, and the manifest has none. Pass "
            f"{format_option('burden', 'COLUMN')}, or use csnn-class."
        ]
    errors = []
    for group, label in zip(groups, labels, strict=False):
        has_burden = any(row.burden for row in group.rows)
        for row in group.rows:
            if "burden" in row.cell_errors:
                continue
            if label == 1 and (row.burden is None or not has_burden):
                errors.append(f"{row.location}: a case labelled {classes[1]} needs a burden above zero.")
            if label == 0 and row.burden:
                errors.append(f"{row.location}: a case labelled {classes[0]} cannot have a burden above zero.")
    return errors
