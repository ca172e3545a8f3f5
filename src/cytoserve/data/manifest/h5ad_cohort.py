"""An h5ad file or AnnData that contains all samples. Its `obs` is reduced to a manifest with one row per sample."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import numpy as np

from cytoserve.data.arrays import Integers
from cytoserve.data.io.h5ad.sample import AnnotatedSample
from cytoserve.data.io.spreadsheet import Grid
from cytoserve.data.manifest.columns import describe_missing_column, find_columns, find_named_columns
from cytoserve.data.manifest.table import ManifestTable, make_unique_stamp
from cytoserve.data.sample import Sample
from cytoserve.errors import InputError, format_option


class AnnDataLocator:
    """The `SampleLocator` for the samples of one AnnData. Sample `S1` has the virtual path `cohort.h5ad/S1.h5ad`.

    Attributes:
        rows_by_id: The cell indices of each sample, in order of first appearance.
    """

    def __init__(self, directory: Path, cohort: AnnotatedSample, sample_column: str) -> None:
        self.directory = directory
        self._cohort = cohort
        self._sample_column = sample_column
        codes, sample_ids = cohort.store.get_encoded_column(sample_column)
        if unassigned_count := int((sample_ids[codes] == "").sum()):
            raise InputError(
                "bad_manifest",
                f"{unassigned_count:,} cells have no {sample_column} in obs. Assign them to samples, or remove them.",
            )
        order = np.argsort(codes, kind="stable")
        row_groups = sorted(np.split(order, np.flatnonzero(np.diff(codes[order])) + 1), key=lambda rows: rows[0])
        self.rows_by_id: dict[str, Integers] = {str(sample_ids[codes[rows[0]]]): rows for rows in row_groups}
        self._id_by_file = {self._make_path(sample_id): sample_id for sample_id in self.rows_by_id}

    def is_sample_id(self, cell: str) -> bool:
        return True

    def find_file(self, cell: str, hints: Sequence[str] = ()) -> Path:
        if (file := self._make_path(cell)) not in self._id_by_file:
            raise InputError("file_not_found", f"{cell}: there is no such {self._sample_column} in obs. Check the id.")
        return file

    def find_unlisted_files(self, listed_files: Sequence[Path]) -> list[Path]:
        return []

    def read_sample(self, file: Path) -> Sample:
        sample_id = self._id_by_file[file]
        sample = self._cohort.select_rows(self.rows_by_id[sample_id])
        return replace(sample, name=f"{self.directory.name}, {self._sample_column} {sample_id}")

    def _make_path(self, sample_id: str) -> Path:
        return self.directory / f"{quote(sample_id.strip('"'), safe=' +')}.h5ad"


def read_obs_table(
    cohort: AnnotatedSample,
    path: Path | None,
    *,
    roles: Sequence[str],
    column_names: Mapping[str, str],
    covariates: Sequence[str],
) -> ManifestTable:
    """Reduce the `obs` of `cohort` to one row per sample. Only the columns of `roles` and `covariates` are read.

    Args:
        cohort: All cells of the cohort.
        path: The h5ad file, or None for an in-memory AnnData.
        roles: The roles to read.
        column_names: The header that the user named for a role.
        covariates: The headers of the covariates.

    Returns:
        The table, whose errors name the columns that vary within a sample.
    """
    header = cohort.store.column_names
    column_names = {**column_names, **_find_sample_column(header, column_names)}
    locator = AnnDataLocator(path or Path(cohort.name), cohort, column_names["file"])
    role_indices, _ = find_columns(header, roles, column_names, covariates=covariates)
    role_by_index = {index: role for role, index in role_indices.items()}
    role_by_index |= {index: "covariate" for name in covariates for index in find_named_columns(header, name)}

    records = [[""] * len(header) for _ in locator.rows_by_id]
    errors = []
    for index, role in role_by_index.items():
        codes, categories = cohort.store.get_encoded_column(header[index])
        inconsistent_ids = []
        for (sample_id, rows), record in zip(locator.rows_by_id.items(), records, strict=True):
            values = categories[np.unique(codes[rows])]
            # One sample can span several sequencing batches.
            record[index] = " + ".join(values) if role == "batch" else values[0]
            if len(values) > 1 and role != "batch":
                inconsistent_ids.append(sample_id)
        if inconsistent_ids:
            errors.append(
                f"the obs column {header[index]} is the {role}, but differs between the cells of "
                f"{column_names['file']} {inconsistent_ids[0]}. Name the column of sample ids with "
                f"{format_option('sample')}, or choose another {role}."
            )
    return ManifestTable(
        grid=Grid(list(enumerate([header, *records])), "obs"),
        locator=locator,
        location_type="sample",
        location_ids={line: sample_id.strip('"') for line, sample_id in enumerate(locator.rows_by_id, 1)},
        inferred_columns=column_names,
        errors=errors,
        has_sample_files=False,
        version_stamp=path.stat().st_mtime_ns if path and path.is_file() else make_unique_stamp(),
    )


def _find_sample_column(header: Sequence[str], column_names: Mapping[str, str]) -> dict[str, str]:
    """Return the header of the `file` role. If there is no column of sample ids, each subject is one sample."""
    indices, errors = find_columns(header, ["file"], column_names)
    if errors and "file" in column_names:
        raise InputError("bad_manifest", describe_missing_column(header, column_names["file"]))
    if indices:
        return {"file": header[indices["file"]]}
    if not errors and (indices := find_columns(header, ["subject"], column_names)[0]):
        return dict.fromkeys(["file", "subject"], header[indices["subject"]])
    raise InputError(
        "bad_manifest",
        f"the column of sample ids cannot be identified among the obs columns ({', '.join(header) or 'none'}). "
        f"Name it with {format_option('sample', 'COLUMN')}.",
    )
