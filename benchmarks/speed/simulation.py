"""Simulated samples in each file format. Every channel is a stain that requires compensation and a transform."""

import io
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from cytoserve.data.arrays import Floats
from tests.support.cohorts import write_table

POPULATION_COUNT = 8
DATA_START = 20_003
"""The DATA offset is not 4-byte aligned, as in the files of most instruments."""


def simulate_intensities(seed: int, cell_count: int, burden: float, marker_count: int) -> Floats:
    """Return compensated intensities, [cells, markers], of which a fraction `burden` is pathological."""
    centres = np.random.default_rng(0).choice(np.float32([0.3, 2.5, 4.5]), (POPULATION_COUNT + 1, marker_count))
    rng = np.random.default_rng(seed)
    population_indices = np.where(
        rng.random(cell_count) < burden, POPULATION_COUNT, rng.integers(POPULATION_COUNT, size=cell_count)
    )
    return 150 * np.sinh(
        centres[population_indices] + 0.5 * rng.standard_normal((cell_count, marker_count), np.float32)
    )


def encode_fcs(intensities: Floats, dtype_code: str = "<f4") -> bytes:
    """Apply a tridiagonal spillover matrix, and return an FCS 3.1 file with values of type `dtype_code`."""
    (cell_count, marker_count) = intensities.shape
    dtype = np.dtype(dtype_code)
    numbers = range(1, marker_count + 1)
    spillover = np.eye(marker_count) + 0.12 * np.eye(marker_count, k=1) + 0.03 * np.eye(marker_count, k=-1)
    raw_intensities = intensities @ spillover.astype(np.float32)
    keywords = {
        "$BYTEORD": "4,3,2,1" if dtype_code[0] == ">" else "1,2,3,4",
        "$DATATYPE": "I" if dtype.kind == "u" else {4: "F", 8: "D"}[dtype.itemsize],
        "$MODE": "L",
        "$NEXTDATA": 0,
        "$PAR": marker_count,
        "$TOT": cell_count,
        "$SPILLOVER": ",".join(map(str, [marker_count, *(f"FL{number}" for number in numbers), *spillover.ravel()])),
    }
    value_range = min(1 << 18, 256**dtype.itemsize)
    for number in numbers:
        channel_keywords = {
            "N": f"FL{number}",
            "S": f"CD{number}",
            "B": 8 * dtype.itemsize,
            "R": value_range,
            "E": "0,0",
        }
        keywords |= {f"$P{number}{suffix}": value for suffix, value in channel_keywords.items()}
    data = (raw_intensities.clip(0, value_range - 1) if dtype.kind == "u" else raw_intensities).astype(dtype).tobytes()
    data_offsets = DATA_START, DATA_START + len(data) - 1
    keywords |= {"$BEGINDATA": data_offsets[0], "$ENDDATA": data_offsets[1]}
    text = "/" + "".join(f"{key}/{value}/" for key, value in keywords.items())
    offsets = 58, 57 + len(text), *(data_offsets if data_offsets[1] < 10**8 else (0, 0)), 0, 0
    return ("FCS3.1    " + "".join(f"{offset:8}" for offset in offsets) + text).encode().ljust(DATA_START) + data


def _to_dataframe(intensities: Floats) -> pd.DataFrame:
    return pd.DataFrame(intensities, columns=[f"CD{number + 1}" for number in range(intensities.shape[1])])


def _encode_table(write_table_file: Callable[..., None], intensities: Floats) -> bytes:
    write_table_file(_to_dataframe(intensities), file := io.BytesIO())
    return file.getvalue()


def _encode_csv(intensities: Floats) -> bytes:
    import pyarrow.csv

    return _encode_table(lambda frame, file: pyarrow.csv.write_csv(pyarrow.table(frame), file), intensities)


def _encode_h5ad(intensities: Floats) -> bytes:
    import anndata

    with tempfile.TemporaryDirectory() as directory:
        anndata.AnnData(_to_dataframe(intensities).rename(index=str)).write_h5ad(path := Path(directory, "sample.h5ad"))
        return path.read_bytes()


ENCODERS: dict[str, Callable[[Floats], bytes]] = {
    "FCS": encode_fcs,
    "FCS, big-endian": partial(encode_fcs, dtype_code=">f4"),
    "FCS, doubles": partial(encode_fcs, dtype_code="<f8"),
    "FCS, 18-bit integers": partial(encode_fcs, dtype_code="<u4"),
    "FCS, big-endian 16-bit integers": partial(encode_fcs, dtype_code=">u2"),
    "CSV": _encode_csv,
    "Parquet": partial(_encode_table, pd.DataFrame.to_parquet),
    "Arrow": partial(_encode_table, partial(pd.DataFrame.to_feather, compression="uncompressed")),
    "h5ad": _encode_h5ad,
}


def simulate_file(cell_count: int, marker_count: int = 16, format_name: str = "FCS", seed: int = 1000) -> bytes:
    """Return a file with a burden of 5%. `format_name` is a key of `ENCODERS`."""
    return ENCODERS[format_name](simulate_intensities(seed, cell_count, 0.05, marker_count))


def write_cohort(
    directory: Path, subject_count: int = 12, cell_count: int = 5000, marker_count: int = 16, tube_count: int = 1
) -> Path:
    """Write a cohort whose odd subjects have burdens of 2% to 22%, and return the manifest's path."""
    directory.mkdir(parents=True, exist_ok=True)
    rows = [["file", "subject", "label", "burden", "tube"]]
    for number in range(subject_count * tube_count):
        subject, tube = divmod(number, tube_count)
        burden = round(0.02 * (subject % 12) * (subject % 2), 2)
        (directory / f"{number}.fcs").write_bytes(
            encode_fcs(simulate_intensities(number, cell_count, burden, marker_count))
        )
        rows.append([f"{number}.fcs", subject, subject % 2, burden, f"T{tube}"])
    column_count = 5 if tube_count > 1 else 4
    return write_table(directory / "manifest.csv", [row[:column_count] for row in rows])
