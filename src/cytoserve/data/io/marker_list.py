"""Reads a file that lists marker names."""

import re
from collections.abc import Sequence
from pathlib import Path

from cytoserve.data.io.spreadsheet import read_grids
from cytoserve.data.manifest.columns import make_header_key
from cytoserve.errors import InputError, prefix_errors

HEADER_PATTERNS = (r"(marker|antigen|gene|target)s?(name)?", r"(channel|name)s?")


def read_marker_file(path: Path) -> list[str]:
    """Return the distinct names below a header such as `marker`, or in all cells if there is no such header.

    Raises:
        InputError: `bad_sheet` if the file cannot be parsed, or `no_markers` if it is empty.
    """
    with prefix_errors(str(path)):
        grids = read_grids(path)
        valid_grids = [grid for grid in grids if not grid.error]
        if not valid_grids:
            raise InputError("bad_sheet", str(grids[0].error))
        grid = max(valid_grids, key=lambda grid: sum(len(cells) for _, cells in grid.lines))
        rows = [cells for _, cells in grid.lines if not cells[0].startswith("#")]
        names = list(dict.fromkeys(filter(None, _select_marker_cells(rows))))
        if not names:
            raise InputError("no_markers", "the file lists no markers. Write one name per line.")
        return names


def _select_marker_cells(rows: Sequence[Sequence[str]]) -> list[str]:
    for pattern in HEADER_PATTERNS:
        for row_index, cells in enumerate(rows):
            for column, cell in enumerate(cells):
                if re.fullmatch(pattern, make_header_key(cell)):
                    return [row[column] for row in rows[row_index + 1 :] if column < len(row)]
    return [cell for cells in rows for cell in cells]
