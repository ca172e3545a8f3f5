"""Read time of each file format, compared with its standard library. Both sides decode every value.

    python -m benchmarks.readers [--events 1000000] [--rounds 5]

cytoserve decodes block by block, as in prediction, and each block is summed to force the read. An Arrow file of one
batch needs no decoding, so the sum dominates its time, and both sides sum entire channels.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import anndata
import flowio
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import scipy.sparse

from benchmarks.measuring import measure_median_seconds, print_header, print_machine, print_row
from cytoserve.data.io.fcs.writer import write_fcs
from cytoserve.data.io.reading import read_sample
from cytoserve.data.sample import Channel

CHANNEL_COUNT = 16
GENE_COUNT = 5000
VALUES_PER_BLOCK = 320_000

ReaderComparison = tuple[str, str, Callable[[], float], Callable[[], float]]


def sum_by_block(path: Path) -> float:
    sample = read_sample(path)
    columns = range(len(sample.channels))
    rows_per_block = VALUES_PER_BLOCK // len(sample.channels)
    return sum(
        float(sample.events.take(slice(first_row, first_row + rows_per_block), columns).sum())
        for first_row in range(0, len(sample), rows_per_block)
    )


def sum_by_channel(path: Path) -> float:
    return sum(float(values.sum()) for values in read_sample(path).events.take(slice(None), range(CHANNEL_COUNT)))


def generate_fcs_comparisons(directory: Path, events: np.ndarray) -> Iterator[ReaderComparison]:
    channels = [Channel(f"FL{number}") for number in range(CHANNEL_COUNT)]
    float_file = write_fcs(events, channels)
    # The same header with integer data, to which the reader must apply the bit mask of $PnR.
    integer_file = float_file[: -events.nbytes].replace(b"$DATATYPE/F", b"$DATATYPE/I") + events.astype("<u4").tobytes()
    for name, content in {"FCS, floats": float_file, "FCS, integers": integer_file}.items():
        (path := directory / name).write_bytes(content)
        yield (
            name,
            "`FlowData.as_array`",
            lambda path=path: flowio.FlowData(path).as_array().sum(),
            partial(sum_by_block, path),
        )


def generate_table_comparisons(directory: Path, events: np.ndarray) -> Iterator[ReaderComparison]:
    table = pa.table({f"CD{number}": column for number, column in enumerate(events.T)})

    def write_arrow(table: pa.Table, path: Path, batch_size: int | None = None) -> None:
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=batch_size)

    def read_arrow(path: Path) -> pa.Table:
        return pa.ipc.open_file(pa.memory_map(str(path))).read_all()

    def sum_table(table: pa.Table) -> float:
        return sum(float(chunk.to_numpy().sum()) for column in table.columns for chunk in column.chunks)

    convert_options = pyarrow.csv.ConvertOptions(column_types=table.schema)
    formats = {
        "CSV": (
            pyarrow.csv.write_csv,
            lambda path: pyarrow.csv.read_csv(path, convert_options=convert_options),
            sum_by_block,
        ),
        "Parquet": (pq.write_table, pq.read_table, sum_by_block),
        "Arrow, one batch": (write_arrow, read_arrow, sum_by_channel),
        "Arrow, batches of 65,536": (partial(write_arrow, batch_size=65_536), read_arrow, sum_by_block),
    }
    for name, (write_file, read_file, read_with_cytoserve) in formats.items():
        write_file(table, path := directory / name)
        yield (
            name,
            "pyarrow",
            lambda path=path, read_file=read_file: sum_table(read_file(path)),
            partial(read_with_cytoserve, path),
        )


def make_h5ad_comparison(directory: Path, cell_count: int, rng: np.random.Generator) -> ReaderComparison:
    counts = scipy.sparse.random_array((cell_count, GENE_COUNT), density=0.1, format="csr", dtype=np.float32, rng=rng)
    obs, var = (pd.DataFrame(index=[f"n{number}" for number in range(size)]) for size in counts.shape)
    anndata.AnnData((10 * counts).ceil(), obs, var).write_h5ad(path := directory / "counts.h5ad")
    return (
        f"h5ad, {cell_count:,} cells by {GENE_COUNT:,} genes, kept sparse",
        "`anndata.read_h5ad`",
        lambda: anndata.read_h5ad(path).X.data.sum(),
        lambda: read_sample(path).events.matrix.data.sum(),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    events = rng.uniform(0, 200_000, (options.events, CHANNEL_COUNT)).astype(np.float32)
    print_machine()
    print(f"{options.events:,} events by {CHANNEL_COUNT} channels, from the page cache\n")
    print_header("File", "Stock reader", "Stock, ms", "cytoserve, ms", "Stock / cytoserve")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        comparisons = [*generate_fcs_comparisons(directory, events), *generate_table_comparisons(directory, events)]
        for format_name, library, read_with_library, read_with_cytoserve in [
            *comparisons,
            make_h5ad_comparison(directory, options.events // 50, rng),
        ]:
            np.testing.assert_allclose(read_with_cytoserve(), read_with_library(), rtol=1e-4)
            library_seconds, cytoserve_seconds = measure_median_seconds(
                [read_with_library, read_with_cytoserve], options.rounds
            )
            print_row(
                format_name,
                library,
                f"{1000 * library_seconds:.1f}",
                f"{1000 * cytoserve_seconds:.1f}",
                f"{library_seconds / cytoserve_seconds:.2f}",
            )


if __name__ == "__main__":
    main()
