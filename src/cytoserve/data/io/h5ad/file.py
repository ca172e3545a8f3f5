"""Lazy, validated access to the matrices and `obs` columns of an h5ad file or an in-memory AnnData."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, override

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse
from anndata import AnnData
from anndata.io import read_elem

from cytoserve.data.arrays import Integers
from cytoserve.data.channel_names import make_name_key
from cytoserve.data.io.fcs.spillover import parse_matrix
from cytoserve.data.limits import MAX_CHANNELS, MAX_EVENTS, MAX_GENES
from cytoserve.data.memory import reserve_memory
from cytoserve.data.memory_mapping import write_mapped_array
from cytoserve.data.sample import Channel, Spillover, Strings, UnusableSpillover
from cytoserve.errors import CytoserveError, InputError, LimitError

MAX_DECOMPRESSED_BYTES = 16 << 30
MAX_COMPRESSION_RATIO = 400
SMALL_ELEMENT_BYTES = 256 << 20
"""The size up to which an element is exempt from `MAX_COMPRESSION_RATIO`."""
MIN_MAPPED_BYTES = 256 << 20
"""The size from which a matrix on disk is copied to a mapped file instead of memory."""
CHUNK_VALUE_COUNT = 1 << 23
FEATURE_TYPE_KEYS = ("featuretypes", "featuretype", "modality")
GENE_TYPE_KEYS = ("geneexpression", "gex", "rna")
SYMBOL_KEYS = ("featurename", "genesymbols", "genesymbol", "symbol", "genenames", "genename", "hgncsymbol", "name")
DETECTOR_KEYS = ("channel", "detector", "$pnn", "pnn")
_ENSEMBL_ID = re.compile(r"ENS[A-Z]*G\d{11}")
_SPILLOVER_KEY = re.compile(r"\$?spill(over)?(_?mat(rix)?)?|comp(ensation)?_?mat(rix)?", re.IGNORECASE)


@dataclass(frozen=True)
class FeatureMatrix:
    """A matrix with the interpretation of its features.

    Attributes:
        values: [cells, features], CSR if it is stored sparse.
        channels: One per feature.
        notes: Remarks on how `var` was interpreted.
    """

    values: Any
    channels: list[Channel]
    notes: list[str]


class AnnDataStore(ABC):
    """The elements of an AnnData, each read and validated on first use.

    Attributes:
        cell_count: The number of rows of `obs`.
        column_names: The columns of `obs`.
        matrix_names: Those that exist of `X`, `raw/X`, `layers/NAME` and `obsm/NAME`, in that order.
    """

    def __init__(self, cell_count: int, column_names: list[str], matrix_names: list[str]) -> None:
        if cell_count > MAX_EVENTS:
            raise LimitError(
                "too_large", f"the data has {cell_count:,} cells, above the limit of {MAX_EVENTS:,}. Split it."
            )
        self.cell_count = cell_count
        self.column_names = column_names
        self.matrix_names = matrix_names
        self._matrix_cache: dict[str, FeatureMatrix] = {}
        self._column_cache: dict[str, tuple[Integers, Strings]] = {}

    def get_encoded_column(self, name: str) -> tuple[Integers, Strings]:
        """Return a column of `obs` as each cell's code, and the sorted categories. A missing value is `""`."""
        if name not in self.column_names:
            raise InputError(
                "missing_column", f"obs has no column {name}. Its columns are {', '.join(self.column_names)}."
            )
        if name not in self._column_cache:
            with self._open() as root:
                column = pd.Categorical(self._read_column(root, name))
                if len(column) != self.cell_count:
                    raise ValueError(f"obs[{name}] has {len(column)} values for {self.cell_count} cells")
                texts = [" ".join(str(category).split()) for category in column.categories.astype(str)]
            # pandas converts an integer column to floats if a value is missing.
            if column.categories.dtype.kind == "f":
                texts = [text.removesuffix(".0") for text in texts]
            categories, codes = np.unique(np.array([*texts, ""], object), return_inverse=True)
            self._column_cache[name] = codes[column.codes], categories
        return self._column_cache[name]

    def get_matrix(self, name: str) -> FeatureMatrix:
        """Return the named matrix. If `var` marks some features as genes, the others are excluded."""
        if name not in self.matrix_names:
            raise InputError(
                "missing_matrix",
                f"the data has no matrix {name}. Its matrices are: {', '.join(self.matrix_names) or 'none'}.",
            )
        if name not in self._matrix_cache:
            with self._open() as root:
                self._matrix_cache[name] = self._load_matrix(root, name)
        return self._matrix_cache[name]

    def read_spillover(self) -> Spillover | None:
        """Return a placeholder if `uns` has a spillover matrix, which may or may not have been applied."""
        with self._open() as root:
            uns = self._get_uns(root)
            groups = {"uns": uns} | {f"uns/{key}": uns[key] for key in uns if isinstance(uns[key], Mapping)}
            for path, group in groups.items():
                for key in filter(_SPILLOVER_KEY.fullmatch, map(str, group)):
                    if not _is_trivial_spillover(self._read_metadata(group[key])):
                        return UnusableSpillover(
                            cause=f"{path}/{key} is a spillover matrix, and an AnnData does not record whether it was "
                            "applied to the values"
                        )
        return None

    def _load_matrix(self, root: Any, name: str) -> FeatureMatrix:
        element = self._get_element(root, name)
        if self._is_data_frame(element):
            raise InputError("bad_h5ad", f"{name} is a data frame. Store it as an array, or use another matrix.")
        cell_count, feature_count = element.attrs["shape"] if isinstance(element, h5py.Group) else element.shape
        if feature_count > MAX_GENES:
            raise LimitError(
                "too_large", f"{name} has {feature_count:,} genes, above the limit of {MAX_GENES:,}. Filter the genes."
            )
        if name.startswith("obsm/"):
            feature_names = [f"{name.removeprefix('obsm/')}_{number}" for number in range(1, feature_count + 1)]
        else:
            feature_names = [str(gene) for gene in self._read_var_column(root, name, None)]
        matrix = self._read_element(element)
        if (cell_count, feature_count) != (self.cell_count, len(feature_names)) or matrix.dtype.kind not in "fiub":
            raise ValueError(f"{name} is not a numeric matrix of shape ({self.cell_count}, {len(feature_names)})")
        if scipy.sparse.issparse(matrix):
            # scipy does not check indices by default, and would read out of bounds.
            matrix.check_format(full_check=True)
            if matrix.format != "csr":
                reserve_memory(matrix.data.nbytes + matrix.indices.nbytes)
            matrix = scipy.sparse.csr_array(matrix)
            matrix.sum_duplicates()
        if name.startswith("obsm/"):
            return FeatureMatrix(matrix, list(map(Channel, feature_names)), [])
        return self._interpret_features(root, name, matrix, feature_names)

    def _interpret_features(self, root: Any, name: str, matrix: Any, feature_names: list[str]) -> FeatureMatrix:
        column_by_key = {make_name_key(column): column for column in self._list_var_columns(root, name)}

        def read_first_column(keys: tuple[str, ...]) -> list[str]:
            column = next((column_by_key[key] for key in keys if key in column_by_key), None)
            if column is None:
                return []
            values = pd.Series(self._read_var_column(root, name, column), dtype=object)
            return [value.strip() if isinstance(value, str) else "" for value in values]

        notes = []
        if symbols := read_first_column(SYMBOL_KEYS) if _has_ensembl_ids(feature_names) else []:
            channels = [
                Channel(gene_id, symbol or None) for gene_id, symbol in zip(feature_names, symbols, strict=True)
            ]
            notes.append("The index of var has Ensembl ids. Genes are matched by the symbols in var, or by id.")
        elif detectors := read_first_column(DETECTOR_KEYS) if len(feature_names) <= MAX_CHANNELS else []:
            channels = [
                Channel(detector, marker) if detector not in ("", marker) else Channel(marker)
                for detector, marker in zip(detectors, feature_names, strict=True)
            ]
        else:
            channels = list(map(Channel, feature_names))

        feature_types = read_first_column(FEATURE_TYPE_KEYS)
        other_types = {kind for kind in set(feature_types) if kind and make_name_key(kind) not in GENE_TYPE_KEYS}
        if other_types and set(feature_types) - other_types - {""}:
            columns = [index for index, kind in enumerate(feature_types) if kind not in other_types]
            notes.append(
                f"{len(channels) - len(columns):,} features are not genes, and are excluded: "
                f"{', '.join(sorted(other_types))}."
            )
            is_sparse = scipy.sparse.issparse(matrix)
            reserve_memory(matrix.data.nbytes + matrix.indices.nbytes if is_sparse else matrix.nbytes)
            return FeatureMatrix(matrix[:, columns], [channels[index] for index in columns], notes)
        return FeatureMatrix(matrix, channels, notes)

    @abstractmethod
    def _open(self) -> AbstractContextManager[Any]:
        """Return a context that yields the root object, and converts read failures to `bad_h5ad`."""

    @abstractmethod
    def _get_element(self, root: Any, name: str) -> Any:
        """Return a handle to the named matrix, without loading its values."""

    @abstractmethod
    def _is_data_frame(self, element: Any) -> bool: ...

    @abstractmethod
    def _read_element(self, element: Any) -> Any:
        """Return the values of `element`. A sparse matrix must be canonical, or safe to modify in place."""

    @abstractmethod
    def _read_column(self, root: Any, name: str) -> Any: ...

    @abstractmethod
    def _list_var_columns(self, root: Any, matrix_name: str) -> list[str]: ...

    @abstractmethod
    def _read_var_column(self, root: Any, matrix_name: str, column: str | None) -> Any:
        """Return a column of the matrix's `var`, or its index for None."""

    @abstractmethod
    def _get_uns(self, root: Any) -> Mapping[str, Any]: ...

    @abstractmethod
    def _read_metadata(self, element: Any) -> Any:
        """Return the value of an element of `uns`."""


class FileStore(AnnDataStore):
    """An h5ad file. If `path` is set, elements are read from it, so that the mapped `content` is never paged in.

    `file` is an open handle that has passed `reject_external_links`. It is not kept.
    """

    def __init__(self, file: h5py.File, content: memoryview, path: Path | None) -> None:
        self._content = content
        self._path = path
        self._legacy_frames: dict[str, pd.DataFrame] = {}
        self._has_uns = len(file.get("uns", ())) > 0
        obs = file["obs"]
        index = obs[obs.attrs["_index"]]
        if isinstance(index, h5py.Group):  # A categorical or a nullable array.
            index = index["codes" if "codes" in index else "values"]
        matrix_names = [name for name in ("X", "raw/X") if name in file]
        matrix_names += [f"{group}/{name}" for group in ("layers", "obsm") for name in file.get(group, [])]
        super().__init__(int(np.prod(index.shape)), _list_frame_columns(obs), matrix_names)

    @override
    def read_spillover(self) -> Spillover | None:
        return super().read_spillover() if self._has_uns else None

    @override
    @contextmanager
    def _open(self) -> Iterator[h5py.File]:
        with (
            convert_read_errors("the file cannot be read as h5ad", "Write it again with anndata 0.8 or later."),
            open_hdf5(self._content, self._path) as file,
        ):
            yield file

    @override
    def _get_element(self, root: h5py.File, name: str) -> Any:
        return root[name]

    @override
    def _is_data_frame(self, element: Any) -> bool:
        return bool(element.attrs.get("encoding-type") == "dataframe")

    @override
    def _read_element(self, element: Any) -> Any:
        byte_count = reserve_element(element, len(self._content))
        # Content that was passed as bytes, such as an upload, must not be written to disk.
        return _read_mapped(element) if self._path and byte_count >= MIN_MAPPED_BYTES else read_elem(element)

    @override
    def _read_column(self, root: h5py.File, name: str) -> Any:
        return self._read_frame_column(root["obs"], name)

    @override
    def _list_var_columns(self, root: h5py.File, matrix_name: str) -> list[str]:
        return _list_frame_columns(root["raw/var" if matrix_name == "raw/X" else "var"])

    @override
    def _read_var_column(self, root: h5py.File, matrix_name: str, column: str | None) -> Any:
        return self._read_frame_column(root["raw/var" if matrix_name == "raw/X" else "var"], column)

    @override
    def _get_uns(self, root: h5py.File) -> Mapping[str, Any]:
        uns: Mapping[str, Any] = root["uns"]
        return uns

    @override
    def _read_metadata(self, element: Any) -> Any:
        return self._read_element(element)

    def _read_frame_column(self, frame: h5py.Group, column: str | None) -> Any:
        """Return a column of a data frame, or its index for None."""
        key = frame.attrs["_index"] if column is None else column
        if "__categories" not in frame:
            return self._read_element(frame[key])
        # anndata 0.7 stores the categories apart from their codes, and anndata joins them only in a whole frame.
        if frame.name not in self._legacy_frames:
            self._legacy_frames[frame.name] = self._read_element(frame)
        data_frame = self._legacy_frames[frame.name]
        values = data_frame.index if column is None else data_frame[column]
        if key in frame["__categories"] and not isinstance(values.dtype, pd.CategoricalDtype):
            # SeuratDisk omits the reference from the codes to their categories, so anndata returns the codes.
            return pd.Categorical.from_codes(values, self._read_element(frame["__categories"][key]))
        return values


class ObjectStore(AnnDataStore):
    """An `AnnData` object, which may be a view or backed by a file. It is never modified."""

    def __init__(self, data: AnnData) -> None:
        self._data = data
        with self._open():
            matrix_names = ["X"] if self._has_default_matrix() else []
            if data.raw is not None:
                matrix_names.append("raw/X")
            for group in ("layers", "obsm"):  # Sorted, as HDF5 lists them. `layers[None]` is `X`.
                matrix_names += sorted(f"{group}/{name}" for name in getattr(data, group) if name is not None)
        super().__init__(data.n_obs, [str(name) for name in data.obs.columns], matrix_names)

    def _has_default_matrix(self) -> bool:
        if not self._data.isbacked:
            return self._data.X is not None
        if not self._data.file.is_open:
            self._data.file.open()  # As anndata does on any access to a backed `X`.
        return "X" in self._data.file

    @override
    @contextmanager
    def _open(self) -> Iterator[AnnData]:
        with convert_read_errors("the AnnData cannot be read", "Check its matrices and its obs columns."):
            yield self._data

    @override
    def _get_element(self, root: AnnData, name: str) -> Any:
        group, _, key = name.partition("/")
        if group in ("layers", "obsm"):
            return getattr(root, group)[key]
        element = root.raw.X if group == "raw" else root.X
        return getattr(element, "group", element)  # A backed sparse matrix wraps an HDF5 group.

    @override
    def _is_data_frame(self, element: Any) -> bool:
        return isinstance(element, pd.DataFrame)

    @override
    def _read_element(self, element: Any) -> Any:
        if isinstance(element, h5py.Dataset | h5py.Group):
            is_large = _get_decompressed_size(element) >= MIN_MAPPED_BYTES
            return _read_mapped(element) if is_large else read_elem(element)
        if hasattr(element, "compute"):  # A dask array.
            element = element.compute()
        if not scipy.sparse.issparse(element):
            return np.asarray(element)
        # A new object on the same buffers, because validation rebinds its attributes.
        matrix = (scipy.sparse.csc_array if element.format == "csc" else scipy.sparse.csr_array)(element)
        matrix.check_format(full_check=True)
        return matrix if matrix.has_canonical_format else matrix.copy()

    @override
    def _read_column(self, root: AnnData, name: str) -> Any:
        return root.obs.iloc[:, self.column_names.index(name)]

    @override
    def _list_var_columns(self, root: AnnData, matrix_name: str) -> list[str]:
        return [name for name in (root.raw if matrix_name == "raw/X" else root).var if isinstance(name, str)]

    @override
    def _read_var_column(self, root: AnnData, matrix_name: str, column: str | None) -> Any:
        var = (root.raw if matrix_name == "raw/X" else root).var
        return var.index if column is None else var.iloc[:, list(var).index(column)]

    @override
    def _get_uns(self, root: AnnData) -> Mapping[str, Any]:
        uns: Mapping[str, Any] = root.uns
        return uns

    @override
    def _read_metadata(self, element: Any) -> Any:
        return element


def open_hdf5(content: memoryview, path: Path | None) -> h5py.File:
    """Open `path` for reading, or `content` if `path` is None."""
    try:
        return h5py.File(path or pa.BufferReader(pa.py_buffer(content)), "r", locking=False)
    except OSError as error:
        if "locking" not in str(error):
            raise
    # HDF5 requires the locking mode of any handle that this process already has, such as a backed AnnData's.
    return h5py.File(path, "r")


def reserve_element(element: Any, file_bytes: int) -> int:
    """Check the decompressed size of an HDF5 `element` against the limits, reserve that memory, and return the size."""
    byte_count = _get_decompressed_size(element)
    limit = min(MAX_DECOMPRESSED_BYTES, max(SMALL_ELEMENT_BYTES, MAX_COMPRESSION_RATIO * file_bytes))
    if byte_count > limit:
        raise LimitError(
            "too_large",
            f"{element.name} decompresses to {byte_count >> 20:,} MiB, above the limit of {limit >> 20:,} MiB for "
            "a file of this size. Store it as a sparse matrix, or split the file.",
        )
    reserve_memory(byte_count)
    return byte_count


def _list_frame_columns(frame: h5py.Group) -> list[str]:
    names = np.atleast_1d(frame.attrs.get("column-order", []))  # R writes a single name as a scalar.
    return [name.decode() if isinstance(name, bytes) else str(name) for name in names]


def _has_ensembl_ids(feature_names: list[str]) -> bool:
    probe = feature_names[:: 1 + len(feature_names) // 100]
    return 2 * sum(_ENSEMBL_ID.match(name) is not None for name in probe) > len(probe)


def _is_trivial_spillover(value: Any) -> bool:
    """Return True if `value`, which is a matrix or the text of an FCS keyword, is empty or the identity."""
    if isinstance(value, str):
        return not value.strip("0, ") or parse_matrix("uns", value, []).is_identity
    matrix = np.asarray(value)
    if value is None or matrix.size == 0:
        return True
    return matrix.ndim == 2 and matrix.dtype.kind in "fiu" and Spillover([], matrix.tolist()).is_identity


@contextmanager
def convert_read_errors(cause: str, remedy: str) -> Iterator[None]:
    """Convert any exception of h5py, zarr or anndata in the block to `bad_h5ad`."""
    try:
        yield
    except CytoserveError, MemoryError:
        raise
    except Exception as error:  # h5py and anndata have no base exception for corrupt data.
        raise InputError("bad_h5ad", f"{cause} ({error}). {remedy}") from None


def _get_decompressed_size(element: Any) -> int:
    if isinstance(element, h5py.Group):
        return sum(map(_get_decompressed_size, element.values()))
    return int((element.size or 0) * max(element.dtype.itemsize, 4))


def _read_mapped(element: Any) -> Any:
    """Read `element`, copying a dense or CSR matrix to a mapped file in chunks so that it need not fit in memory."""
    if isinstance(element, h5py.Dataset) and element.ndim == 2:
        return _map_dataset(element)
    if element.attrs.get("encoding-type") != "csr_matrix":
        return read_elem(element)
    values = _map_dataset(element["data"])
    indices = _map_dataset(element["indices"])
    row_offsets = element["indptr"][:]
    # If `row_offsets` had a wider dtype than `indices`, scipy would copy `indices` to that dtype.
    if row_offsets.max() <= np.iinfo(indices.dtype).max:
        row_offsets = row_offsets.astype(indices.dtype)
    matrix = scipy.sparse.csr_array((values, indices, row_offsets), shape=tuple(element.attrs["shape"]))
    matrix.check_format(full_check=True)
    return matrix if matrix.has_canonical_format else matrix.copy()


def _map_dataset(dataset: h5py.Dataset) -> Any:
    chunk_length = max(1, CHUNK_VALUE_COUNT * len(dataset) // max(dataset.size, 1))
    chunks = (dataset[start : start + chunk_length] for start in range(0, len(dataset), chunk_length))
    return write_mapped_array(chunks, dataset.dtype.newbyteorder("=")).reshape(dataset.shape)


def reject_external_links(file: h5py.File) -> None:
    """Raise `bad_h5ad` if any element of `file` refers to data outside itself."""
    links: dict[str, Any] = {}
    file.visititems_links(links.__setitem__)
    for name, link in links.items():
        element = file[name] if isinstance(link, h5py.HardLink) else None
        if element is None or (isinstance(element, h5py.Dataset) and (element.external or element.is_virtual)):
            raise InputError("bad_h5ad", f"{name} is a link to other data. Write a self-contained file.")
