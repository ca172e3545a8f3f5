"""Detects the header row, the numeric columns and the decimal mark of a sample in delimited text."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from cytoserve.data.io.table_columns import LOCALISED_NUMBER_PATTERN, MISSING_VALUES, make_table_error
from cytoserve.data.io.text import (
    LATIN_1_ERRORS,
    NUMERIC_TABLE_SEPARATORS,
    decode_text,
    detect_separators,
    split_records,
)
from cytoserve.data.limits import check_size
from cytoserve.errors import InputError

HEAD_BYTES = 1 << 20
HEAD_LINE_COUNT = 500
PROBE_ROW_COUNT = 20
_match_number = re.compile(LOCALISED_NUMBER_PATTERN).fullmatch
_match_comma_grouped_integer = re.compile(r"[-+]?[1-9][0-9]{0,2}(?:,[0-9]{3})+").fullmatch


@dataclass(frozen=True)
class Layout:
    """The structure of a delimited table.

    Attributes:
        separator: The field separator.
        decimal_mark: `.` or `,`.
        headers: One header per column, empty for a column of row names.
        numeric_columns: The indices of the columns that are numeric in the first `HEAD_LINE_COUNT` lines.
        blank_columns: The indices of the columns that have only missing values in those lines.
        header_line_count: The number of lines up to and including the header.
    """

    separator: str
    decimal_mark: str
    headers: list[str]
    numeric_columns: list[int]
    blank_columns: list[int]
    header_line_count: int


def detect_layout(content: memoryview) -> tuple[Layout, int]:
    """Return the layout that has the most numeric columns, and the byte offset of the first data row.

    Raises:
        InputError: `unknown_format`, `empty_sample`, or `bad_table` if there is no header.
    """
    head = bytes(content[:HEAD_BYTES])
    if b"\0" in head[:4096]:
        raise _make_format_error("the file is neither UTF-8 text nor FCS, h5ad, Parquet or Arrow")
    lines = head.splitlines(keepends=True)
    if len(head) < len(content) and len(lines) > 1:
        lines.pop()  # It may be truncated.
    lines = lines[:HEAD_LINE_COUNT]
    # A title that was prepended to an export leaves the byte order mark at the start of a later line.
    text = decode_text(b"".join(lines), LATIN_1_ERRORS).replace("\n\ufeff", "\n").replace("\r\ufeff", "\r")
    # The default is the semicolon, so that a single column with decimal commas is not split.
    separators = detect_separators(text, NUMERIC_TABLE_SEPARATORS, default=";")
    layouts = [layout for separator in separators if (layout := _parse_layout(text, separator))]
    if not layouts:
        raise _diagnose_text(text)
    layout = max(layouts, key=lambda layout: len(layout.numeric_columns))
    check_size(0, len(layout.headers))
    return layout, sum(map(len, lines[: layout.header_line_count]))


def _diagnose_text(text: str) -> InputError:
    """Return the error for `text` that has no valid layout."""
    lines = [line for line in re.split(r"[\r\n]+", text) if line.strip(NUMERIC_TABLE_SEPARATORS)]
    if lines and all(map(_match_number, re.split(f"[{NUMERIC_TABLE_SEPARATORS}]+", lines[0].strip()))):
        return make_table_error("the first row contains numbers instead of channel names")
    is_header_only = len(lines) == 1 and re.fullmatch(r"[^{}<>]*", lines[0]) and re.search("[\t;,]", lines[0])
    if not lines or is_header_only:
        return InputError("empty_sample", "the table is empty (0 events). Export it again, or exclude it.")
    return _make_format_error("the file is not FCS, h5ad, Parquet or Arrow, nor a numeric table with a header")


def _make_format_error(cause: str) -> InputError:
    return InputError("unknown_format", f"{cause}. Export the events as FCS, or as CSV in UTF-8.")


def _parse_layout(text: str, separator: str) -> Layout | None:
    try:
        records = [(line, fields) for line, fields in split_records(text, separator) if "".join(fields).strip()]
    except csv.Error:
        return None
    rows = [fields for _, fields in records]
    probe_rows = [row for row in rows[1:][-PROBE_ROW_COUNT:] if any(map(_is_number, row))]
    if not probe_rows:
        return None
    column_count = Counter(map(len, probe_rows)).most_common(1)[0][0]
    probe_rows = [row for row in probe_rows if len(row) == column_count]
    numeric_columns = [
        column
        for column in range(column_count)
        if 2 * sum(_is_number(row[column]) for row in probe_rows) >= len(probe_rows)
    ]
    header_index = _find_header_row(rows, column_count, numeric_columns)
    if header_index is None or not (headers := _align_headers(rows[header_index], probe_rows)):
        return None
    decimal_mark = _detect_decimal_mark(rows[header_index + 1 :], separator)
    data_rows = [row for row in rows[header_index + 1 :] if len(row) == column_count]
    blank_columns = [
        column
        for column in range(column_count)
        if all(row[column].strip().lower() in MISSING_VALUES for row in data_rows)
    ]
    return Layout(
        separator, decimal_mark, headers, numeric_columns, blank_columns, header_line_count=records[header_index][0]
    )


def _is_number(field: str) -> bool:
    return _match_number(field.strip()) is not None


def _find_header_row(rows: Sequence[list[str]], column_count: int, numeric_columns: Sequence[int]) -> int | None:
    """Return the index of the row above the data that has the most distinct names, which excludes titles and units."""
    header_index = None
    max_name_count = 0
    for index, row in enumerate(rows):
        number_count = sum(_is_number(row[column]) for column in numeric_columns) if len(row) == column_count else 0
        if number_count == len(numeric_columns):
            break
        fields = map(str.strip, row)
        names = {field for field in fields if field.lower() not in MISSING_VALUES and not _match_number(field)}
        # A data row with a missing or invalid value also has names, in its text columns.
        is_mostly_text = number_count == 0 or 2 * number_count < len(numeric_columns)
        if names and len(names) >= max_name_count and (is_mostly_text or header_index is None):
            header_index = index
            max_name_count = len(names)
        elif 2 * max_name_count > column_count:
            break
    return header_index


def _align_headers(names: list[str], probe_rows: Sequence[list[str]]) -> list[str] | None:
    """Return one header per data column, or None if `names` does not match the columns of `probe_rows`."""
    column_count = len(probe_rows[0])
    if len(names) >= column_count:
        return None if "".join(names[column_count:]).strip() else names[:column_count]
    if not any("".join(row[len(names) :]).strip() for row in probe_rows):
        return names + [""] * (column_count - len(names))
    # R writes no header for its row names, which are unique and never fractional.
    first_fields = {row[0].strip() for row in probe_rows}
    has_row_names = len(first_fields) == len(probe_rows) and all(
        field.isdigit() or not _match_number(field) for field in first_fields
    )
    return ["", *names] if len(names) == column_count - 1 and has_row_names else None


def _detect_decimal_mark(rows: Sequence[list[str]], separator: str) -> str:
    comma_numbers = [field.strip() for row in rows for field in row if "," in field and _is_number(field)]
    if not comma_numbers or any(number.rfind(".") > number.rfind(",") for number in comma_numbers):
        return "."
    if not all(map(_match_comma_grouped_integer, comma_numbers)):
        return ","
    # Spreadsheets use semicolons in locales with a decimal comma. With any other separator, `1,234` is rejected.
    return "," if separator == ";" else "."
