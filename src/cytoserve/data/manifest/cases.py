"""Groups a manifest's rows into cases, and reads them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cytoserve.data.case import Case, CaseSample
from cytoserve.data.manifest.reading import Row, format_locations
from cytoserve.data.sample import Sample
from cytoserve.errors import InputError


@dataclass(frozen=True)
class RowGroup:
    """The rows of one case.

    Attributes:
        id: The name of the case.
        rows: One row per sample.
        group_errors: Error messages about the combination of the rows.
    """

    id: str
    rows: list[Row]
    group_errors: list[str] = field(default_factory=list)

    @property
    def error_messages(self) -> list[str]:
        """The error messages of the rows, followed by those of the group."""
        return [*(message for row in self.rows for message in row.error_messages), *self.group_errors]


def group_cases(rows: Sequence[Row], longitudinal: bool) -> list[RowGroup]:
    """Group `rows` into cases, in manifest order.

    A case is a subject's tubes at one visit or, if `longitudinal`, at all visits. A `case` column overrides this.
    """
    rows_by_key: dict[tuple[str | None, ...], list[Row]] = defaultdict(list)
    for row in rows:
        visit = None if longitudinal else row.visit
        rows_by_key[(row.case,) if row.case else (row.subject, visit, row.label)].append(row)
    groups = []
    for case_rows in rows_by_key.values():
        first_row = case_rows[0]
        slot_counts = Counter((row.tube, row.visit if longitudinal else None) for row in case_rows)
        if len(slot_counts) == 1 and first_row.case is None:
            groups += [RowGroup(row.sample_id or row.file.name, [row]) for row in case_rows]
            continue
        errors = []
        locations = format_locations(case_rows)
        if max(slot_counts.values()) > 1:
            errors.append(f"{locations}: a tube appears twice. Name each case in a `case` column.")
        values = [
            (row.subject, row.label, row.covariates)
            for row in case_rows
            if row.cell_errors.keys() <= {"file", "burden"}
        ]
        if any(value != values[0] for value in values):
            errors.append(f"{locations}: one case must have one subject, one label and one value of each covariate.")
        has_visit = not longitudinal and first_row.visit is not None
        default_id = f"{first_row.subject}/{first_row.visit}" if has_visit else first_row.subject
        groups.append(RowGroup(first_row.case or default_id, case_rows, errors))
    return sorted(groups, key=lambda group: group.rows[0].line)


def read_case(group: RowGroup, read_sample: Callable[[Path], Sample], reads_diagnostic: bool = True) -> Case:
    """Read the samples of `group` with `read_sample`, such as `Manifest.read_sample`.

    The `diagnostic_file` column is ignored unless `reads_diagnostic` is set.

    Raises:
        InputError: `file_not_found` if the group's only errors are in the `file` or `diagnostic_file` column,
            `bad_case` if it has other errors, or any error of `read_sample`.
    """
    if group.error_messages:
        has_only_file_errors = not group.group_errors and all(row.cell_errors.keys() <= {"file"} for row in group.rows)
        raise InputError("file_not_found" if has_only_file_errors else "bad_case", " ".join(group.error_messages))
    samples = [CaseSample(read_sample(row.file), row.tube, row.visit) for row in group.rows]
    diagnostic = _read_diagnostic_samples(group.rows, read_sample) if reads_diagnostic else []
    return Case(samples, group.id, group.rows[0].covariates, diagnostic)


def _read_diagnostic_samples(rows: Sequence[Row], read_sample: Callable[[Path], Sample]) -> list[CaseSample]:
    if messages := [f"{row.location}: {row.diagnostic_error}" for row in rows if row.diagnostic_error]:
        raise InputError("file_not_found", " ".join(messages))
    files_and_tubes = dict.fromkeys((row.diagnostic_file, row.tube) for row in rows if row.diagnostic_file)
    return [CaseSample(read_sample(file), tube) for file, tube in files_and_tubes]


def is_longitudinal(rows: Sequence[Row]) -> bool:
    """Return True if most subjects have several visits, each has one label, and every visit occurs in every class."""
    visits_by_subject: dict[str, set[str | None]] = defaultdict(set)
    for row in rows:
        visits_by_subject[row.subject].add(row.visit)
    labels = {row.label for row in rows}
    visits = {row.visit for row in rows}
    groups = group_cases(rows, longitudinal=True)
    repeated_subject_count = sum(len(subject_visits) > 1 for subject_visits in visits_by_subject.values())
    return (
        None not in visits
        and 2 * repeated_subject_count > len(visits_by_subject)
        and len({(row.label, row.visit) for row in rows}) == len(labels) * len(visits)
        and len(groups) == len(visits_by_subject)
        and not any(group.group_errors for group in groups)
    )


def is_label_determined_by_visit(rows: Sequence[Row]) -> bool:
    """Return True if no visit occurs in two classes, so that the visit's name would leak the label to a model."""
    pairs = {(row.visit, row.label) for row in rows if row.label}
    return len({label for _, label in pairs}) > 1 and len({visit for visit, _ in pairs}) == len(pairs)
