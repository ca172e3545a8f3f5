"""`cytoserve validate`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from cytoserve.cli.options import JsonOption, LabelOptionGroup, MarkerAliasOption, ModelArgument, add_options
from cytoserve.cli.output import print_message, print_table


@add_options(LabelOptionGroup)
def validate(
    model: ModelArgument,
    manifest: Annotated[Path, typer.Argument(help="Labelled cases that the model was not trained on.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="By default NAME-VERSION-validation.html.")] = None,
    alias: MarkerAliasOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Measure a model's limits, linearity and accuracy on new cases, and attach the report to its version."""
    from cytoserve.reports.rendering import format_percent
    from cytoserve.workflows import validation

    result = validation.validate(model, manifest, out=out or Path(), alias=alias, **options)
    if as_json:
        print(json.dumps(result.to_dict()))
        return
    report, reference = result.report, f"{result.name}/{result.version}"
    estimates = {rate.name: rate.share for rate in reversed(report.rates)} | {"AUC": report.auc}
    rows = [(name, f"{item.value:.2f} ({item.low:.2f} to {item.high:.2f})") for name, item in estimates.items()]
    if report.limit_of_blank is not None:
        limits = {
            "blank": report.limit_of_blank,
            "detection": report.limit_of_detection,
            "quantification": report.limit_of_quantification,
        }
        fallback = "not reached" if report.dilutions else "not measured: the manifest has no burden to dilute"
        rows += [
            (f"Limit of {name}", fallback if limit is None else format_percent(limit)) for name, limit in limits.items()
        ]
    print_message(f"{reference} on {report.cases} cases from {report.subjects} subjects, with 95% intervals:")
    print_table(rows, "  ")
    print_message(f"Wrote {result.path}, and attached it to {reference}.")
