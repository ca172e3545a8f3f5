"""Writes the report and the exports of many cases."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cytoserve.data.case import Case
from cytoserve.data.manifest.cases import RowGroup
from cytoserve.data.manifest.visits import order_visits
from cytoserve.engine.predictor import Predictor
from cytoserve.engine.result import Result
from cytoserve.errors import InputError, format_option
from cytoserve.reports.case.page import render_case_report
from cytoserve.reports.case.samples import build_report_samples
from cytoserve.reports.case.time_course import Visit
from cytoserve.reports.destinations import OutputWriter
from cytoserve.reports.exports import EXPORT_FORMATS, export_sample
from cytoserve.workflows.cases import CaseList, name_case_in_error
from cytoserve.workflows.options import Names, parse_names


@dataclass(frozen=True)
class WrittenReport:
    """What was written for one case.

    Attributes:
        case: The case's id.
        result: The prediction, or None if the case is invalid.
        page: The path of the report, or None if the case is invalid.
        exports: The paths of the exports.
        errors: Why the case, or some of its exports, could not be written.
    """

    case: str
    result: Result | None = None
    page: Path | None = None
    exports: list[Path] = field(default_factory=list)
    errors: list[InputError] = field(default_factory=list)


def write_reports(
    predictor: Predictor,
    cases: CaseList,
    out: Path,
    export_formats: Names | None = None,
    keywords: bool = False,
    overwrite: bool = False,
) -> Iterator[WrittenReport]:
    """Write a page for each case. An invalid case does not stop the others.

    Args:
        predictor: The model.
        cases: The cases. Those of one subject's visits are shown together in each of their pages.
        out: A directory or, for one case, an `.html` file.
        export_formats: Any of `fcs`, `gatingml` and `h5ad`, to write beside the pages.
        keywords: Whether exports keep the files' keywords, which can name the patient.
        overwrite: Whether to replace a report of other files that has the same name, and its exports.
    """
    formats = list(dict.fromkeys(name.lower() for name in parse_names(export_formats)))
    if unknown_formats := [name for name in formats if name not in EXPORT_FORMATS]:
        raise InputError(
            "bad_option",
            f"{format_option('export')} has no format {unknown_formats[0]}. Choose from {', '.join(EXPORT_FORMATS)}.",
        )
    card, destinations = predictor.card, OutputWriter(out, len(cases.groups), cases.input_paths)
    for groups in _group_by_subject(cases.groups):
        predicted_cases: dict[int, tuple[Case, Result]] = {}
        for index, group in enumerate(groups):
            try:
                case = cases.read_case(group)
                predicted_cases[index] = case, predictor.predict_case(case, sha256=True)
            except InputError as error:
                yield WrittenReport(group.id, errors=[name_case_in_error(group, error)])
        visits, order_errors = [], []
        try:
            if not card.visits:
                visits = _list_visits(groups, {index: result for index, (_, result) in predicted_cases.items()})
        except InputError as error:
            order_errors.append(InputError(error.code, f"the report has no time course, because {error.message}"))
        for index, (case, result) in predicted_cases.items():
            group = groups[index]
            samples, stem = build_report_samples(card, case, result), destinations.reserve_stem(group.id)
            try:
                if not overwrite:
                    destinations.check_existing_report(stem, (sample.sha256 or "" for sample in result.samples))
            except InputError as error:
                yield WrittenReport(group.id, errors=[name_case_in_error(group, error)])
                continue
            html = render_case_report(card, result, samples, visits, predictor.validated_lod)
            report = WrittenReport(group.id, result, destinations.write_report(stem, html))
            report.errors.extend(name_case_in_error(group, error) for error in order_errors)
            for sample in samples:
                stem_parts = [stem, sample.result.tube, sample.result.visit if card.visits else None]
                sample_stem = (
                    stem if len(samples) == 1 else destinations.reserve_stem("_".join(filter(None, stem_parts)))
                )
                for name in formats:
                    try:
                        content = export_sample(sample, name, result.model, keywords)
                    except InputError as error:
                        report.errors.append(name_case_in_error(group, error))
                    else:
                        report.exports.append(
                            destinations.write_export(sample_stem, EXPORT_FORMATS[name].suffix, content)
                        )
            yield report


def _group_by_subject(groups: Sequence[RowGroup]) -> list[list[RowGroup]]:
    """Put a subject's cases together if each is a different visit. Every other case is alone."""
    by_subject: dict[str, list[RowGroup]] = {}
    for group in groups:
        by_subject.setdefault(group.rows[0].subject, []).append(group)
    batches = []
    for subject_groups in by_subject.values():
        has_distinct_visits = len({group.rows[0].visit for group in subject_groups} - {None}) == len(subject_groups)
        batches += [subject_groups] if has_distinct_visits else [[group] for group in subject_groups]
    return batches


def _list_visits(groups: Sequence[RowGroup], results: dict[int, Result]) -> list[Visit]:
    """Return the visits in order. A rejected visit stays in the list, so that the report shows the gap."""
    names = [group.rows[0].visit or "" for group in groups]
    return [Visit.from_result(names[index], results.get(index)) for index in order_visits(names)]
