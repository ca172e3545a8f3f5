import contextlib
import gzip
import io
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from cytoserve.data import limits
from cytoserve.data.io import delimited
from cytoserve.data.io.arrow import END_OF_STREAM
from cytoserve.data.io.reading import read_sample
from cytoserve.data.memory import use_reservation_handler
from cytoserve.data.sample import Channel
from cytoserve.errors import InputError, LimitError
from tests.support.fcs_files import read_values

CANONICAL_CSV = "CD3,CD4\n1.5,20\n-3,4000.25\n"
VALUES = [[1.5, 20], [-3, 4000.25]]


def write_arrow(frame, make_writer=pa.ipc.new_stream, compression="zstd"):
    table = pa.table(frame)
    sink = io.BytesIO()
    with make_writer(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table)
    return sink.getvalue()


def write_parquet(frame):
    sink = io.BytesIO()
    pq.write_table(pa.table(frame), sink, compression="zstd")
    return sink.getvalue()


COMPRESSED_WRITERS = {
    "parquet": write_parquet,
    "stream": write_arrow,
    "file": lambda frame: write_arrow(frame, pa.ipc.new_file),
    "gzip": lambda frame: gzip.compress(pd.DataFrame(frame).to_csv(index=False).encode(), mtime=0),
}
WRITERS = COMPRESSED_WRITERS | {
    "csv": lambda frame: frame.to_csv().encode(),
    "european": lambda frame: frame.to_csv(sep=";", decimal=",", index=False).encode("utf-8-sig"),
    "frame": lambda frame: frame,
}


@pytest.mark.parametrize("file_format", WRITERS)
@given(arrays(np.float32, st.tuples(st.integers(1, 9), st.just(2)), elements=st.floats(-1e6, 1e6, width=32)))
def test_write_and_read_round_trip(file_format, events):
    frame = pd.DataFrame(events, columns=["Comp-FITC-A :: CD3", "CD4"], index=np.arange(len(events)) ** 2)
    sample = read_sample(WRITERS[file_format](frame.assign(cell_type="T\u00a0cell; naive, CD4")))
    assert sample.channels == [Channel("Comp-FITC-A", "CD3"), Channel("CD4")]
    np.testing.assert_array_equal(read_values(sample), events)
    assert sample.text_columns["cell_type"]().tolist() == ["T cell; naive, CD4"] * len(events)


@pytest.mark.parametrize(
    "text",
    [
        *(CANONICAL_CSV.replace(",", separator) for separator in ("\t", ";", "|", " ", ", ")),
        *(
            CANONICAL_CSV.replace("\n", line_terminator)
            for line_terminator in ("\r\n", "\r", "\n\n", ",\n", "\n,\n", "\n  \n")
        ),
        *(
            title + CANONICAL_CSV
            for title in ("\ufeff", "Tube 1\n\n", "Exported,today\n", "sep=,\n", "Events,2\n,\n", "Tube 1\n\ufeff")
        ),
        'CD3,CD4\n1.5,20\n-3,"4,000.25"\n',
        *(f"CD3;CD4\n1,5;20\n-3;4{thousands_separator}000,25\n" for thousands_separator in ".\u00a0"),
        'CD3,CD4\n"1,5",20\n-3,"4000,25"\n',
        '"CD3","CD4"\n"1",1.5,20\n"2",-3,4000.25\n',
        "CD3\tCD4\nAAC-1\t1,5\t20\nAAG-1\t\u22123\t4000,25\n",
        "CD3,CD4\n1.5,20,\n-3,4000.25,",
        "Unnamed: 0,CD3,CD4\n0,1.5,20\n1,-3,4000.25\n",
    ],
)
def test_csv_dialects_produce_canonical_values(text):
    sample = read_sample(text.encode())
    assert (sample.channels, read_values(sample).tolist()) == ([Channel("CD3"), Channel("CD4")], VALUES)


def test_rows_with_missing_values_are_retained():
    assert np.isnan(read_values(read_sample(f"{CANONICAL_CSV}NA,NA\n,1\n".encode()))).sum(axis=1).tolist() == [
        0,
        0,
        2,
        1,
    ]


@pytest.mark.parametrize("source", [b"CD3,CD3\n1,2\n", pd.DataFrame([[1, 2]], columns=["CD3", "CD3"])])
def test_duplicate_header_produces_two_channels(source):
    assert read_sample(source).channels == [Channel("CD3")] * 2


@pytest.mark.parametrize("invalid_text", ["high", "1,234"])
@pytest.mark.parametrize("row", [0, 1500])
@pytest.mark.parametrize("file_format", ["csv", "frame"])
def test_invalid_value_raises_only_when_its_column_is_read(file_format, row, invalid_text):
    frame = pd.DataFrame({"CD3": [1.5] * 2000, "CD4": [invalid_text if index == row else 2.5 for index in range(2000)]})
    sample = read_sample(WRITERS[file_format](frame))
    assert sample.read_channel(0).tolist() == [1.5] * 2000
    with pytest.raises(InputError, match=f"CD4 has '{invalid_text}' for event {row + 1:,}"):
        sample.read_channel(1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"CD3,CD4\n", "empty"),
        (b"1,2\n3,4\n", "first row contains numbers"),
        (f"{CANONICAL_CSV}7\n".encode(), "row 3 .* 1 fields"),
        (CANONICAL_CSV.encode("utf-16"), "UTF-8"),
        (2 * write_arrow({"CD3": [1.0]}), "several Arrow streams"),
    ],
)
def test_malformed_table_error_names_cause(content, message):
    with pytest.raises(InputError, match=message):
        read_sample(content)


@pytest.mark.parametrize("file_format", COMPRESSED_WRITERS)
@pytest.mark.parametrize("table", [{"CD3": np.zeros(500_000)}, {"CD3": [1.0], "note": ["x" * 4_000_000]}])
def test_excessive_compression_is_rejected_before_decompression(file_format, table, monkeypatch):
    content = COMPRESSED_WRITERS[file_format](table)
    monkeypatch.setattr(limits, "SMALL_TABLE_BYTES", 1 << 20)
    default_pool = pa.default_memory_pool()
    pool = pa.proxy_memory_pool(default_pool)
    pa.set_memory_pool(pool)
    try:
        with pytest.raises(LimitError, match="decompresses"):
            read_sample(content)
    finally:
        pa.set_memory_pool(default_pool)
    assert pool.max_memory() < 1 << 20


@pytest.mark.parametrize("file_format", WRITERS)
@pytest.mark.parametrize("shape", [(11, 1), (1, 11)])
def test_event_and_channel_limits_are_enforced(file_format, shape, monkeypatch):
    for limit in ("MAX_EVENTS", "MAX_CHANNELS", "MAX_GENES"):
        monkeypatch.setattr(limits, limit, 10)
    with pytest.raises(LimitError):
        read_sample(WRITERS[file_format](pd.DataFrame(np.ones(shape)).add_prefix("CD")))


@pytest.mark.parametrize("file_format", COMPRESSED_WRITERS)
def test_truncated_file_is_rejected(file_format):
    content = COMPRESSED_WRITERS[file_format]({"CD3": [1.5, -3], "type": ["T", "B"]})
    for size in range(len(content)):
        if file_format == "stream" and size == len(content) - len(END_OF_STREAM):
            continue
        with pytest.raises(InputError):
            read_sample(content[:size])


@pytest.mark.parametrize("file_format", [*COMPRESSED_WRITERS, "csv"])
@given(st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 255)), max_size=3))
def test_corrupt_file_raises_error_or_complete_matrix(file_format, changes):
    content = bytearray(WRITERS[file_format](pd.DataFrame(VALUES, columns=["CD3", "CD4"]).assign(type="T")))
    for index, byte in changes:
        content[index % len(content)] = byte
    with contextlib.suppress(InputError):
        sample = read_sample(content)
        assert read_values(sample).shape == (len(sample), len(sample.channels))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_arrow_batches_are_not_copied(dtype):
    values = np.random.default_rng(0).normal(size=(3, 5003)).astype(dtype)
    table = pa.table(dict(zip("abc", values, strict=True)))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=1501)
    events = read_sample(content := sink.getvalue().to_pybytes()).events
    assert np.shares_memory(events.batches[1].matrix, np.frombuffer(content, np.uint8))
    for rows in (slice(None), slice(1501, 3002), slice(1500, 9000), slice(9, 9), np.array([5002, 0, 1501, 1500])):
        for columns in ([0, 1, 2], [2, 0]):
            np.testing.assert_array_equal(events.take(rows, columns), values[columns][:, rows].astype(np.float32))


def test_arrow_stream_without_end_marker_is_read_with_note():
    sample = read_sample(write_arrow({"CD3": [1.5, -3]}).removesuffix(END_OF_STREAM))
    assert read_values(sample).tolist() == [[1.5], [-3]]
    assert "end-of-stream" in sample.notes[0]


def test_headers_that_are_not_utf8_stay_distinct():
    sample = read_sample("IFN\u00e3,IFN\u00e4\n1,2\n".encode("latin-1"))
    assert sample.channels == [Channel("IFN\u00e3"), Channel("IFN\u00e4")]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 4000)
    monkeypatch.setattr(delimited, "STRING_BLOCK_BYTES", 900)
    monkeypatch.setattr(delimited, "CHUNK_BYTES", 101)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("line_terminator", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("note", ["T", "two\nlines"])
def test_blocks_produce_the_values_of_the_entire_text(line_terminator, note):
    frame = pd.DataFrame({"CD3": np.arange(3000) / 4, "CD4": np.arange(3000.0), "note": note, "late": None})
    frame.loc[[700, 2999], "CD4"] = np.nan
    frame.loc[2000:, "late"] = "text"
    frame.loc[2500, "note"] = "B"
    sample = read_sample(frame.to_csv(index=False, na_rep="NA", lineterminator=line_terminator).encode())
    np.testing.assert_array_equal(read_values(sample), frame[["CD3", "CD4"]])
    assert sample.text_columns["note"]().tolist() == frame["note"].str.replace("\n", " ").tolist()
    assert sample.text_columns["late"]()[2000:].tolist() == ["text"] * 1000


@pytest.mark.usefixtures("small_blocks")
def test_errors_in_later_blocks_produce_the_row_in_the_file():
    head = "CD3,CD4\n" + "1.5,2.5\n" * 2000
    sample = read_sample(f"{head}1,high\n".encode())
    with pytest.raises(InputError, match="'high' for event 2,001"):
        sample.read_channel(1)
    assert sample.text_columns["CD4"]()[-2:].tolist() == ["2.5", "high"]
    with pytest.raises(InputError, match="row 2,001 "):
        read_sample(f"{head}7\n".encode())


@pytest.mark.parametrize("field", ["12345.67", "0"])
def test_reservation_covers_peak_memory_with_late_missing_value(field, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1 << 18)
    monkeypatch.setattr(delimited, "STRING_BLOCK_BYTES", 1 << 15)
    row_count = 200_000
    header = ",".join(f"CD{number}" for number in range(8))
    content = (f"{header}\n" + (",".join([field] * 8) + "\n") * row_count + ",".join(["NA"] * 8)).encode()
    read_sample(b"CD3,CD4\n1,2\n3,NA\n")  # Imports the modules that parsing strings needs.
    reservations = []
    tracemalloc.start()
    try:
        with use_reservation_handler(reservations.append):
            sample = read_sample(content)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(sample) == row_count + 1
    assert 4 * 8 * row_count < peak_bytes <= sum(reservations) < 4 * 8 * row_count + (2 << 20)
