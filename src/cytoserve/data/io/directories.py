"""Recognises the samples that consist of several files: zarr stores and Cell Ranger's Matrix Market output."""

from pathlib import Path

from cytoserve.errors import InputError

MATRIX_NAMES = ("matrix.mtx.gz", "matrix.mtx")
FEATURE_NAMES = ("features.tsv.gz", "features.tsv", "genes.tsv.gz", "genes.tsv")


def is_zarr_store(path: Path) -> bool:
    """Return True if `path` is a directory with a zarr group, in format 2 or 3."""
    return (path / "zarr.json").is_file() or (path / ".zgroup").is_file()


def find_matrix_file(directory: Path) -> Path | None:
    """Return the Matrix Market file in `directory`, if it has one under Cell Ranger's name."""
    return next((directory / name for name in MATRIX_NAMES if (directory / name).is_file()), None)


def is_sample_directory(path: Path) -> bool:
    """Return True if the directory `path` is one sample, as opposed to a directory of samples."""
    return is_zarr_store(path) or find_matrix_file(path) is not None


def find_features_file(matrix_path: Path | None) -> Path:
    """Return the table of features beside `matrix_path`, with the same prefix, as in GEO's `GSM1_matrix.mtx.gz`.

    Raises:
        InputError: `unknown_format` if there is none, or `matrix_path` is None because the source is bytes.
    """
    if matrix_path is not None:
        prefix = matrix_path.name.removesuffix(".gz").removesuffix(".mtx").removesuffix("matrix")
        for name in FEATURE_NAMES:
            if (features_path := matrix_path.with_name(prefix + name)).is_file():
                return features_path
    raise InputError(
        "unknown_format",
        "a Matrix Market file has no gene names, and no features.tsv is beside it. Use Cell Ranger's "
        "filtered_feature_bc_matrix.h5 or, for a local path, the whole directory of that name.",
    )
