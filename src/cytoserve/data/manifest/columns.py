"""Finds a manifest's header row, and the column of each role (file, label, subject and so on)."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cytoserve.data.io.spreadsheet import Grid
from cytoserve.data.manifest.values import make_text_key
from cytoserve.errors import InputError, Interface, format_option, get_interface

_ID = "(id|no|nr|num|number|code|name)?"
ROLES = {
    "file": (r"(fcs|data|sample)?(file(name|path)?|path)s?|fcs(name)?", rf"(sample|specimen|accession){_ID}"),
    "label": (r"(class)?labels?|diagnosis|dx|class|outcome", r"group|condition|(disease)?status|disease|response"),
    "subject": (rf"(subject|patient|donor|participant|individual){_ID}", rf"(animal|mouse|pt){_ID}|mrn|pid"),
    "case": (rf"case{_ID}",),
    "burden": (r"(tumou?r|disease|leuka?emi[ac]|mrd|blast)?burden(fraction)?",),
    "tube": (rf"tube{_ID}",),
    "visit": (rf"(visit|timepoint){_ID}",),
    "batch": (rf"batch{_ID}",),
    "diagnostic_file": (
        r"diagnos(tic|is)(fcs|data|sample)?(file(name|path)?|path|fcs)s?",
        rf"diagnostic((sample|specimen){_ID})?",
    ),
}
"""The header key patterns of each role. The second pattern applies only if no column matches the first."""
ROLES_WITH_OPTION = ("file", "label", "subject", "burden")
PERCENT_PATTERN = re.compile(r"%|per ?cent(age)?|pct", re.IGNORECASE)
NO_COLUMN = "none"
MAX_TITLE_ROWS = 50


class _HeaderCandidate(NamedTuple):
    role_count: int
    cell_count: int
    grid: Grid
    row_index: int


def make_header_key(name: str) -> str:
    """Remove case, punctuation and any unit from a header: `Burden (%)` becomes `burden`."""
    return _strip_punctuation(PERCENT_PATTERN.sub("", re.sub(r"\(.*?\)|\[.*?\]", "", make_text_key(name))))


def find_header(grids: Sequence[Grid], column_names: Sequence[str], sheet: str | None) -> tuple[Grid, int]:
    """Return the grid, and the index in its `lines` of the row, that matches the most roles.

    Args:
        grids: The result of `read_grids`.
        column_names: The headers that the user named, which count as roles.
        sheet: The worksheet that the user named.
    """
    if sheet is not None:
        sheet_names = ", ".join(grid.name for grid in grids if grid.name) or "none, because it is not a workbook"
        grids = [grid for grid in grids if make_text_key(grid.name or "") == make_text_key(sheet)]
        if not grids:
            raise InputError("bad_option", f"the file has no sheet {sheet}. Its sheets are {sheet_names}.")
    candidates = [_find_header_candidate(grid, column_names) for grid in grids if grid.lines]
    if not candidates:
        raise InputError("bad_manifest", grids[0].error or "the manifest is empty. Add a header and one row per file.")
    best_candidate = max(candidates, key=lambda candidate: (candidate.role_count, candidate.cell_count))
    matching_sheets = [
        candidate.grid.name
        for candidate in candidates
        if candidate.grid.name and candidate.role_count >= min(best_candidate.role_count, 3)
    ]
    if best_candidate.role_count and len(matching_sheets) > 1:
        raise InputError(
            "bad_manifest",
            f"the sheets {', '.join(matching_sheets)} could each be the manifest. "
            f"Select one with {format_option('sheet')}.",
        )
    if best_candidate.grid.error:
        raise InputError("bad_manifest", best_candidate.grid.error)
    return best_candidate.grid, best_candidate.row_index


def find_columns(
    header: Sequence[str],
    roles: Sequence[str],
    column_names: Mapping[str, str],
    *,
    required_roles: Sequence[str] = (),
    covariates: Sequence[str] = (),
) -> tuple[dict[str, int], list[str]]:
    """Find the column of each role.

    Args:
        header: The cells of the header row.
        roles: The roles to find, with `file` before `subject`.
        column_names: The header that the user named for a role. `none` disables an optional role.
        required_roles: The roles whose absence is an error.
        covariates: The headers of the covariates. Like `column_names`, these are not matched to roles by pattern.

    Returns:
        The column index of each role that has one, and the error messages.
    """
    indices: dict[str, int] = {}
    errors = []
    reserved_indices = {
        index for name in (*column_names.values(), *covariates) for index in find_named_columns(header, name)
    }
    for role in roles:
        name = column_names.get(role)
        if role == "subject" and name is not None and make_text_key(name) == "file":
            if "file" in indices:
                indices[role] = indices["file"]
            continue
        if name == NO_COLUMN and role not in required_roles:
            continue
        matches = find_named_columns(header, name) if name else _match_role_patterns(header, role, reserved_indices)
        if len(matches) == 1:
            indices[role] = matches[0]
        elif matches:
            columns = " and ".join(f"{header[index]} (column {index + 1})" for index in matches)
            errors.append(f"{columns} could each be the {role}. Rename one, or pass {_format_role_option(role)}.")
        elif name:
            errors.append(describe_missing_column(header, name))
        elif role in required_roles:
            remedy = f"Name it with {_format_role_option(role)}"
            if role == "subject":
                remedy += f", or pass {format_option('subject', 'file')} if each file is from a different subject"
            errors.append(f"there is no {role} column among {_format_header(header)}. {remedy}.")
    return indices, errors


def find_named_columns(header: Sequence[str], name: str) -> list[int]:
    """Return the indices of the columns that equal `name`, under the strictest normalisation that has a match."""
    for normalise in (str, make_text_key, _strip_punctuation, make_header_key):
        key = normalise(name)
        if matches := [index for index, column in enumerate(header) if column and normalise(column) == key]:
            return matches
    return []


def describe_missing_column(header: Sequence[str], name: str) -> str:
    """Return the error message for a `name` that matches no column, or several."""
    return f"exactly one column named {name} is required. The columns are {_format_header(header)}."


def _find_header_candidate(grid: Grid, column_names: Sequence[str]) -> _HeaderCandidate:
    candidates = [
        _HeaderCandidate(_count_roles(cells, column_names), sum(map(bool, cells)), grid, row_index)
        for row_index, (_, cells) in enumerate(grid.lines[:MAX_TITLE_ROWS])
    ]
    # Among rows with equally many roles the first is the header. Width decides only if no row has a role.
    return max(candidates, key=lambda row: (row.role_count, 0 if row.role_count else row.cell_count))


def _match_role_patterns(header: Sequence[str], role: str, reserved: set[int]) -> list[int]:
    keys = [make_header_key(column) for column in header]
    exact_matches = [index for index, key in enumerate(keys) if key == make_header_key(role)]
    # `subject` has no priority over `patient`: the wrong choice could put one person on both sides of a fold.
    if exact_matches and role != "subject":
        return exact_matches
    available_indices = [index for index in range(len(keys)) if index in exact_matches or index not in reserved]
    for pattern in ROLES[role]:
        if matches := [index for index in available_indices if re.fullmatch(pattern, keys[index])]:
            return matches
    return []


def _count_roles(cells: Sequence[str], column_names: Sequence[str]) -> int:
    keys = {make_header_key(cell) for cell in cells}
    pattern_count = sum(any(re.fullmatch("|".join(patterns), key) for key in keys) for patterns in ROLES.values())
    named_keys = set(map(make_header_key, column_names)) - {""}
    return pattern_count + len(keys & named_keys)


def _strip_punctuation(name: str) -> str:
    return re.sub(r"[\W_]+", "", make_text_key(name))


def _format_role_option(role: str) -> str:
    if role in ROLES_WITH_OPTION:
        return format_option(role, "COLUMN")
    return format_option("column", f"{role}=COLUMN" if get_interface() is Interface.CLI else {role: "COLUMN"})


def _format_header(header: Sequence[str]) -> str:
    return ", ".join(filter(None, header))
