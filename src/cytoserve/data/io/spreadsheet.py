"""Reads a CSV, TSV or xlsx file as rows of strings."""

import csv
import datetime
import io
import re
import warnings
import zipfile
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from cytoserve.data.io.text import decode_text, detect_separators, split_records
from cytoserve.errors import CytoserveError, InputError, LimitError

MAX_BYTES = 32 << 20
"""The limit for a text file, or for a decompressed workbook."""
MAX_CELLS = 2_000_000


@dataclass(frozen=True)
class Grid:
    """A worksheet, or a text file split at one separator.

    Attributes:
        lines: The 1-based line number and the stripped cells of each non-empty row.
        name: The name of the worksheet, or None for a text file.
        error: The parse error at which `lines` ends early, if any.
    """

    lines: list[tuple[int, list[str]]]
    name: str | None = None
    error: str | None = None


def read_grids(path: Path) -> list[Grid]:
    """Return one grid per visible worksheet, or per candidate separator of a text file. The caller selects one."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise InputError("file_not_found", "there is no such file. Check the path.") from None
    except OSError as error:
        raise InputError("unreadable_file", f"the file cannot be opened ({error.strerror}). Check the path.") from None
    _check_size(len(content), MAX_BYTES, "bytes")
    if content.startswith(b"PK\x03\x04"):
        return _read_workbook(content)
    text = decode_text(content, "backslashreplace")  # Names that differ only in an invalid byte must stay distinct.
    if "\0" in text:
        raise InputError("bad_sheet", "the file is not a supported table. Save it as xlsx or as CSV UTF-8.")
    return [_split_text(text, separator) for separator in detect_separators(text)]


def _check_size(size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise LimitError("too_large", f"the file exceeds {limit:,} {unit}. Copy only the table to a new file.")


def _split_text(text: str, separator: str) -> Grid:
    lines = []
    first_line = 1
    cell_count = 0
    try:
        for last_line, fields in split_records(text, separator, strict=True):
            cell_count += len(fields)
            _check_size(cell_count, MAX_CELLS, "cells")
            if any(cells := [field.strip() for field in fields]):
                lines.append((first_line, cells))
            first_line = last_line + 1
    except csv.Error as error:
        return Grid(lines, error=f"line {first_line} cannot be parsed ({error}). Check its quotation marks.")
    return Grid(lines)


def _read_workbook(content: bytes) -> list[Grid]:
    import openpyxl

    grids = []
    cell_count = 0
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            _check_size(sum(member.file_size for member in archive.infolist()), MAX_BYTES, "bytes when decompressed")
        with warnings.catch_warnings(action="ignore"):
            workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)
            for sheet in workbook.worksheets:
                if sheet.sheet_state != "visible":
                    continue
                sheet.reset_dimensions()  # Some programs declare too small a range.
                lines = []
                for line_number, row in enumerate(sheet.iter_rows(), 1):
                    cell_count += len(row) or 1
                    _check_size(cell_count, MAX_CELLS, "cells")
                    if any(cells := [_format_cell(cell) for cell in row]):
                        lines.append((line_number, cells))
                grids.append(Grid(lines, sheet.title))
    except CytoserveError:
        raise
    except Exception as error:  # openpyxl has no base exception, and a corrupt workbook raises many types.
        raise InputError("bad_sheet", f"the file is not a valid xlsx workbook ({error}). Save it again.") from None
    return grids or [Grid([])]


def _format_cell(cell: Any) -> str:
    """Format `cell` as the spreadsheet displays it, but without rounding."""
    value = cell.value
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value).strip()
    number = Decimal(f"{value:.15g}")
    number_format = cell.number_format or ""
    if "%" in re.sub(r'"[^"]*"|[\\_].', "", number_format):  # A quoted or escaped `%` does not scale the value.
        number *= 100
    text = f"{number.normalize():f}"
    if "%" in number_format.replace("_%", ""):
        return f"{text}%"
    return text.zfill(len(number_format)) if re.fullmatch("0+", number_format) else text
