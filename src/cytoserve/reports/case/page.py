"""Assembly and rendering of the HTML report of one case."""

import datetime
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from cytoserve.data.cell_types import read_cell_types
from cytoserve.engine.result import Result
from cytoserve.models.card import ModelCard
from cytoserve.models.findings import Table, Value
from cytoserve.postprocessing.surrogate_gates.gates import Agreement, format_population_name
from cytoserve.reports.case.dot_plots import DotPlots, build_dot_plots
from cytoserve.reports.case.samples import ReportSample
from cytoserve.reports.case.time_course import LogScale, Visit, format_log_changes, get_exclusion_limit
from cytoserve.reports.descriptions import describe_cell_score, describe_units, format_gating_path
from cytoserve.reports.exports import list_supported_formats
from cytoserve.reports.rendering import render_template

CELL_BYTE_BUDGET = 1_800_000
"""The size of the plotted cells of all samples of a case, which is 2.4 MB in base64."""
MAX_DETAIL_ROWS = 20


@dataclass(frozen=True)
class GateRow:
    """One surrogate gate applied to one sample. `agreement` compares its cells with the marked cells."""

    name: str
    path: list[str]
    cell_count: int
    agreement: Agreement


@dataclass(frozen=True)
class SampleSection:
    """The template variables of one sample.

    Attributes:
        marked_count: The number of cells whose score exceeds the threshold.
        marked_counts_by_type: The same for each cell type. It is empty unless the model uses cell types.
        agreement: The agreement of the union of `gates` with the marked cells.
    """

    report_sample: ReportSample
    score_description: str
    units: str
    marked_count: int
    marked_counts_by_type: list[tuple[str, int]]
    plots: DotPlots
    gates: list[GateRow]
    agreement: Agreement


def render_case_report(
    card: ModelCard,
    result: Result,
    report_samples: Sequence[ReportSample],
    visits: Sequence[Visit] = (),
    validated_lod: float | None = None,
) -> bytes:
    """Render a self-contained HTML report, encoded as UTF-8.

    Args:
        card: The card of the model that produced `result`.
        result: The result of the case.
        report_samples: The output of `build_report_samples` for the case.
        visits: All visits of the subject in order, including this one. Two or more add a time course.
        validated_lod: `Predictor.validated_lod`, which is shown if it is above the specimen's limit of detection.
    """
    # The importances of a negative prediction do not identify the markers of the disease, but the cohort's do.
    importances = result.marker_importances if result.prediction.label in card.classes[1:] else card.importances
    byte_budget = CELL_BYTE_BUDGET // len(report_samples)
    sections = [_build_section(card, sample, importances, byte_budget) for sample in report_samples]
    html = render_template(
        "report.html",
        card=card,
        result=result,
        sections=sections,
        detail_tables=_build_detail_tables(result),
        visits=visits if len(visits) > 1 else (),
        log_changes=format_log_changes(visits, validated_lod),
        validated_lod=validated_lod,
        get_exclusion_limit=partial(get_exclusion_limit, validated_lod=validated_lod),
        burden_scale=LogScale.from_visits(visits),
        plot_data=[section.plots.plot_data for section in sections],
        downloads=[{"name": sample.name, "formats": list_supported_formats(sample)} for sample in report_samples],
        creation_time=datetime.datetime.now(datetime.UTC),
    )
    return html.encode(errors="replace")  # A file name can contain lone surrogates.


def _build_section(
    card: ModelCard, report_sample: ReportSample, importances: Mapping[str, float], byte_budget: int
) -> SampleSection:
    tube = report_sample.tube
    marked_mask = report_sample.marked_mask
    gates = []
    for index, population in enumerate(report_sample.populations):
        gate_mask = report_sample.population_numbers == index + 1
        gates.append(
            GateRow(
                name=format_population_name(index),
                path=format_gating_path(tube, population),
                cell_count=int(np.count_nonzero(gate_mask)),
                agreement=Agreement.from_masks(gate_mask, marked_mask),
            )
        )
    marked_counts_by_type: list[tuple[str, int]] = []
    if cell_type_column := tube.panel.cell_type_column:
        marked_types = read_cell_types(report_sample.sample, cell_type_column)[marked_mask]
        marked_counts_by_type = Counter(marked_types).most_common(MAX_DETAIL_ROWS)
    return SampleSection(
        report_sample=report_sample,
        score_description=describe_cell_score(card, tube),
        units=describe_units(tube),
        marked_count=int(marked_mask.sum()),
        marked_counts_by_type=marked_counts_by_type,
        plots=build_dot_plots(report_sample, importances, byte_budget),
        gates=gates,
        agreement=Agreement.from_masks(report_sample.population_numbers > 0, marked_mask),
    )


def _build_detail_tables(result: Result) -> list[Table]:
    """Return one table for each group of details with equal keys, such as attention and contribution by cell type."""
    column_groups: dict[tuple[str | None, tuple[str, ...]], dict[str, dict[str, float]]] = {}
    for detail in result.details:
        columns = column_groups.setdefault((detail.tube, tuple(detail.values)), {})
        columns[detail.name.replace("_", " ")] = detail.values
    tables = []
    for (tube_name, keys), columns in column_groups.items():
        contributions = next((values for name, values in columns.items() if "contribution" in name), None)
        sorted_keys = sorted(keys, key=lambda key: -abs(contributions[key])) if contributions else keys
        rows: list[list[Value]] = []
        for key in sorted_keys:
            rows.append([key, *(f"{values[key]:z.4f}" for values in columns.values())])
        caption = f"The first {MAX_DETAIL_ROWS} of {len(rows)} rows." if len(rows) > MAX_DETAIL_ROWS else ""
        header = ["" if tube_name is None else f"Tube {tube_name}", *map(str.capitalize, columns)]
        tables.append(Table("", header, rows[:MAX_DETAIL_ROWS], caption))
    return tables
