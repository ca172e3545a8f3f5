"""The HTML report of a model. It is built from the card alone, so it names no file or subject and can be logged."""

from dataclasses import dataclass

from cytoserve.models.card import ModelCard, Tube
from cytoserve.models.findings import Findings
from cytoserve.reports.descriptions import describe_cell_score, describe_units, format_gating_path
from cytoserve.reports.model.explanation import build_card_tables, parse_findings
from cytoserve.reports.model.explanation_plots import render_finding_figures
from cytoserve.reports.model.limits import build_limits_table
from cytoserve.reports.rendering import encode_png_data_uri, render_template


@dataclass(frozen=True)
class TubeSection:
    """The template variables of one tube. Each of `figures` is a title and a data URI."""

    tube: Tube
    findings: Findings
    figures: list[tuple[str, str]]
    score_description: str
    units: str
    gating_paths: list[list[str]]


def render_model_report(card: ModelCard, model_name: str) -> str:
    """Render the metrics, importances, gates, findings and panels in `card` as a self-contained HTML page."""
    metrics_table, importance_table = build_card_tables(card)
    return render_template(
        "model.html",
        model_name=model_name,
        card=card,
        metrics_table=metrics_table,
        limits_table=build_limits_table(card),
        importance_table=importance_table,
        sections=[_build_section(card, tube) for tube in card.tubes],
    )


def _build_section(card: ModelCard, tube: Tube) -> TubeSection:
    populations = tube.gating.populations
    return TubeSection(
        tube=tube,
        findings=parse_findings(card, tube),
        figures=[(title, encode_png_data_uri(content)) for title, content in render_finding_figures(card, tube)],
        score_description=describe_cell_score(card, tube),
        units=describe_units(tube),
        gating_paths=[format_gating_path(tube, population) for population in populations],
    )
