"""Fuzz tests of cytoserve's parsers. Any exception other than `InputError` is a failure.

    pip install atheris
    python -m benchmarks.fuzz_readers fcs|table|arrow|sheet [-max_total_time=60]

The Parquet, HDF5 and xlsx parsers are third-party code, and are not fuzzed here.
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np
import pyarrow as pa
import pyarrow.compute

with atheris.instrument_imports(include=["cytoserve"]):
    from cytoserve.data.io.fcs.writer import write_fcs
    from cytoserve.data.io.marker_list import read_marker_file
    from cytoserve.data.io.reading import read_sample
    from cytoserve.data.io.spillover_matrix import read_spillover_matrix
    from cytoserve.data.manifest.reading import ManifestOptions, read_manifest
    from cytoserve.data.sample import Channel, Spillover
    from cytoserve.errors import InputError


def build_fcs_seeds() -> list[bytes]:
    spillover = Spillover(["FL1", "FL2"], [[1, 0.2], [0, 1]])
    float_file = write_fcs(np.ones((3, 2)), [Channel("FL1", "CD3"), Channel("FL2")], spillover)
    logarithmic_file = float_file.replace(b"$DATATYPE/F", b"$DATATYPE/I").replace(b"$P1E/0,0", b"$P1E/4,1")
    return [float_file, logarithmic_file, logarithmic_file.replace(b"FCS3.1", b"FCS2.0") + float_file]


def build_arrow_seeds() -> list[bytes]:
    table = pa.table({"CD3": [1.5, 2], "type": pa.array(["T", "B"]).dictionary_encode()})
    seeds = []
    for create_writer, compression in [(pa.ipc.new_stream, None), (pa.ipc.new_file, "zstd")]:
        sink = pa.BufferOutputStream()
        with create_writer(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
            writer.write_table(table)
        seeds.append(sink.getvalue().to_pybytes())
    return seeds


SEEDS = {
    "fcs": build_fcs_seeds(),
    "arrow": build_arrow_seeds(),
    "table": [
        b'"",CD3,FL2 :: CD4,type\n1,1.5,-2e3,T\n2,NA,7,"B, naive"\n',
        b"Title\r\nCD3;CD4\r\n1,5;1.234,5\r\n;\r\n",
    ],
    "sheet": [
        b"Study\nfile;subject;label;burden (%);age\nC:\\a.fcs#2;P1;aml;5,2%;61\nS1;P2;healthy;0;1.234\n",
        b",FL1,FL2\nFL1,1,0.2\nFL2,0,1\n",
        b"Fluorochrome,- % Fluorochrome,Spectral Overlap\nPE,FITC,20\n",
        b"marker\nCD3\nCD4\n",
    ],
}


def fuzz_sample_reader(content: bytes) -> None:
    with suppress(InputError):
        sample = read_sample(content, data_set=1)
        for read_column in sample.text_columns.values():
            assert len(read_column()) == len(sample)
        assert sample.events.take(slice(None), range(len(sample.channels))).shape == (len(sample.channels), len(sample))


def fuzz_sheet_readers(content: bytes, path: Path) -> None:
    path.write_bytes(content)
    for read_file in (
        lambda path: read_manifest(path, ManifestOptions(), ["age"]),
        read_spillover_matrix,
        read_marker_file,
    ):
        with suppress(InputError):
            read_file(path)


def main() -> None:
    if len(sys.argv) < 2 or (target_name := sys.argv[1]) not in SEEDS:
        raise SystemExit(__doc__)
    directory = Path(tempfile.mkdtemp(prefix="cytoserve-fuzz-"))  # libFuzzer exits without cleaning up.
    (corpus_directory := directory / "corpus").mkdir()
    for number, seed in enumerate(SEEDS[target_name]):
        (corpus_directory / str(number)).write_bytes(seed)
    flags = ["-seed=1", "-max_total_time=30", "-timeout=10", f"-artifact_prefix={directory}/", *sys.argv[2:]]
    (sheet_directory := directory / "sheets").mkdir()
    target = (
        (lambda content: fuzz_sheet_readers(content, sheet_directory / "sheet.csv"))
        if target_name == "sheet"
        else fuzz_sample_reader
    )
    atheris.Setup([sys.argv[0], str(corpus_directory), *flags], target)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
