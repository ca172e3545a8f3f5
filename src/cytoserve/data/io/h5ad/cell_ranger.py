"""Converts Cell Ranger's feature-barcode matrices, in HDF5 or Matrix Market format, to AnnData."""

from pathlib import Path
from typing import Any

import h5py
import pandas as pd
import scipy.io
import scipy.sparse
from anndata import AnnData
from anndata.utils import make_index_unique

from cytoserve.data.io.h5ad.file import convert_read_errors, reserve_element
from cytoserve.data.limits import check_decompressed_size, check_size
from cytoserve.errors import InputError

BYTES_PER_ENTRY = 16
"""The row, the column and the value of one entry of a Matrix Market file."""


def find_matrix_groups(file: h5py.File) -> list[h5py.Group]:
    """Return the feature-barcode matrices of `file`: `matrix` from Cell Ranger 3, and one per genome before."""
    groups = (group for group in file.values() if isinstance(group, h5py.Group))
    return [group for group in groups if {"barcodes", "data", "indices", "indptr", "shape"} <= set(group)]


def read_matrix_groups(groups: list[h5py.Group], file_bytes: int) -> AnnData:
    """Read the result of `find_matrix_groups`, for a file of `file_bytes` bytes."""
    if len(groups) > 1:
        raise InputError("bad_h5ad", "the Cell Ranger file has several genomes. Write one of them as h5ad.")
    group = groups[0]
    reserve_element(group, file_bytes)
    feature_count, cell_count = map(int, group["shape"][:])
    check_size(cell_count, feature_count, may_be_genes=True)
    # Compressed columns of [features, cells] are compressed rows of [cells, features].
    arrays = (group["data"][:], group["indices"][:], group["indptr"][:])
    matrix = scipy.sparse.csr_array(arrays, shape=(cell_count, feature_count))
    if "features" not in group:
        return _make_anndata(matrix, group["gene_names"].asstr()[:], None)
    return _make_anndata(matrix, group["features/name"].asstr()[:], group["features/feature_type"].asstr()[:])


def read_matrix_market(matrix_path: Path, features_path: Path) -> AnnData:
    """Read a Matrix Market file of shape [features, cells], and its table of ids, symbols and feature types."""
    with convert_read_errors("the Matrix Market files cannot be read", "Copy Cell Ranger's output again."):
        feature_count, cell_count, entry_count, *_ = scipy.io.mminfo(matrix_path)
        features = pd.read_csv(features_path, sep="\t", header=None, dtype=str, keep_default_na=False)
        if len(features) != feature_count:
            raise ValueError(f"the matrix has {feature_count:,} rows, but {features_path.name} has {len(features):,}")
        check_size(cell_count, feature_count, may_be_genes=True)
        check_decompressed_size(BYTES_PER_ENTRY * entry_count, matrix_path.stat().st_size)
        matrix = scipy.sparse.csr_array(scipy.io.mmread(matrix_path, spmatrix=False).T)
        return _make_anndata(matrix, features.get(1, features[0]), features.get(2))


def _make_anndata(matrix: Any, symbols: Any, feature_types: Any) -> AnnData:
    """Number repeated `symbols` as scanpy does, so that they match an h5ad file made from the same reference."""
    columns = {} if feature_types is None else {"feature_types": list(feature_types)}
    return AnnData(matrix, var=pd.DataFrame(columns, index=make_index_unique(pd.Index(list(symbols)))))
