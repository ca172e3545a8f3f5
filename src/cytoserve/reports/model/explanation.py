"""The explanation of a model of any family, as tables and as JSON, built from its card."""

from dataclasses import asdict
from typing import Any

import pydantic

from cytoserve.models.card import ModelCard, Tube
from cytoserve.models.findings import CLASS_COLUMN, Findings, Table, Value
from cytoserve.postprocessing.surrogate_gates.gates import Agreement, Population
from cytoserve.reports.model.limits import compute_typical_limits

_FINDINGS_ADAPTER = pydantic.TypeAdapter(Findings)


def parse_findings(card: ModelCard, tube: Tube) -> Findings:
    """Parse the stored findings of `tube`, replacing the class indices in their tables with class names."""
    findings = _FINDINGS_ADAPTER.validate_python(tube.findings)
    for table in findings.tables:
        for row in table.rows:
            for column_index, value in enumerate(row):
                if table.columns[column_index] == CLASS_COLUMN and isinstance(value, int):
                    row[column_index] = card.classes[value]
    return findings


def serialise_explanation(card: ModelCard) -> dict[str, Any]:
    """Return the explanation as a JSON object. Its keys are a public interface, independent of the card's fields."""
    return {
        "variant": card.variant,
        "classes": card.classes,
        "metrics": card.training.metrics,
        "limits": [asdict(limits) for limits in compute_typical_limits(card)],
        "marker_importances": card.importances,
        "tubes": [{"tube": tube.name, **parse_findings(card, tube).to_dict()} for tube in card.tubes],
        "gates": [_serialise_gating(tube) for tube in card.tubes],
    }


def build_card_tables(card: ModelCard) -> list[Table]:
    """Return the two tables that every model has: cross-validation metrics and marker importances."""
    metrics = card.training.metrics
    metrics_table = Table(
        "Cross-validation by subject",
        ["metric", "value", "95% from", "to"],
        [
            [name, value, metrics[f"{name}_low"], metrics[f"{name}_high"]]
            for name, value in metrics.items()
            if f"{name}_low" in metrics
        ],
        "" if metrics else "The model was trained without cross-validation, so its accuracy is unknown.",
    )
    importance_table = Table(
        "Marker importances",
        ["marker", "importance"],
        [[marker_name, importance] for marker_name, importance in card.importances.items()],
        card.importance_measure,
    )
    return [metrics_table, importance_table]


def format_table_rows(table: Table) -> list[list[str]]:
    """Return the header and the formatted rows of `table`, or an empty list if it has no rows."""
    if not table.rows:
        return []
    return [table.columns, *(list(map(_format_value, row)) for row in table.rows)]


def _format_value(value: Value) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


def _serialise_gating(tube: Tube) -> dict[str, Any]:
    gating = tube.gating
    return {
        "threshold": gating.threshold,
        "per_cell": gating.per_cell,
        "reference_share": gating.reference_fraction,
        "populations": [_serialise_population(tube, population) for population in gating.populations],
        "agreements": [_serialise_agreement(agreement) for agreement in gating.agreements],
        "fitted": _serialise_agreement(gating.fitted),
        "held_out": _serialise_agreement(gating.held_out),
        "clusters": {
            "clusters": gating.clusters.cluster_count,
            "specific": gating.clusters.specific_count,
            "agreement": _serialise_agreement(gating.clusters.agreement),
        },
        "samples": [
            {
                "label": sample.label,
                "high": sample.high,
                "populations": sample.populations,
                "specific_clusters": sample.specific_clusters,
            }
            for sample in gating.samples
        ],
    }


def _serialise_population(tube: Tube, population: Population) -> dict[str, Any]:
    markers = tube.panel.markers
    return {
        "bounds": [
            {"marker": markers[bound.marker].name, "low": bound.low, "high": bound.high} for bound in population.bounds
        ]
    }


def _serialise_agreement(agreement: Agreement) -> dict[str, float | None]:
    return {"precision": agreement.precision, "recall": agreement.recall}
