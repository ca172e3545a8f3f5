"""Converts an Arrow table to a sample: numeric columns become channels, and other columns become text columns."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cytoserve.data.arrays import Floats
from cytoserve.data.events import ColumnEvents, Rows
from cytoserve.data.limits import check_size
from cytoserve.data.sample import Channel, Sample, Strings
from cytoserve.errors import InputError

LOCALISED_NUMBER_PATTERN = (
    "[-+\u2212]?(?:(?:[0-9]{1,3}(?:[., '\u00a0\u202f][0-9]{3})+|[0-9]+)(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?"
)
"""A number with the decimal mark and thousands separator of any locale."""
MISSING_VALUES = ("", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none")
PROBE_ROW_COUNT = 1000
_FLOAT_PATTERN = r"(?i)^[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity)$"
_INDEX_HEADER = re.compile(r"|Unnamed: \d+|__index_level_\d+__|\.\.\.\d+")


def make_table_error(cause: str) -> InputError:
    """Return the error `bad_table`, with `cause` followed by the remedy."""
    return InputError("bad_table", f"{cause}. Correct the table, or export it again.")


@dataclass(frozen=True)
class InvalidValues:
    """The `count` fields of a column that are neither numbers nor missing. The first is `text`, at the index `row`."""

    row: int
    text: str
    count: int

    def describe_first(self, decimal_mark: str) -> str:
        is_localised = re.fullmatch(LOCALISED_NUMBER_PATTERN, self.text)
        expected = "a number without thousands separators" if is_localised else "a number"
        return f"{self.text!r} for event {self.row + 1:,}; expected {expected}, such as 1234{decimal_mark}5"


def is_index_header(header: str) -> bool:
    """Return True if `header` is empty, or is the name that pandas or R gives to a column of row names."""
    return _INDEX_HEADER.fullmatch(header) is not None


@dataclass(frozen=True)
class TableEvents(ColumnEvents):
    """A table's channels. A column in `column_errors` has an invalid value, and raises only when it is read."""

    column_errors: Mapping[int, str]

    def take(self, rows: Rows, columns: Sequence[int]) -> Floats:
        for column in columns:
            if column in self.column_errors:
                raise make_table_error(self.column_errors[column])
        return super().take(rows, columns)


def convert_table(
    table: pa.Table,
    name: str,
    content: memoryview | None = None,
    decimal_mark: str = ".",
    invalid_values: Mapping[int, InvalidValues] | None = None,
) -> Sample:
    """Convert `table` to a sample, skipping index columns and nested columns.

    Args:
        table: One row per event. A string column is also a channel if at least half of its values are numbers.
        name: The sample's name.
        content: The bytes that `table` was read from, if any.
        decimal_mark: The decimal mark of the numbers in string columns.
        invalid_values: By column index, the fields that the caller replaced with NaN.
    """
    check_size(table.num_rows, table.num_columns, may_be_genes=True)
    channels: list[Channel] = []
    columns: list[NDArray[Any]] = []
    column_errors: dict[int, str] = {}
    text_columns: dict[str, Callable[[], Strings]] = {}
    non_channel_headers = []
    for index, (header, column) in enumerate(zip(map(str.strip, table.column_names), table.columns, strict=True)):
        if is_index_header(header) or pa.types.is_nested(column.type):
            continue
        invalid = (invalid_values or {}).get(index)
        if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
            values = column.to_numpy()
        elif pa.types.is_decimal(column.type) or pa.types.is_null(column.type):
            values = column.cast(pa.float64()).to_numpy()
        else:
            text_columns[header] = partial(decode_strings, column)
            if not _is_mostly_numeric(column):
                non_channel_headers.append(header)
                continue
            values, invalid = parse_numbers(column, decimal_mark)
        if invalid is not None:
            column_errors[len(channels)] = f"the column {header} has {invalid.describe_first(decimal_mark)}"
        channels.append(Channel.from_header(header))
        columns.append(values)
    if table.num_rows and not channels:
        raise make_table_error("the table has no named numeric column")
    notes = [f"Text columns, which are not channels: {', '.join(non_channel_headers)}."] if non_channel_headers else []
    events = TableEvents(columns, column_errors)
    return Sample(name, channels, events, notes=notes, content=content, text_columns=text_columns)


def _factorise_column(column: pa.ChunkedArray) -> tuple[pa.Array, NDArray[np.int64]]:
    """Return the distinct values as stripped strings, and each row's index in them. Null maps to `""`."""
    import pyarrow.compute as pc  # It is slow to import, and numeric tables do not need it.

    if pa.types.is_dictionary(column.type):
        encoded = column.combine_chunks()
    else:
        encoded = column.cast(pa.large_binary() if _is_binary_type(column.type) else pa.large_string())
        encoded = encoded.combine_chunks().dictionary_encode()
    values = encoded.dictionary
    try:
        values = values.cast(pa.large_string())
    except pa.ArrowInvalid:
        values = pa.array([value and value.decode(errors="replace") for value in values.to_pylist()], pa.large_string())
    values = pa.concat_arrays([pc.utf8_trim_whitespace(values).fill_null(""), pa.array([""], pa.large_string())])
    return values, encoded.indices.cast(pa.int64()).fill_null(len(values) - 1).to_numpy()


def _is_binary_type(data_type: pa.DataType) -> bool:
    return data_type in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(data_type)


def _match_pattern(values: pa.Array, pattern: str) -> NDArray[np.bool_]:
    import pyarrow.compute as pc

    return np.asarray(pc.match_substring_regex(values, pattern))


def _is_missing(values: pa.Array) -> NDArray[np.bool_]:
    return _match_pattern(values, f"(?i)^(?:{'|'.join(MISSING_VALUES)})$")


def decode_strings(column: pa.ChunkedArray) -> Strings:
    """Return the values as strings, with their whitespace normalised."""
    values, codes = _factorise_column(column)
    strings: Strings = np.array([" ".join(value.split()) for value in values.to_pylist()], object)[codes]
    return strings


def _is_mostly_numeric(column: pa.ChunkedArray) -> bool:
    for probe in (column.slice(0, PROBE_ROW_COUNT), column):
        values, codes = _factorise_column(probe)
        if present_count := (~_is_missing(values))[codes].sum():
            return bool(2 * _match_pattern(values, f"^{LOCALISED_NUMBER_PATTERN}$")[codes].sum() >= present_count)
    return True  # An empty column is a channel whose values are missing.


def _remove_thousands_separators(values: pa.Array, decimal_mark: str) -> pa.Array:
    """Remove grouping. `.` or `,` counts as grouping only if some value has both marks, as in `1,234.5`."""
    import pyarrow.compute as pc

    other_mark = "." if decimal_mark == "," else ","
    has_both_marks = _match_pattern(values, f"[{other_mark}][0-9]{{3}}[{decimal_mark}]").any()
    separators = f"[ '\u00a0\u202f{other_mark if has_both_marks else ''}]"
    pattern = f"^[-+]?[1-9][0-9]{{0,2}}(?:{separators}[0-9]{{3}})+(?:[{decimal_mark}][0-9]*)?$"
    return pc.if_else(_match_pattern(values, pattern), pc.replace_substring_regex(values, separators, ""), values)


def parse_numbers(column: pa.ChunkedArray, decimal_mark: str) -> tuple[NDArray[Any], InvalidValues | None]:
    """Return the values as float64 (NaN if missing or invalid), and the invalid values if there are any."""
    import pyarrow.compute as pc

    original_values, codes = _factorise_column(column)
    values = _remove_thousands_separators(pc.replace_substring(original_values, "\u2212", "-"), decimal_mark)
    if decimal_mark == ",":  # A remaining period may be a thousands separator, so it is made invalid.
        values = pc.replace_substring(pc.replace_substring(values, ".", "?"), ",", ".")
    is_number = _match_pattern(values, _FLOAT_PATTERN)
    numbers = pc.if_else(is_number, values, "nan").cast(pa.float64()).to_numpy()[codes]
    invalid_rows = np.flatnonzero(~(is_number | _is_missing(values))[codes])
    if len(invalid_rows) == 0:
        return numbers, None
    text = original_values[codes[invalid_rows[0]]].as_py()[:40]
    return numbers, InvalidValues(int(invalid_rows[0]), text, len(invalid_rows))
