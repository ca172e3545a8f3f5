"""Reads a sample from a CSV or TSV file, optionally compressed with gzip.

The text is parsed in blocks into one float32 matrix, so the working memory does not grow with the file.
"""

import gzip
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.csv

from cytoserve.data.arrays import Floats
from cytoserve.data.io.delimited_layout import Layout, detect_layout
from cytoserve.data.io.table_columns import (
    InvalidValues,
    convert_table,
    decode_strings,
    is_index_header,
    make_table_error,
    parse_numbers,
)
from cytoserve.data.limits import check_decompressed_size, check_size
from cytoserve.data.memory import reserve_memory
from cytoserve.data.sample import Sample, Strings

CHUNK_BYTES = 1 << 18
BLOCK_BYTES = 8 << 20
STRING_BLOCK_BYTES = 1 << 20
"""The size of the pieces of a block that has a field such as `NA`, which are parsed as strings."""
WORKING_BYTES_PER_TEXT_BYTE = 5
"""The parser's copy of a block, its field offsets and its converted values."""
MAX_QUOTED_LINES = 1000
_LINE_END = re.compile(rb"\r\n?|\n")


def read_delimited(content: memoryview, name: str) -> Sample:
    """Read UTF-8 text that has a header of channel names and one row per event."""
    layout, body_offset = detect_layout(content)
    body = content[body_offset:]
    check_decompressed_size(len(body), len(body))
    parser = _BodyParser(body, layout, [*layout.numeric_columns, *layout.blank_columns])
    columns = parser.parse_columns()
    # A column that has text beyond the lines that `layout` saw is parsed again as text, but only if that is needed.
    invalid_columns = {}
    for index, invalid in parser.invalid_values.items():
        number_count = len(columns[index]) - np.count_nonzero(np.isnan(columns[index].to_numpy()))
        if invalid.count > number_count:
            columns[index] = _parse_text_column(body, layout, index)
        else:
            invalid_columns[index] = invalid
    table = pa.table(list(columns.values()), names=[layout.headers[index] for index in columns])
    invalid_values = {list(columns).index(index): invalid for index, invalid in invalid_columns.items()}
    sample = convert_table(table, name, content, layout.decimal_mark, invalid_values)
    readers = {layout.headers[index].strip(): partial(_read_strings, body, layout, index) for index in invalid_columns}
    return replace(sample, text_columns={**sample.text_columns, **readers})


def read_gzipped(content: memoryview, name: str) -> Sample:
    """Read gzip-compressed delimited text. The sample's `content` is the compressed bytes."""
    try:
        # The size in the gzip trailer is untrusted, so a first pass measures the size and discards the data.
        with gzip.open(pa.BufferReader(pa.py_buffer(content))) as file:
            while chunk := file.read(CHUNK_BYTES):
                check_decompressed_size(file.tell(), len(content))
                reserve_memory(len(chunk))
            decompressed = memoryview(bytearray(file.tell()))
            file.seek(0)
            for start in range(0, len(decompressed), CHUNK_BYTES):
                file.readinto(decompressed[start : start + CHUNK_BYTES])
    except (OSError, EOFError, zlib.error) as error:
        raise make_table_error(f"the file cannot be decompressed ({error})") from None
    return replace(read_delimited(decompressed, name), content=content)


class _BodyParser:
    """Parses the rows below the header.

    Args:
        body: The text of the rows.
        layout: Their structure.
        float_columns: The columns to convert to float32.
        kept_columns: The columns to return. The default is all except row names.

    Attributes:
        invalid_values: The fields that are not numbers, by index in `layout.headers` of a column of `float_columns`.
    """

    def __init__(
        self, body: memoryview, layout: Layout, float_columns: Sequence[int], kept_columns: Sequence[int] = ()
    ) -> None:
        self._body = body
        self._layout = layout
        self._float_columns = set(float_columns)
        self._kept_columns = kept_columns or [
            index for index, header in enumerate(layout.headers) if not is_index_header(header.strip())
        ]
        self._row_count = 0
        self.invalid_values: dict[int, InvalidValues] = {}

    def parse_columns(self) -> dict[int, pa.Array | pa.ChunkedArray]:
        """Return the kept columns by index: float32, or else dictionary-encoded bytes."""
        # Each field takes at least one byte, which bounds the rows of a file of mostly empty lines.
        max_rows = min(_count_lines(self._body), len(self._body) // len(self._layout.headers) + 1)
        check_size(max_rows, 0)
        float_indices = [index for index in self._kept_columns if index in self._float_columns]
        working_bytes = WORKING_BYTES_PER_TEXT_BYTE * min(len(self._body), BLOCK_BYTES)
        reserve_memory(np.float32().nbytes * len(float_indices) * max_rows + working_bytes)
        floats = dict(zip(float_indices, np.empty((len(float_indices), max_rows), np.float32), strict=True))
        text_chunks: dict[int, list[pa.Array]] = {index: [] for index in self._kept_columns if index not in floats}
        for table in self._parse_blocks():
            rows = slice(self._row_count, self._row_count + len(table))
            for index, values in floats.items():
                self._convert_numbers(index, table.column(index), values[rows])
            encoded_columns = [table.column(index).combine_chunks().dictionary_encode() for index in text_chunks]
            reserve_memory(sum(column.nbytes for column in encoded_columns))
            for chunks, column in zip(text_chunks.values(), encoded_columns, strict=True):
                chunks.append(column)
            self._row_count = rows.stop
        text_type = pa.dictionary(pa.int32(), pa.binary())
        return {
            index: pa.array(floats[index][: self._row_count])
            if index in floats
            else pa.chunked_array(text_chunks[index], text_type)
            for index in self._kept_columns
        }

    def _parse_blocks(self) -> Iterator[pa.Table]:
        options = pyarrow.csv.ParseOptions(delimiter=self._layout.separator)
        for block in _split_blocks(self._body, BLOCK_BYTES):
            tables: Iterable[pa.Table]
            try:
                tables = [self._parse_text(block, options, as_strings=False)]
            except pa.ArrowInvalid:
                tables = map(self._parse_as_strings, _split_blocks(block, STRING_BLOCK_BYTES))
            yield from filter(len, map(_drop_empty_rows, tables))

    def _parse_text(self, text: memoryview, options: pyarrow.csv.ParseOptions, *, as_strings: bool) -> pa.Table:
        column_types = {
            str(index): pa.float32() if index in self._float_columns and not as_strings else pa.binary()
            for index in range(len(self._layout.headers))
        }
        return pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(text)),
            pyarrow.csv.ReadOptions(column_names=list(column_types), use_threads=not as_strings),
            options,
            pyarrow.csv.ConvertOptions(
                column_types=column_types,
                null_values=[""],
                strings_can_be_null=True,
                decimal_point=self._layout.decimal_mark,
            ),
        )

    def _parse_as_strings(self, text: memoryview) -> pa.Table:
        """Parse every column as strings. This is slower, but tells missing from invalid values, and locates rows."""
        invalid_rows = []

        def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
            if not row.text.strip(self._layout.separator + " \t\x1a"):
                return "skip"
            invalid_rows.append(row)
            return "error"

        options = pyarrow.csv.ParseOptions(
            delimiter=self._layout.separator, newlines_in_values=True, invalid_row_handler=handle_invalid_row
        )
        try:
            return self._parse_text(memoryview(str(text, "utf-8", "replace").encode()), options, as_strings=True)
        except pa.ArrowInvalid as error:
            if not invalid_rows:
                raise make_table_error(f"the text cannot be split into rows ({str(error)[:200]})") from None
            row = invalid_rows[0]
            raise make_table_error(
                f"row {self._row_count + row.number:,} below the header ({row.text[:40]!r}) has {row.actual_columns} "
                f"fields, but the other rows have {row.expected_columns}"
            ) from None

    def _convert_numbers(self, index: int, column: pa.ChunkedArray, out: Floats) -> None:
        if column.type != pa.float32() and self._layout.decimal_mark == ".":
            with suppress(pa.ArrowInvalid):
                column = column.cast(pa.float32())
        if column.type == pa.float32():
            np.concatenate([chunk.to_numpy(zero_copy_only=False) for chunk in column.chunks], out=out)
            return
        with np.errstate(over="ignore"):
            out[:], invalid = parse_numbers(column, self._layout.decimal_mark)
        if invalid is not None:
            first = self.invalid_values.get(index, replace(invalid, row=self._row_count + invalid.row, count=0))
            self.invalid_values[index] = replace(first, count=first.count + invalid.count)


def _parse_text_column(body: memoryview, layout: Layout, index: int) -> pa.ChunkedArray:
    float_columns = [column for column in layout.numeric_columns if column != index]
    return _BodyParser(body, layout, float_columns, kept_columns=[index]).parse_columns()[index]


def _read_strings(body: memoryview, layout: Layout, index: int) -> Strings:
    return decode_strings(_parse_text_column(body, layout, index))


def _count_lines(text: memoryview) -> int:
    """Return the number of lines, which can end with LF, CR LF or CR."""
    byte_values = np.frombuffer(text, np.uint8)
    line_count = int(bytes(text[-1:]) != b"\n")
    for start in range(0, len(byte_values), CHUNK_BYTES):
        chunk = byte_values[start : start + CHUNK_BYTES + 1]
        is_line_feed = chunk == ord("\n")
        line_count += int(np.count_nonzero(is_line_feed[:CHUNK_BYTES]))
        if (is_carriage_return := chunk[:-1] == ord("\r")).any():
            line_count += int(np.count_nonzero(is_carriage_return > is_line_feed[1:]))
    return line_count


def _split_blocks(text: memoryview, block_bytes: int) -> Iterator[memoryview]:
    """Yield `text` in blocks of whole rows, each of at least `block_bytes` except the last."""
    while len(text) > block_bytes:
        line_ends = (match.end() for match in islice(_LINE_END.finditer(text, block_bytes), MAX_QUOTED_LINES))
        end = first_end = next(line_ends, len(text))
        # A line ending after an odd number of quotation marks is inside a field, unless the marks are unbalanced.
        has_recent_quote = _count_quotes(text[max(end - CHUNK_BYTES, 0) : end]) > 0
        quote_count = _count_quotes(text[:end]) if has_recent_quote else 0
        while quote_count % 2 and (next_end := next(line_ends, None)):
            quote_count += _count_quotes(text[end:next_end])
            end = next_end
        end = first_end if quote_count % 2 else end
        yield text[:end]
        text = text[end:]
    if len(text):
        yield text


def _count_quotes(text: memoryview) -> int:
    byte_values = np.frombuffer(text, np.uint8)
    chunks = (byte_values[start : start + CHUNK_BYTES] for start in range(0, len(text), CHUNK_BYTES))
    return sum(int(np.count_nonzero(chunk == ord('"'))) for chunk in chunks)


def _drop_empty_rows(table: pa.Table) -> pa.Table:
    """Drop rows in which every value is null. Spreadsheets write an empty row as a line of separators."""
    if not all(column.null_count for column in table.columns):
        return table
    return table.filter(np.logical_or.reduce([column.is_valid().to_numpy() for column in table.columns]))
