"""Reads Arrow IPC data, Parquet files and in-memory tables."""

import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from cytoserve.data.arrays import Floats, Integers
from cytoserve.data.channel_names import make_name_key
from cytoserve.data.events import RowEvents, Rows
from cytoserve.data.io.arrow_sizes import FILE_MAGIC, read_declared_sizes
from cytoserve.data.io.table_columns import convert_table, decode_strings, make_table_error
from cytoserve.data.limits import check_decompressed_size, check_size
from cytoserve.data.memory import reserve_memory
from cytoserve.data.sample import FILE_COLUMN_KEYS, SAMPLE_COLUMN_KEYS, Sample, Strings
from cytoserve.errors import InputError

END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
BYTES_PER_VALUE = 8
MIN_MEAN_BATCH_ROWS = 1000
"""Smaller record batches are copied into contiguous columns instead of being read in place."""


@dataclass(frozen=True)
class BatchEvents:
    """Events in consecutive record batches.

    Attributes:
        batches: A zero-copy view of each batch.
        offsets: The first row of each batch, followed by the total row count.
    """

    batches: Sequence[RowEvents]
    offsets: Integers

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def get_optimal_columns(self, required_columns: Sequence[int]) -> list[int]:
        return self.batches[0].get_optimal_columns(required_columns)

    def take(self, rows: Rows, columns: Sequence[int]) -> Floats:
        if isinstance(rows, slice):
            return self._take_slice(rows, columns)
        values = np.empty((len(columns), len(rows)), np.float32)
        batch_indices = self.offsets.searchsorted(rows, "right") - 1
        for index in np.unique(batch_indices).tolist():
            is_in_batch = batch_indices == index
            values[:, is_in_batch] = self.batches[index].take(rows[is_in_batch] - self.offsets[index], columns)
        return values

    def _take_slice(self, rows: slice, columns: Sequence[int]) -> Floats:
        start, stop, step = rows.indices(len(self))
        if step != 1 or start >= stop:
            return self.take(np.arange(start, stop, step), columns)
        first_batch, last_batch = self.offsets.searchsorted([start, stop - 1], "right") - 1
        blocks = []
        for index in range(first_batch, last_batch + 1):
            offset = self.offsets[index]
            blocks.append(self.batches[index].take(slice(max(start - offset, 0), stop - offset), columns))
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1)


def read_arrow(content: memoryview, name: str) -> Sample:
    """Read an Arrow IPC file or stream. Uncompressed float columns of one type are not copied."""
    is_file = content[:6] == FILE_MAGIC
    notes = []
    if not is_file and content[-8:] != END_OF_STREAM:  # The format makes the marker optional.
        notes.append("The Arrow stream has no end-of-stream marker. Check the event count, in case it is incomplete.")
    source = pa.BufferReader(pa.py_buffer(content))
    with _convert_read_errors("the Arrow data cannot be read"):
        reader = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(source)
        column_count = len(reader.schema)
        event_count = decompressed_bytes = 0
        for row_count, byte_count in read_declared_sizes(content):
            event_count += row_count
            decompressed_bytes += byte_count
            check_size(event_count, column_count, may_be_genes=True)
            check_decompressed_size(max(decompressed_bytes, event_count * column_count * BYTES_PER_VALUE), len(content))
        if decompressed_bytes > len(content):
            reserve_memory(decompressed_bytes)
        table = reader.read_all()
        table.validate(full=True)
        if not is_file and content[source.tell() : source.tell() + 4] == END_OF_STREAM[:4]:
            raise InputError("several_samples", "the data has several Arrow streams. Write one file per sample.")
        if events := _make_zero_copy_events(table, content):
            one_row_sample = convert_table(table.slice(0, 1), name, content)
            if len(one_row_sample.channels) == column_count:
                return replace(one_row_sample, events=events, notes=notes)
        reserve_memory(event_count * column_count * BYTES_PER_VALUE)
        sample = convert_table(table, name, content)
        return replace(sample, notes=[*sample.notes, *notes])


def read_parquet(content: memoryview, name: str) -> Sample:
    """Read the non-repeated columns of a Parquet file, after checking the sizes in its metadata."""
    import pyarrow.parquet as pq

    with _convert_read_errors("the Parquet file cannot be read"):
        metadata = pq.read_metadata(pa.py_buffer(content))
        row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        check_size(max(metadata.num_rows, sum(group.num_rows for group in row_groups)), metadata.num_columns)
        columns = {index: column for index, column in enumerate(metadata.schema) if column.max_repetition_level == 0}
        decompressed_bytes = 0
        for group in row_groups:
            for index, column in columns.items():
                chunk = group.column(index)
                decoded_bytes = chunk.num_values * max(BYTES_PER_VALUE, column.length)
                decompressed_bytes += max(chunk.total_uncompressed_size, decoded_bytes, 0)
        check_decompressed_size(decompressed_bytes, len(content))
        reserve_memory(decompressed_bytes)
        # Dictionary encoding stores a long string once, however many rows have it.
        string_columns = [column.path for column in columns.values() if column.physical_type == "BYTE_ARRAY"]
        file = pq.ParquetFile(
            pa.py_buffer(content), metadata=metadata, read_dictionary=string_columns, page_checksum_verification=True
        )
        table = file.reader.read_all(column_indices=list(columns))
        table.validate(full=True)
        if table.num_rows != metadata.num_rows:
            raise make_table_error(f"the Parquet file declares {metadata.num_rows} events but has {table.num_rows}")
        return convert_table(table, name, content)


def read_frame(frame: Any, name: str) -> Sample:
    """Read a pandas DataFrame, or any object that `pyarrow.table` accepts."""
    with _convert_read_errors("the source is not a path, a file's bytes, an AnnData or a table with named columns"):
        pandas = sys.modules.get("pandas")
        if pandas is None or not isinstance(frame, pandas.DataFrame):
            return convert_table(pa.table(frame), name)
        check_size(len(frame), len(frame.columns), may_be_genes=True)
        # Convert each column separately, because Arrow rejects duplicate headers, sparse columns and mixed types.
        arrays = []
        for _, column in frame.items():
            dense_column = column.sparse.to_dense() if hasattr(column, "sparse") else column
            arrays.append(pa.array(dense_column.astype("string") if dense_column.dtype == object else dense_column))
        sample = convert_table(pa.table(arrays, names=list(map(str, frame.columns))), name)
        # `set_index` and `concat` put sample ids in the index, where `check_single_sample` must also find them.
        id_levels = {
            str(level_name): partial(_decode_index_level, frame.index, level)
            for level, level_name in enumerate(frame.index.names)
            if make_name_key(str(level_name)) in SAMPLE_COLUMN_KEYS | FILE_COLUMN_KEYS
        }
        return replace(sample, text_columns={**id_levels, **sample.text_columns})


def _decode_index_level(index: Any, level: int) -> Strings:
    return decode_strings(
        pa.chunked_array([pa.array(index.get_level_values(level).astype("string").to_numpy(na_value=""))])
    )


def _make_zero_copy_events(table: pa.Table, content: memoryview) -> BatchEvents | None:
    """Return a view of `content`, if each batch has evenly spaced float columns of one type with no nulls in it."""
    column_types = set(table.schema.types)
    batches = [batch for batch in table.to_batches() if len(batch)]
    if column_types not in ({pa.float32()}, {pa.float64()}) or not 0 < MIN_MEAN_BATCH_ROWS * len(batches) <= len(table):
        return None
    item_size = column_types.pop().byte_width
    base_address = pa.py_buffer(content).address
    views = []
    for batch in batches:
        columns = batch.columns
        starts = [column.buffers()[1].address + item_size * column.offset - base_address for column in columns]
        strides = {next_start - start for start, next_start in pairwise(starts)} or {0}
        is_in_content = min(starts) >= 0 and max(starts) + item_size * len(batch) <= len(content)
        if len(strides) > 1 or not is_in_content or any(column.null_count for column in columns):
            return None
        matrix = np.ndarray(batch.shape, f"f{item_size}", content, offset=starts[0], strides=(item_size, strides.pop()))
        views.append(RowEvents(matrix))
    return BatchEvents(views, np.cumsum([0, *map(len, views)]))


@contextmanager
def _convert_read_errors(cause: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, EOFError, TypeError, ValueError, OverflowError, struct.error) as error:
        raise make_table_error(f"{cause} ({str(error).strip()[:200]})") from None
