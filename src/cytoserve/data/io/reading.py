"""Reads a sample from any supported source. The format is detected from the content, never from the file name."""

import os
import re
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from cytoserve.data.io.arrow import read_arrow, read_frame, read_parquet
from cytoserve.data.io.delimited import read_delimited, read_gzipped
from cytoserve.data.io.directories import find_matrix_file, is_zarr_store
from cytoserve.data.io.fcs.data_sets import validate_data_set_number
from cytoserve.data.io.fcs.reader import read_fcs
from cytoserve.data.io.h5ad.sample import HDF5_MAGIC, is_anndata, read_anndata, read_hdf5, read_matrix_market, read_zarr
from cytoserve.data.sample import Aliases, Sample
from cytoserve.errors import InputError, prefix_errors

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData

type Source = str | os.PathLike[str] | bytes | bytearray | memoryview | Sample | pa.Table | pd.DataFrame | AnnData

GZIP_HEAD_BYTES = 4096


def read_sample(
    source: Source,
    name: str = "the sample",
    data_set: int | None = None,
    *,
    compensated: bool = False,
    aliases: Aliases | None = None,
) -> Sample:
    """Read one sample.

    Args:
        source: The path or bytes of an FCS, h5ad, Cell Ranger, Parquet, Arrow or delimited text file; the path of a
            zarr store or of Cell Ranger's matrix directory; a table with one column per channel; an AnnData; or a
            `Sample`. It is never modified.
        name: The name in messages of a source that is neither a path nor a `Sample`.
        data_set: The 1-based data set of an FCS file with several. A path suffix, as in `plate.fcs#2`, overrides it.
        compensated: Declares that the values are already compensated, even if the file has a spillover matrix.
        aliases: The other spellings of each marker.

    Raises:
        InputError: If `source` is missing, malformed, empty or above a size limit.
    """
    sample = _read_source(source, name, data_set).add_aliases(aliases or {})
    return replace(sample, compensated=True) if compensated else sample


def split_data_set(text: str) -> tuple[str, str]:
    """Split `a.fcs#2` into the file name `a.fcs` and the suffix `#2`. The suffix is empty if there is none."""
    match = re.fullmatch(r"(.+?) ?(#[0-9]{1,9})", text)
    return (match[1], match[2]) if match else (text, "")


def is_h5ad(path: Path) -> bool:
    """Return True if `path` is a file that starts with the HDF5 signature, or a zarr store."""
    if is_zarr_store(path):
        return True
    return path.is_file() and bytes(_map_file(path)[: len(HDF5_MAGIC)]) == HDF5_MAGIC


def _read_source(source: Source, name: str, data_set: int | None) -> Sample:
    if isinstance(source, Sample):
        return source
    if isinstance(source, str | os.PathLike):
        return _read_path(os.fspath(source), data_set)
    with prefix_errors(name):
        if isinstance(source, bytes | bytearray | memoryview):
            return _read_content(memoryview(source).cast("B"), name, data_set)
        validate_data_set_number(data_set, 1)
        return read_anndata(source, name) if is_anndata(source) else read_frame(source, name)


def _read_path(name: str, data_set: int | None) -> Sample:
    file_name, suffix = (name, "") if os.path.lexists(name) else split_data_set(name)
    path = Path(file_name)
    data_set = int(suffix[1:]) if suffix else data_set
    with prefix_errors(name):
        if path.is_dir():
            if is_zarr_store(path):
                validate_data_set_number(data_set, 1)
                return read_zarr(path, name)
            path = find_matrix_file(path) or path
        return _read_content(_map_file(path), name, data_set, path)


def _map_file(path: Path) -> memoryview:
    # Arrow's mapping outlives its file descriptor, so a cohort of thousands of files keeps none open.
    if not path.is_file():
        raise InputError("file_not_found", "there is no such file. Check the path.")
    try:
        with pa.memory_map(str(path)) as file:
            return memoryview(file.read_buffer()).cast("B")
    except OSError as error:
        raise InputError("unreadable_file", f"the file cannot be opened ({error}). Check its permissions.") from None


def _read_content(content: memoryview, name: str, data_set: int | None, path: Path | None = None) -> Sample:
    signature = bytes(content[:8])
    if not signature:
        raise InputError("empty_sample", "the file is empty. Copy or export it again.")
    if re.match(rb"FCS\d\.\d", signature):
        return read_fcs(content, name, data_set)
    validate_data_set_number(data_set, 1)
    if signature == HDF5_MAGIC:
        return read_hdf5(content, name, path)
    if signature.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return read_arrow(content, name)
    # The first four bytes are not sufficient, because a CSV header can start with the gene name PAR1.
    if signature.startswith(b"PAR1\x15") or signature[:4] == bytes(content[-4:]) == b"PAR1":
        return read_parquet(content, name)
    is_gzipped = signature.startswith(b"\x1f\x8b")
    if is_gzipped:
        with suppress(zlib.error):  # `read_gzipped` reports it.
            signature = zlib.decompressobj(wbits=31).decompress(content[:GZIP_HEAD_BYTES], len(signature))
    if signature == b"%%Matrix":
        return read_matrix_market(path, name)
    return read_gzipped(content, name) if is_gzipped else read_delimited(content, name)
