"""Reads a manifest: the table that assigns each sample to a subject, a label and a case."""

import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cytoserve.data.io.h5ad.sample import AnnotatedSample, is_anndata
from cytoserve.data.io.reading import is_h5ad, read_sample
from cytoserve.data.io.spreadsheet import Grid, read_grids
from cytoserve.data.manifest.burdens import BurdenUnit, infer_burden_unit, parse_burden
from cytoserve.data.manifest.columns import (
    ROLES,
    describe_missing_column,
    find_columns,
    find_header,
    find_named_columns,
)
from cytoserve.data.manifest.files import FileLocator, SampleLocator
from cytoserve.data.manifest.h5ad_cohort import read_obs_table
from cytoserve.data.manifest.table import LocationType, ManifestTable
from cytoserve.data.manifest.values import (
    find_decimal_marks,
    is_ambiguous_number,
    is_missing_value,
    make_text_key,
    normalise_text,
    parse_number,
)
from cytoserve.data.sample import Sample
from cytoserve.errors import InputError, format_option, prefix_errors, raise_if_errors

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData

type ManifestSource = str | os.PathLike[str] | pd.DataFrame | AnnData
"""The path of a CSV, TSV or xlsx manifest; an h5ad path or AnnData with all samples; or a DataFrame whose `file`
column contains paths, sample ids or anything that `read_sample` accepts."""

IDENTIFIER_ROLES = ("subject", "label", "case", "tube", "visit", "batch")
MANIFEST_ERROR_HEADING = "Manifest validation failed with {errors}:"
MAX_LISTED_ROWS = 8


@dataclass(frozen=True, kw_only=True)
class ManifestOptions:
    """The options for reading a manifest.

    Attributes:
        columns: The header of a role's column, such as `label`, if it cannot be detected.
        files: The samples' directory. It defaults to the manifest's directory, or to the working directory for a
            DataFrame.
        sheet: The worksheet of a workbook.
        burden_unit: The unit of burdens that have no percent sign. By default it is inferred.
        compensated: Declares that the values are already compensated, even in files that have a spillover matrix.
        aliases: Other accepted spellings of each marker.
    """

    columns: dict[str, str] = field(default_factory=dict)
    files: Path | None = None
    sheet: str | None = None
    burden_unit: BurdenUnit | None = None
    compensated: bool = False
    aliases: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Row:
    """One sample of a manifest. A role with no column is None.

    Attributes:
        line: The row's line number, unique within the manifest.
        file: The sample's path, for `Manifest.read_sample`. It is virtual if the sample has no separate file.
        burden: The fraction of pathological cells, from 0 to 1.
        covariates: The normalised text of each covariate.
        sample_id: The cell of the `file` column, unless it is a path.
        cell_errors: The error message of each invalid cell, by role.
        location_type: What messages call the row.
        location_id: What messages show instead of `line`.
        diagnostic_file: The path of the patient's diagnostic sample of the same tube, like `file`.
        diagnostic_error: Why that sample was not found. It is not in `cell_errors`, because training ignores it.
    """

    line: int
    file: Path
    subject: str
    label: str | None = None
    case: str | None = None
    burden: float | None = None
    tube: str | None = None
    visit: str | None = None
    batch: str | None = None
    covariates: dict[str, str] = field(default_factory=dict)
    sample_id: str | None = None
    cell_errors: dict[str, str] = field(default_factory=dict)
    location_type: LocationType = "line"
    location_id: str | None = None
    diagnostic_file: Path | None = None
    diagnostic_error: str | None = None

    @property
    def input_paths(self) -> list[Path]:
        """The paths of the row's sample and of its diagnostic sample, if it has one."""
        return [self.file] if self.diagnostic_file is None else [self.file, self.diagnostic_file]

    @property
    def location(self) -> str:
        """The row's location in messages, such as `line 3`, `row 1` or `sample S1`."""
        return format_locations([self])

    @property
    def error_messages(self) -> list[str]:
        """The error messages of the row's cells, each prefixed with the row's location."""
        return [f"{self.location}: {message}" for message in self.cell_errors.values()]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """A parsed manifest.

    Attributes:
        name: The source's name in messages: its path, `the DataFrame` or `the AnnData`.
        rows: All rows, including the invalid ones.
        columns: The header of each role's column.
        inferred_columns: The entries that an AnnData cohort adds to `ManifestOptions.columns`.
        column_errors: Error messages about entire columns. Each row has the messages about its cells.
        locator: Maps rows to samples.
        compensated: Whether the user declared the values to be compensated.
        has_sample_files: Whether each `Row.file` is a real file, which another process can read. False for an h5ad
            or AnnData cohort, and for a DataFrame with in-memory samples.
        version_stamp: A value for cache keys that covers what the samples' digests omit, such as cell types and
            other matrices: the modification time of an h5ad cohort, a unique value for in-memory samples, or else 0.
        aliases: The spellings to add to each sample, for a model that was trained without them.
    """

    name: str
    rows: list[Row]
    columns: dict[str, str]
    inferred_columns: dict[str, str]
    column_errors: list[str]
    locator: SampleLocator
    compensated: bool
    has_sample_files: bool
    version_stamp: int
    aliases: dict[str, list[str]] = field(default_factory=dict)

    def read_sample(self, file: Path) -> Sample:
        """Read the sample of the row whose `Row.file` is `file`."""
        return read_sample(self.locator.read_sample(file), compensated=self.compensated, aliases=self.aliases)


def read_manifest(
    source: ManifestSource,
    options: ManifestOptions,
    covariates: Sequence[str] = (),
    labelled: bool = True,
    sample_column: str | None = None,
) -> Manifest:
    """Parse a manifest and locate its samples. Errors in cells and columns are collected in the result.

    Args:
        source: The manifest or cohort. It is never modified.
        options: The user's options.
        covariates: The headers of the covariate columns.
        labelled: Whether to require the label and subject columns, and to read labels and burdens.
        sample_column: The default column of sample ids for an AnnData cohort, used if `obs` has it.

    Raises:
        InputError: If `source` cannot be read, has no `file` column or has no rows.
    """
    roles = [role for role in ROLES if labelled or role not in ("label", "burden")]
    name = _get_source_name(source)
    with prefix_errors(name):
        table = _read_table(source, name, options, roles=roles, covariates=covariates, sample_column=sample_column)
        header = table.grid.lines[table.header_index][1]
        role_indices, column_errors = find_columns(
            header,
            roles,
            options.columns | table.inferred_columns,
            required_roles=("file", "label", "subject") if labelled else ("file",),
            covariates=covariates,
        )
        covariate_indices, covariate_errors = _find_covariate_columns(header, covariates, role_indices.get("label"))
        errors = [*table.errors, *column_errors, *covariate_errors]
        records = _get_records(table)
        if not records:
            errors.append("the manifest has no rows. Add one row per file.")
        if "file" not in role_indices or not records:
            raise_if_errors("bad_manifest", MANIFEST_ERROR_HEADING, errors)

    rows = [
        _parse_row(line, {role: cells[index] for role, index in role_indices.items()}, table)
        for line, cells in _pad_records(records, len(header)).items()
    ]
    if "burden" in role_indices:
        burden_texts = _get_column(records, role_indices["burden"])
        title = " ".join(cell for _, cells in table.grid.lines[: table.header_index] for cell in cells)
        try:
            unit = options.burden_unit or infer_burden_unit(header[role_indices["burden"]], title, burden_texts)
        except InputError as error:
            errors.append(error.message)
            unit = "percent"  # The remaining checks only distinguish zero from non-zero.
        rows = [_add_burden(row, text, unit) for row, text in zip(rows, burden_texts, strict=True)]
    for covariate, index in covariate_indices.items():
        texts = _get_column(records, index)
        decimal_mark = _infer_decimal_mark(texts, table.grid)
        rows = [_add_covariate(row, covariate, text, decimal_mark) for row, text in zip(rows, texts, strict=True)]
    if table.grid.name is None:
        rows = _flag_extra_cells(rows, records, len(header))
    if not labelled:  # Labelled samples are compared by content when they are read, which also finds these.
        rows = _flag_duplicate_files(rows)
    rows = _unify_spellings(rows)
    if labelled and role_indices.get("subject", role_indices["file"]) != role_indices["file"]:
        errors += _find_similar_values(rows, "subject", _make_subject_key)
    errors += _find_similar_values(rows, "label", _make_label_key)
    return Manifest(
        name=name,
        rows=rows,
        columns={role: header[index] for role, index in role_indices.items()},
        inferred_columns=table.inferred_columns,
        column_errors=errors,
        locator=table.locator,
        compensated=options.compensated,
        has_sample_files=table.has_sample_files,
        version_stamp=table.version_stamp,
    )


def format_locations(rows: Sequence[Row]) -> str:
    """Return the locations of `rows` for a message, such as `line 2` or `lines 2, 3`."""
    plural_suffix = "s" if len(rows) > 1 else ""
    return f"{rows[0].location_type}{plural_suffix} {', '.join(row.location_id or str(row.line) for row in rows)}"


def _get_source_name(source: ManifestSource) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if is_anndata(source):
        return "the AnnData"
    if (pandas := sys.modules.get("pandas")) and isinstance(source, pandas.DataFrame):
        return "the DataFrame"
    raise InputError(
        "bad_manifest", f"a manifest must be a path, a pandas DataFrame or an AnnData, not {type(source).__name__}."
    )


def _read_table(
    source: ManifestSource,
    name: str,
    options: ManifestOptions,
    *,
    roles: Sequence[str],
    covariates: Sequence[str],
    sample_column: str | None,
) -> ManifestTable:
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if is_h5ad(path) if path else is_anndata(source):
        cohort = read_sample(source, name)
        assert isinstance(cohort, AnnotatedSample)
        defaults = {"file": sample_column} if sample_column and sample_column in cohort.text_columns else {}
        return read_obs_table(cohort, path, roles=roles, column_names=defaults | options.columns, covariates=covariates)
    if path is None:
        from cytoserve.data.manifest.data_frame import read_frame_table  # It imports pandas.

        if options.sheet is not None:
            raise InputError("bad_option", f"a DataFrame has no sheets. Omit {format_option('sheet')}.")
        return read_frame_table(source, options.files, column_names=options.columns, covariates=covariates)
    grid, header_index = find_header(read_grids(path), [*options.columns.values(), *covariates], options.sheet)
    return ManifestTable(grid=grid, header_index=header_index, locator=FileLocator(path, options.files))


def _find_covariate_columns(
    header: Sequence[str], covariates: Sequence[str], label_index: int | None
) -> tuple[dict[str, int], list[str]]:
    indices = {name: matches[0] for name in covariates if len(matches := find_named_columns(header, name)) == 1}
    errors = [describe_missing_column(header, name) for name in covariates if name not in indices]
    if label_index is not None and label_index in indices.values():
        errors.append(f"{header[label_index]} is the label. Remove it from {format_option('covariates')}.")
    return indices, errors


def _get_records(table: ManifestTable) -> dict[int, list[str]]:
    """Return the rows below the header by line number, without comments and repeated headers."""
    (_, header), *lines = table.grid.lines[table.header_index :]
    return {line: cells for line, cells in lines if cells != header and not _is_comment(cells)}


def _is_comment(cells: Sequence[str]) -> bool:
    return cells[0].startswith("# ") and not any(cells[1:])


def _pad_records(records: Mapping[int, list[str]], column_count: int) -> dict[int, list[str]]:
    return {line: cells + [""] * (column_count - len(cells)) for line, cells in records.items()}


def _get_column(records: Mapping[int, Sequence[str]], index: int) -> list[str]:
    return [cells[index] if index < len(cells) else "" for cells in records.values()]


def _parse_row(line: int, cells: Mapping[str, str], table: ManifestTable) -> Row:
    errors = {
        role: f"{role} is {text or 'empty'}. Enter a value, or delete the row."
        for role, text in cells.items()
        if role not in ("burden", "batch", "diagnostic_file") and is_missing_value(normalise_text(text))
    }
    file_text = cells["file"].strip('"')  # "Copy as path" in Windows adds quotation marks.
    file = table.locator.directory / file_text.replace("\0", "")
    if "file" not in errors:
        try:
            file = table.locator.find_file(file_text, [cells[role] for role in ("tube", "visit") if cells.get(role)])
        except InputError as error:
            errors["file"] = error.message
    diagnostic_file, diagnostic_error = _find_diagnostic_file(cells, table.locator)
    location_id = table.location_ids.get(line)
    location = f"{table.location_type} {location_id or line}"
    sample_id = (file_text or location) if table.locator.is_sample_id(file_text) else None
    values: dict[str, Any] = {role: cells[role] for role in IDENTIFIER_ROLES if cells.get(role) and role not in errors}
    if "subject" not in cells and ("case" in values or sample_id):
        values["subject"] = "" if "case" in values else sample_id  # The tubes of one sample id then form one case.
    values.setdefault("subject", location)
    return Row(
        line,
        file,
        **values,
        sample_id=sample_id,
        cell_errors=errors,
        location_type=table.location_type,
        location_id=location_id,
        diagnostic_file=diagnostic_file,
        diagnostic_error=diagnostic_error,
    )


def _find_diagnostic_file(cells: Mapping[str, str], locator: SampleLocator) -> tuple[Path | None, str | None]:
    """Return the path of the row's diagnostic sample or an error message, or neither if the cell is empty."""
    text = cells.get("diagnostic_file", "").strip('"')
    if is_missing_value(normalise_text(text)):
        return None, None
    try:
        # The row's visit is no hint, since the diagnostic sample is from an earlier one.
        return locator.find_file(text, [cells["tube"]] if cells.get("tube") else []), None
    except InputError as error:
        return None, f"the diagnostic file {error.message}"


def _add_error(row: Row, role: str, message: str) -> Row:
    return replace(row, cell_errors=row.cell_errors | {role: message})


def _add_burden(row: Row, text: str, unit: BurdenUnit) -> Row:
    try:
        return replace(row, burden=parse_burden(text, unit))
    except InputError as error:
        return _add_error(row, "burden", error.message)


def _add_covariate(row: Row, name: str, text: str, decimal_mark: str) -> Row:
    number = parse_number(text, decimal_mark)
    if number is None and is_ambiguous_number(text):
        message = (
            f"the mark in {name} {text} could be decimal or a thousands separator. Remove it if it is a thousands "
            "separator, or append a 0 if it is decimal."
        )
        return _add_error(row, f"covariate {name}", message)
    return replace(row, covariates=row.covariates | {name: make_text_key(text) if number is None else f"{number:.15g}"})


def _infer_decimal_mark(texts: Sequence[str], grid: Grid) -> str:
    """Return the decimal mark for ambiguous numbers such as `1,234` in the column `texts`, or `""` if unknown."""
    marks = find_decimal_marks(texts)
    if not marks and any(map(is_ambiguous_number, texts)):
        return "" if "," in find_decimal_marks(cell for _, cells in grid.lines for cell in cells) else "."
    return marks.pop() if len(marks) == 1 else ""


def _flag_extra_cells(rows: Sequence[Row], records: Mapping[int, Sequence[str]], column_count: int) -> list[Row]:
    """Flag the rows whose cells an unquoted separator has shifted. A trailing separator on every row is valid."""
    expected_count = max(column_count, min(map(len, records.values())))
    lines = {line for line, cells in records.items() if len(cells) > expected_count or any(cells[column_count:])}
    message = 'the row has more cells than the header. Quote any value that contains a comma, as in "0,5".'
    return [_add_error(row, "row", message) if row.line in lines else row for row in rows]


def _flag_duplicate_files(rows: Sequence[Row]) -> list[Row]:
    """Flag all rows that resolve to the same file, since all but one would get another sample's result."""
    rows_by_file = defaultdict(list)
    for row in rows:
        if "file" not in row.cell_errors:
            rows_by_file[row.file.resolve()].append(row)
    messages = {
        row.line: f"{row.file.name} is the file of {format_locations(duplicates[:MAX_LISTED_ROWS])}. "
        "Each row requires a different file."
        for duplicates in rows_by_file.values()
        if len(duplicates) > 1
        for row in duplicates
    }
    return [_add_error(row, "row", messages[row.line]) if row.line in messages else row for row in rows]


def _unify_spellings(rows: Sequence[Row]) -> list[Row]:
    """Replace the value of each role in `IDENTIFIER_ROLES` with its most frequent spelling."""
    spellings: dict[tuple[str, str], str] = {}
    for role in IDENTIFIER_ROLES:
        counts = Counter(normalise_text(text) for row in rows if (text := getattr(row, role)))
        for text in sorted(counts, key=lambda text: (-counts[text], text)):
            spellings.setdefault((role, make_text_key(text)), text)

    def get_spellings(row: Row) -> dict[str, Any]:
        return {role: spellings[role, make_text_key(text)] for role in IDENTIFIER_ROLES if (text := getattr(row, role))}

    return [replace(row, **get_spellings(row)) for row in rows]


def _find_similar_values(rows: Sequence[Row], role: str, make_key: Callable[[str], str]) -> list[str]:
    """Return an error message for each group of distinct values of `role` that are equal under `make_key`."""
    locations_by_key: dict[str, dict[str, str]] = defaultdict(dict)
    for row in rows:
        if value := getattr(row, role):
            locations_by_key[make_key(make_text_key(value))].setdefault(value, row.location)
    errors = []
    for locations in locations_by_key.values():
        if len(locations) > 1:
            values = " and ".join(f"{value} ({location})" for value, location in locations.items())
            errors.append(f"{values} may be one {role}. If so, use one spelling. If not, use clearly distinct names.")
    return errors


def _make_subject_key(text: str) -> str:
    return " ".join(token.lstrip("0") for token in re.findall(r"[^\W\d_]+|\d+", text))


def _make_label_key(text: str) -> str:
    """Remove word separators, but keep signs and decimal points, which distinguish classes."""
    return re.sub(r"(?<=\w)[ ._-]+(?=[^\W\d])|\.$", "", text)
