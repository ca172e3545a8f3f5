"""A sample from an h5ad file or an AnnData, which can contain several matrices and several samples."""

import hashlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeIs, override

import numpy as np

from cytoserve.data.arrays import Floats, Integers
from cytoserve.data.events import Rows
from cytoserve.data.io.directories import find_features_file
from cytoserve.data.sample import Aliases, Sample, Strings
from cytoserve.errors import format_option, select_remedy

if TYPE_CHECKING:
    from anndata import AnnData

    from cytoserve.data.io.h5ad.file import AnnDataStore

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
HASH_BLOCK_ROWS = 4096
CELL_RANGER_NOTE = "This is Cell Ranger output. It is read directly, with no conversion, and genes are named by symbol."


@dataclass(frozen=True)
class MatrixEvents:
    """The rows `rows` of a dense or CSR `matrix` [cells, features]. Only the requested block is made dense."""

    matrix: Any
    rows: Integers

    def __len__(self) -> int:
        return len(self.rows)

    def get_optimal_columns(self, required_columns: Sequence[int]) -> list[int]:
        return list(required_columns)

    def take(self, rows: Rows, columns: Sequence[int]) -> Floats:
        block = self.matrix[self.rows[rows]][:, np.asarray(columns)].T
        dense: Floats = np.asarray(block if isinstance(block, np.ndarray) else block.toarray(order="C"), np.float32)
        return dense


@dataclass(frozen=True, eq=False, kw_only=True)
class AnnotatedSample(Sample):
    """Some or all cells of an AnnData, with the values of one of its matrices.

    Attributes:
        store: The source of the matrices and of `obs`.
        rows: The index in the source of each cell.
        matrix_name: The selected matrix: `X`, `raw/X`, `layers/NAME` or `obsm/NAME`.
        is_subset: Whether the sample is the result of `select_rows`.
        source_files: The files of a sample that consists of several.
        aliases: The arguments of `add_aliases`, which also apply to the other matrices.
    """

    store: AnnDataStore
    rows: Integers = field(repr=False)
    matrix_name: str
    is_subset: bool = False
    source_files: Sequence[Path] = ()
    aliases: Sequence[Aliases] = ()

    @cached_property
    @override
    def sha256(self) -> str:
        """The digest of the files, or of the values for a subset or an in-memory AnnData."""
        if self.content is not None:
            return hashlib.sha256(self.content).hexdigest()
        digest = hashlib.sha256()
        if self.source_files:
            for path in self.source_files:
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            return digest.hexdigest()
        for start in range(0, len(self.rows), HASH_BLOCK_ROWS):
            block = self._source_matrix[self.rows[start : start + HASH_BLOCK_ROWS]]
            for array in [block] if isinstance(block, np.ndarray) else [block.indptr, block.indices, block.data]:
                digest.update(np.ascontiguousarray(array, np.float32).data)
        return digest.hexdigest()

    @property
    def _source_matrix(self) -> Any:
        return self.store.get_matrix(self.matrix_name).values

    @property
    @override
    def is_sparse(self) -> bool:
        return not isinstance(self._source_matrix, np.ndarray)

    @property
    @override
    def is_feature_matrix(self) -> bool:
        return True

    @override
    def read_block(self, rows: Integers, columns: Sequence[int] | Integers) -> Any:
        if isinstance(self.events, MatrixEvents):
            return self.events.matrix[self.events.rows[rows]][:, np.asarray(columns)]
        return super().read_block(rows, columns)

    @override
    def get_stored_matrix(self) -> tuple[Any, Integers]:
        return self._source_matrix[self.rows], self.rows

    @override
    def select_rows(self, rows: Integers) -> Self:
        source_rows = self.rows[rows]
        return replace(
            self,
            events=MatrixEvents(self._source_matrix, source_rows),
            rows=source_rows,
            content=None,
            text_columns=_make_column_readers(self.store, source_rows),
            is_subset=True,
            source_files=(),
        )

    @override
    def count_stored_values(self) -> int:
        return int(self._source_matrix.nnz) if self.is_sparse else super().count_stored_values()

    @override
    def resolve_matrix_name(self, requested_name: str | None) -> str:
        """Expand an unambiguous short name: `counts` to `layers/counts`, or `raw` to `raw/X`."""
        if requested_name is None:
            return self.matrix_name
        matches = [name for name in self.store.matrix_names if requested_name in name.split("/")]
        return matches[0] if len(matches) == 1 else requested_name

    @override
    def select_matrix(self, matrix_name: str) -> Self:
        if matrix_name == self.matrix_name:
            return self
        matrix = self.store.get_matrix(matrix_name)
        sample = replace(
            self,
            channels=matrix.channels,
            events=MatrixEvents(matrix.values, self.rows),
            spillover=None if matrix_name.startswith("obsm/") else self.spillover,
            matrix_name=matrix_name,
            aliases=(),
        )
        for aliases in self.aliases:
            sample = sample.add_aliases(aliases)
        return sample

    @override
    def list_matrices(self) -> list[str]:
        return self.store.matrix_names

    @override
    def add_aliases(self, aliases: Aliases) -> Self:
        return replace(super().add_aliases(aliases), aliases=(*self.aliases, aliases)) if aliases else self

    @override
    def check_single_sample(self, sample_column: str | None) -> None:
        if not self.is_subset:
            super().check_single_sample(sample_column)

    @override
    def _get_pooling_remedy(self) -> str:
        return select_remedy(
            python="Pass it as the cohort or the manifest, or select the cells of one sample.",
            cli=f"Pass it as the cohort or with {format_option('manifest')}, or write one file per sample.",
            http="Send one file per sample.",
            mlflow="Pass one file per sample.",
        )


def is_anndata(source: object) -> TypeIs[AnnData]:
    """Return True if `source` is an `AnnData`, without importing anndata."""
    anndata = sys.modules.get("anndata")
    return anndata is not None and isinstance(source, getattr(anndata, "AnnData", ()))


def read_hdf5(content: memoryview, name: str, path: Path | None) -> AnnotatedSample:
    """Read all cells of an h5ad or Cell Ranger file as one sample. `path` is None for in-memory bytes."""
    from cytoserve.data.io.h5ad import cell_ranger  # Importing anndata takes a second.
    from cytoserve.data.io.h5ad.file import (
        FileStore,
        ObjectStore,
        convert_read_errors,
        open_hdf5,
        reject_external_links,
    )

    with (
        convert_read_errors("the file cannot be read as h5ad", "Write it again with anndata 0.8 or later."),
        open_hdf5(content, path) as file,
    ):
        reject_external_links(file)
        if "obs" not in file and (groups := cell_ranger.find_matrix_groups(file)):
            store = ObjectStore(cell_ranger.read_matrix_groups(groups, len(content)))
            return _make_sample(store, name, content, [CELL_RANGER_NOTE])
        file_store = FileStore(file, content, path)
    return _make_sample(file_store, name, content)


def read_matrix_market(path: Path | None, name: str) -> AnnotatedSample:
    """Read Cell Ranger's `matrix.mtx` at `path`, with the features beside it. None, for bytes, is rejected."""
    features_path = find_features_file(path)
    assert path is not None
    from cytoserve.data.io.h5ad import cell_ranger
    from cytoserve.data.io.h5ad.file import ObjectStore

    store = ObjectStore(cell_ranger.read_matrix_market(path, features_path))
    return replace(_make_sample(store, name, None, [CELL_RANGER_NOTE]), source_files=[path, features_path])


def read_zarr(path: Path, name: str) -> AnnotatedSample:
    """Read all cells of an AnnData zarr store into memory, as one sample."""
    import anndata

    from cytoserve.data.io.h5ad.file import convert_read_errors

    with convert_read_errors("the zarr store cannot be read as an AnnData", "Write it again with `write_zarr`."):
        data = anndata.read_zarr(path)
    return replace(read_anndata(data, name), source_files=sorted(filter(Path.is_file, path.rglob("*"))))


def read_anndata(data: AnnData, name: str) -> AnnotatedSample:
    """Read all cells of `data` as one sample, on its first matrix. Dense and CSR values in memory are not copied."""
    from cytoserve.data.io.h5ad.file import ObjectStore

    return _make_sample(ObjectStore(data), name, content=None)


def _make_sample(
    store: AnnDataStore, name: str, content: memoryview | None, notes: Sequence[str] = ()
) -> AnnotatedSample:
    matrix_name = next(iter(store.matrix_names), "X")
    matrix = store.get_matrix(matrix_name)
    rows = np.arange(store.cell_count)
    return AnnotatedSample(
        name,
        matrix.channels,
        MatrixEvents(matrix.values, rows),
        spillover=store.read_spillover(),
        notes=[*notes, *matrix.notes],
        content=content,
        text_columns=_make_column_readers(store, rows),
        store=store,
        rows=rows,
        matrix_name=matrix_name,
    )


def _make_column_readers(store: AnnDataStore, rows: Integers) -> dict[str, Callable[[], Strings]]:
    def read_column(name: str) -> Strings:
        codes, categories = store.get_encoded_column(name)
        return categories[codes[rows]]

    return {name: partial(read_column, name) for name in store.column_names}
