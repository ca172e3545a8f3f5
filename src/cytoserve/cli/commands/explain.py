"""`cytoserve explain`."""

import json
import textwrap
from pathlib import Path
from typing import Annotated

import typer

from cytoserve.cli.options import JsonOption, ModelArgument
from cytoserve.cli.output import LINE_WIDTH, print_message, print_titled_table
from cytoserve.files import write_file

OUTPUT_HINT = "--html FILE writes all of this as a page, and --out DIR writes the figures."


def explain(
    model: ModelArgument,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the figures there, as PNG.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the model's page there.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show a model's performance, and what it learnt."""
    from cytoserve.registry.client import Registry
    from cytoserve.reports.model.explanation import build_card_tables, parse_findings, serialise_explanation
    from cytoserve.reports.model.gate_table import build_gate_table
    from cytoserve.reports.model.limits import build_limits_table

    registry = Registry()
    version = registry.resolve_version(model)
    card = registry.fetch_model(version).card
    figure_paths = []
    if out is not None:
        from cytoserve.reports.model.explanation_plots import write_figures

        figure_paths = [str(path) for path in write_figures(card, out)]
    if html is not None:
        from cytoserve.reports.model.page import render_model_report

        print_message(f"Wrote {write_file(html, render_model_report(card, str(version)).encode())}", stderr=True)
    if as_json:
        identity = {"name": version.name, "version": version.version}
        print(json.dumps(identity | serialise_explanation(card) | {"figures": figure_paths}))
        return
    print_message(f"{version} is a model of the variant {card.variant}, for the classes {', '.join(card.classes)}.")
    metrics_table, importance_table = build_card_tables(card)
    for table in filter(None, [metrics_table, build_limits_table(card), importance_table]):
        print_titled_table(table)
    for tube in card.tubes:
        findings = parse_findings(card, tube)
        if tube.name is not None:
            print_message(f"\n== Tube {tube.name} ==")
        for note in findings.notes:
            print_message("\n" + textwrap.fill(note, LINE_WIDTH, break_on_hyphens=False))
        for table in [*findings.tables, build_gate_table(tube)]:
            print_titled_table(table)
    print_message("\n" + ("\n".join(f"Wrote {path}" for path in figure_paths) or OUTPUT_HINT), stderr=True)
