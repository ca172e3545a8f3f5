"""`cytoserve predict` and `report`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from cytoserve.cli.options import (
    CaseOptionGroup,
    JsonOption,
    ModelArgument,
    RayOption,
    add_options,
    load_model_and_cases,
)
from cytoserve.cli.output import get_display_label, print_error, print_message, print_result
from cytoserve.errors import InputError

DEFAULT_REPORT_DIRECTORY = Path("reports")


@add_options(CaseOptionGroup)
def predict(
    model: ModelArgument,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a row for each case, as CSV or xlsx.")] = None,
    cells: Annotated[Path | None, typer.Option(metavar="DIR", help="Write each file's cell scores here.")] = None,
    variance: Annotated[bool, typer.Option("--variance", help="With --cells, add each score's variance.")] = False,
    ray: RayOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Predict cases with a registered model. An invalid file is reported, and the other cases are still predicted."""
    from cytoserve.workflows.prediction import predict_cases

    predictor, cases = load_model_and_cases(model, **options)
    has_errors = False
    for record in predict_cases(predictor, cases, out=out, cells=cells, variance=variance, ray=ray):
        if "error" in record:
            has_errors = True
            print_error(InputError(**record["error"]))
        if as_json:
            print(json.dumps(record), flush=True)
        elif "error" not in record:
            print_result(record)
    if has_errors:
        raise typer.Exit(2)


@add_options(CaseOptionGroup)
def report(
    model: ModelArgument,
    out: Annotated[
        Path, typer.Option(metavar="DIR|FILE", help="A directory or, for one case, a .html file.")
    ] = DEFAULT_REPORT_DIRECTORY,
    export: Annotated[str | None, typer.Option(metavar="FORMATS", help="Also write any of fcs,gatingml,h5ad.")] = None,
    keywords: Annotated[
        bool, typer.Option("--keywords", help="Keep the files' keywords in exports. They may name the patient.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace another case's report of the same name.")
    ] = False,
    **options: Any,
) -> None:
    """Write a page for each case, with its label, burden and dot plots. An invalid file does not stop the others."""
    from cytoserve.workflows.reporting import write_reports

    has_errors = False
    for written_report in write_reports(*load_model_and_cases(model, **options), out, export, keywords, overwrite):
        if written_report.result is not None:
            suffix = ", to be reviewed" if written_report.result.review else ""
            prediction, burden = written_report.result.prediction, written_report.result.burden
            label = get_display_label(prediction.label, prediction.probabilities, burden.status if burden else None)
            print_message(f"{written_report.case}: {label}{suffix}. Wrote {written_report.page}")
        for path in written_report.exports:
            print_message(f"  Wrote {path}")
        for error in written_report.errors:
            has_errors = True
            print_error(error)
    if has_errors:
        raise typer.Exit(2)
