"""Export of results as a CSV or xlsx table with one row per case."""

import csv
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cytoserve.data.manifest.values import parse_number
from cytoserve.errors import InputError, format_option
from cytoserve.files import report_write_errors

TOP_MARKER_COUNT = 5


def build_case_row(record: Mapping[str, Any], files: Sequence[Path], classes: Sequence[str]) -> dict[str, Any]:
    """Flatten one case to a mapping from column name to value.

    Args:
        record: `Result.to_dict()`, or a mapping with the keys `case` and `error`. Both produce the same columns.
        files: The case's input files.
        classes: The model's class names, each of which has a probability column.
    """
    prediction = record.get("prediction") or {}
    burden = record.get("burden") or {}
    model = record.get("model") or {}
    error = record.get("error") or {}
    samples = record.get("samples", [])
    probability_intervals = prediction.get("interval") or {}
    is_mean_score = burden.get("status") == "uncalibrated"
    # Leave the burden columns empty for a mean score or an inadequate specimen, so that neither is read as a burden.
    reported_burden = {} if is_mean_score or burden.get("status") == "inadequate" else burden
    burden_low, burden_high = reported_burden.get("interval") or (None, None)
    return {
        "case": record["case"],
        "prediction": prediction.get("label"),
        **{f"probability_{name}": prediction.get("probabilities", {}).get(name) for name in classes},
        "calibrated": prediction.get("calibrated"),
        "probability_interval": "; ".join(
            f"{name} {low:.3f} to {high:.3f}" for name, (low, high) in probability_intervals.items()
        ),
        "burden_fraction": reported_burden.get("fraction"),
        "burden_low": burden_low,
        "burden_high": burden_high,
        "burden_cells": reported_burden.get("cells"),
        "burden_denominator": burden.get("denominator"),
        "burden_status": burden.get("status"),
        "lod": burden.get("lod"),
        "lloq": burden.get("lloq"),
        "mean_cell_score": burden["fraction"] if is_mean_score else None,
        "events": sum(sample["events"] for sample in samples) or None,
        "scored": sum(sample["scored"] for sample in samples) or None,
        "missing_visits": ", ".join(record.get("missing_visits", ())),
        "top_markers": ", ".join(list(record.get("marker_importances", ()))[:TOP_MARKER_COUNT]),
        "flags": " ".join(flag["message"] for flag in record.get("quality", {}).get("flags", ())),
        "error_code": error.get("code"),
        "error": error.get("message"),
        "model": f"{model['name']}/{model['version']}" if model else None,
        "files": ", ".join(map(str, files)),
        "sha256": ", ".join(sample["sha256"] or "" for sample in samples),
        # These come last, so that the released columns keep their positions.
        "lob": burden.get("lob"),
        "burden_reference": None if is_mean_score else burden.get("reference"),
        "diagnostic_sha256": ", ".join(filter(None, (sample.get("diagnostic_sha256") for sample in samples))),
    }


def check_table_path(path: Path, input_paths: Iterable[Path], option_name: str) -> None:
    """Validate `path`, the value of the option `option_name`, up front, so that a long run does not fail at its end.

    Raises:
        InputError: `bad_option` if the suffix is unsupported or `path` is one of `input_paths`, and `cannot_write` if
            it is not writable.
    """
    if path.suffix.lower() not in (".csv", ".xlsx"):
        raise InputError("bad_option", f"{format_option(option_name, str(path))} must end in .csv or .xlsx.")
    if path.exists() and any(input_path.exists() and path.samefile(input_path) for input_path in input_paths):
        raise InputError(
            "bad_option", f"{format_option(option_name)} would overwrite the input file {path}. Choose another path."
        )
    existing_path = next(ancestor for ancestor in (path.absolute(), *path.absolute().parents) if ancestor.exists())
    has_valid_type = not path.is_dir() if path.exists() else existing_path.is_dir()
    if not has_valid_type or not os.access(existing_path, os.W_OK):
        raise InputError("cannot_write", f"{path} cannot be written. Set {format_option(option_name)} to another path.")


def write_case_table(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Write `rows` from `build_case_row` to `path`, as xlsx or CSV according to its suffix."""
    table = [list(map(_replace_unprintable, rows[0]))]
    table += [list(map(_replace_unprintable, row.values())) for row in rows]
    write_table = _write_workbook if path.suffix.lower() == ".xlsx" else _write_csv
    with report_write_errors(path):
        write_table(table, path)


def _replace_unprintable(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return "".join(character if character.isprintable() else " " for character in value)


def _escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet program would evaluate as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula and parse_number(value) is None else value


def _write_csv(table: Sequence[Sequence[Any]], path: Path) -> None:
    # Excel needs the byte order mark to detect UTF-8, and quoting prevents it from splitting a field at `;`.
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_escape_formula, row) for row in table)


def _write_workbook(table: Sequence[Sequence[Any]], path: Path) -> None:
    import openpyxl

    workbook = openpyxl.Workbook()
    worksheet = workbook.active
    for row_number, row in enumerate(table, 1):
        for column_number, value in enumerate(row, 1):
            cell = worksheet.cell(row_number, column_number, value)
            if isinstance(value, str):
                cell.data_type = "s"  # By default openpyxl stores text that starts with `=` as a formula.
    worksheet.freeze_panes = "B2"
    workbook.save(path)
