"""Reads a spillover matrix that is stored separately from the samples."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cytoserve.data.channel_names import make_name_key
from cytoserve.data.io.reading import read_sample
from cytoserve.data.io.spreadsheet import Grid, read_grids
from cytoserve.data.manifest.columns import MAX_TITLE_ROWS, make_header_key
from cytoserve.data.manifest.files import TEXT_SUFFIXES
from cytoserve.data.manifest.values import parse_number
from cytoserve.data.sample import Spillover, UnusableSpillover
from cytoserve.errors import InputError, prefix_errors

type TextRows = Sequence[Sequence[str]]


def read_spillover_matrix(path: Path) -> Spillover:
    """Read a square table with one row per dye, a BD FACSDiva list of overlaps, or the keywords of an FCS file.

    Returns:
        The matrix as fractions, with 1 on the diagonal.

    Raises:
        InputError: `bad_spillover` unless the file contains exactly one valid matrix.
    """
    with prefix_errors(str(path)):
        if not path.name.lower().endswith((*TEXT_SUFFIXES, ".xlsx")):
            spillover = read_sample(path).spillover
            if spillover is None or spillover.is_identity or isinstance(spillover, UnusableSpillover):
                raise _make_error("the file has no usable spillover matrix. Use another file, or a CSV or xlsx table.")
            return spillover
        grids = read_grids(path)
        matrices = [matrix for grid in grids for matrix in _find_matrices(grid)]
        if not matrices and (invalid_cell := next(filter(None, map(_describe_invalid_cell, grids)), None)):
            raise _make_error(f"{invalid_cell}; expected a number. Fill every cell of the matrix, including zeros.")
        if len(matrices) != 1:
            raise _make_error(
                f"the file contains {'several matrices' if matrices else 'no square matrix of numbers'}. It must have "
                "one header of detectors, followed by one row per detector with a number in every column."
            )
        return _convert_to_fractions(matrices[0])


def _find_matrices(grid: Grid) -> list[Spillover]:
    """Return the matrices whose header is any of the first `MAX_TITLE_ROWS` rows."""
    rows = [_strip_trailing_cells(cells) for _, cells in grid.lines]
    tables = (rows[start:] for start in range(min(len(rows), MAX_TITLE_ROWS)))
    matrices = (_parse_overlap_list(table) or _parse_square(table) or _parse_named_rows(table) for table in tables)
    return [matrix for matrix in matrices if matrix]


def _parse_square(rows: TextRows) -> Spillover | None:
    header = rows[0]
    # The header can have up to two cells above the row names.
    for skipped_count in range(min(3, len(header) - 1)):
        names = header[skipped_count:]
        size = len(names)
        body = rows[1 : 1 + size]
        if len(body) < size or not all(re.search(r"[^\W_]", name) and parse_number(name) is None for name in names):
            continue
        matrix = [list(_parse_numeric_cells(row[-size:]).values()) for row in body]
        if any(len(row) != size for row in matrix) or len({len(row) for row in body}) > 1:
            continue
        # If a skipped column contains coefficients, this is only a submatrix.
        skipped_cells = (row[:-size] for row in rows[1 : 2 + size] if len(row) == len(body[0]))
        if any(map(_has_coefficients, zip(*skipped_cells, strict=True))):
            continue
        column_keys = [_make_detector_key(name) for name in names]
        row_keys = [_make_detector_key(row[0]) for row in body]
        if sorted(row_keys) == sorted(column_keys):
            matrix = [matrix[row_keys.index(key)] for key in column_keys]
        return Spillover([_parse_detector(name) for name in names], matrix)
    return None


def _has_coefficients(column: Sequence[str]) -> bool:
    """Return True if `column` has numbers other than row numbers that start at 0 or 1."""
    numbers = [parse_number(cell, ".,") for cell in column]
    return numbers not in ([None] * len(numbers), [*range(len(numbers))], [*range(1, len(numbers) + 1)])


def _describe_invalid_cell(grid: Grid) -> str | None:
    """Describe the first non-numeric cell whose row and column both contain numbers."""
    row_numbers = [_parse_numeric_cells(row) for _, row in grid.lines]
    numeric_columns = set[int]().union(*row_numbers)
    for (line, row), numbers in zip(grid.lines, row_numbers, strict=True):
        invalid_columns = [column for column in sorted(numeric_columns - numbers.keys()) if column < len(row)]
        if numbers and invalid_columns:
            return f"line {line}, column {invalid_columns[0] + 1} is {row[invalid_columns[0]][:40] or 'empty'}"
    return None


def _parse_named_rows(rows: TextRows) -> Spillover | None:
    """Parse a matrix whose rows have the names of its columns. They can be in any order, and mixed with notes."""
    header, *body = rows
    keys = [_make_detector_key(name) for name in header]
    name_keys = {key for key, name in zip(keys, header, strict=True) if key and parse_number(name) is None}
    name_columns = {
        column for row in body[:2] for column, cell in enumerate(row) if _make_detector_key(cell) in name_keys
    }
    for name_column in name_columns:
        keyed_rows = [
            (_make_detector_key(row[name_column]), row) for row in body if len(row) > name_column and row[name_column]
        ]
        dye_rows = [(keys.index(key), row) for key, row in keyed_rows if key in keys]
        row_by_dye = {dye: row for dye, row in dye_rows if dye != name_column}
        numbers_by_dye = {dye: _parse_numeric_cells(row) for dye, row in sorted(row_by_dye.items())}
        is_square = all(numbers.keys() == row_by_dye.keys() for numbers in numbers_by_dye.values())
        if 1 < len(row_by_dye) == len(dye_rows) and is_square:
            detectors = [_parse_detector(header[dye]) for dye in numbers_by_dye]
            return Spillover(detectors, [list(numbers.values()) for numbers in numbers_by_dye.values()])
    return None


def _parse_overlap_list(rows: TextRows) -> Spillover | None:
    """Parse FACSDiva's list, where `PE, FITC, 20` subtracts 20% of FITC from PE. Dyes denote their area channels."""
    if [make_header_key(cell) for cell in rows[0][:2]] != ["fluorochrome"] * 2:
        return None
    overlaps = {}
    detector_dye = ""
    for row in rows[1:]:
        if len(row) != 3 or (percentage := parse_number(row[2], ".,")) is None:
            raise _make_error(f"the row {', '.join(row)} is not two fluorochromes and their overlap. Remove it.")
        detector_dye = row[0] or detector_dye
        overlaps[row[1], detector_dye] = percentage
    dyes = list(dict.fromkeys(dye for pair in overlaps for dye in pair))
    if not dyes:
        return None
    matrix = [
        [overlaps.get((source, target), 100.0 if source == target else 0.0) for target in dyes] for source in dyes
    ]
    return Spillover([dye if re.search(r"-[AH]$", dye) else f"{dye}-A" for dye in dyes], matrix)


def _convert_to_fractions(spillover: Spillover) -> Spillover:
    matrix = np.array(spillover.matrix)
    scale = next((scale for scale in (1, 100) if np.allclose(matrix.diagonal(), scale, rtol=1e-3)), None)
    if scale is None or matrix.sum() < matrix.trace():
        raise _make_error(
            "a spillover matrix must have a diagonal of 1 or 100, and mostly positive values elsewhere. "
            "Export the spillover matrix, not its inverse, with the rows in the order of the columns."
        )
    return Spillover(spillover.detectors, (matrix / scale).round(12).tolist())


def _parse_numeric_cells(cells: Sequence[str]) -> dict[int, float]:
    return {column: number for column, cell in enumerate(cells) if (number := parse_number(cell, ".,")) is not None}


def _parse_detector(name: str) -> str:
    """Return the detector of a header. FlowJo writes `FITC-A :: CD3`, and numpy starts the header with `#`."""
    return name.partition("::")[0].strip("# ")


def _make_detector_key(name: str) -> str:
    return make_name_key(_parse_detector(name))


def _strip_trailing_cells(cells: Sequence[str]) -> Sequence[str]:
    return cells[: 1 + max(column for column, cell in enumerate(cells) if cell)]


def _make_error(message: str) -> InputError:
    return InputError("bad_spillover", message)
