"""`cytoserve check` and `inspect`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cytoserve.cli.options import CohortArgument, CohortOptionGroup, FoldsOption, JsonOption, add_options
from cytoserve.cli.output import ConsoleReporter, print_message, print_table

if TYPE_CHECKING:
    from cytoserve.workflows.checking import CohortCheck


@add_options(CohortOptionGroup)
def check(
    cohort: CohortArgument,
    model: Annotated[str | None, typer.Option(metavar="VARIANT", help="Check this variant's requirements too.")] = None,
    folds: FoldsOption = 5,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Check a manifest and its files without training. The exit status is 2 if training would reject them."""
    from cytoserve.workflows.checking import check_cohort

    result = check_cohort(cohort, model, ConsoleReporter(), folds=folds, **options)
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        _print_check(result)
    if result.errors:
        raise typer.Exit(2)


def inspect(
    file: Annotated[Path, typer.Argument(help="An FCS or h5ad file, or a cell table. FILE#2 is its second data set.")],
    as_json: JsonOption = False,
) -> None:
    """Describe a file: its events, channels, markers and uncompensated medians."""
    from cytoserve.workflows.checking import inspect_file

    summary = inspect_file(file)
    if as_json:
        print(json.dumps(asdict(summary)))
        return
    print_message(f"{file}: {summary.events:,} events, {len(summary.channels)} channels")
    rows = [
        (channel, marker or "", "" if median is None else f"{median:,.6g}")
        for channel, marker, median in zip(summary.channels, summary.markers, summary.medians, strict=True)
    ]
    print_table([("channel", "marker", "median"), *rows], "  ")
    for note in summary.notes:
        print_message(note)


def _print_check(result: CohortCheck) -> None:
    print_message("Columns: " + ", ".join(f"{role} = {name}" for role, name in result.columns.items()))
    if percentages := [100 * row.burden for row in result.rows if row.burden]:
        print_message(f"Burdens above zero run from {min(percentages):.3g}% to {max(percentages):.3g}%.")
    differences = []
    for difference in result.panel_differences:
        channels = {"lacking": difference.lacking, "extra": difference.extra}
        description = "; ".join(f"{kind} {', '.join(names)}" for kind, names in channels.items() if names)
        differences.append(f"{', '.join(difference.files)}: {description}")
    sections = {
        "Sample ids": [
            f"{row.sample_id} is {row.file}" for row in result.rows if row.sample_id and result.has_sample_files
        ],
        "Rows with no file": [f"line {row.line}: {row.sample_id or row.file.name}" for row in result.unmatched_rows],
        "Files with no row": list(map(str, result.unmatched_files)),
        "Panels unlike their tube's commonest": differences,
        "Problems": [error.message.replace("\n", "\n  ") for error in result.errors],
    }
    for heading, lines in sections.items():
        if lines:
            print_message("\n  - ".join([f"{heading}:", *lines]))
    print_message("Training would reject this cohort." if result.errors else "The cohort is ready for training.")
