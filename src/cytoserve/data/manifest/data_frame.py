"""A pandas DataFrame as a manifest. Its columns of files can mix paths, sample ids and in-memory samples."""

import csv
import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, override
from urllib.parse import quote

import pandas as pd

from cytoserve.data.io.reading import Source, read_sample
from cytoserve.data.io.spreadsheet import Grid
from cytoserve.data.manifest.columns import find_columns
from cytoserve.data.manifest.files import FileLocator
from cytoserve.data.manifest.table import ManifestTable, make_unique_stamp
from cytoserve.data.manifest.values import make_text_key
from cytoserve.data.sample import Sample
from cytoserve.errors import InputError

FIRST_LINE = 2
"""The line number of the first row in the equivalent CSV file."""
SAMPLE_ID_PREFIXES = {"file": "row", "diagnostic_file": "diagnostic sample of row"}


class InMemoryLocator(FileLocator):
    """The `SampleLocator` for `sources`, by sample id. Any other cell is located as a file under `directory`."""

    def __init__(self, sources: Mapping[str, Source], directory: Path | None) -> None:
        super().__init__(None, directory)
        self._file_by_id = {sample_id: Path("<memory>", quote(sample_id, safe=" +")) for sample_id in sources}
        self._sources = {file: (sample_id, sources[sample_id]) for sample_id, file in self._file_by_id.items()}

    @override
    def is_sample_id(self, cell: str) -> bool:
        return cell in self._file_by_id or super().is_sample_id(cell)

    @override
    def find_file(self, cell: str, hints: Sequence[str] = ()) -> Path:
        return self._file_by_id.get(cell) or super().find_file(cell, hints)

    @override
    def find_unlisted_files(self, listed_files: Sequence[Path]) -> list[Path]:
        return []

    @override
    def read_sample(self, file: Path) -> Sample:
        if file not in self._sources:
            return super().read_sample(file)
        sample_id, source = self._sources[file]
        # A `Sample` is renamed too, because names must be unique within a cohort.
        return replace(read_sample(source, sample_id), name=sample_id)


def read_frame_table(
    frame: pd.DataFrame, directory: Path | None, *, column_names: Mapping[str, str], covariates: Sequence[str]
) -> ManifestTable:
    """Convert `frame` to the cells of the equivalent CSV file, without modifying it.

    Named index levels count as columns. Messages identify a row by its index label, or by its position if the labels
    are not unique. An in-memory sample gets the id `row LABEL`, or `diagnostic sample of row LABEL`.
    """
    row_labels = _get_row_labels(frame)
    columns = [
        frame.index.get_level_values(level).to_series(name=name)
        for level, name in enumerate(frame.index.names)
        if name is not None and name not in frame.columns
    ]
    columns += [column for _, column in frame.items()]
    header = [str(column.name).strip() for column in columns]
    if not any(header):
        raise InputError("bad_manifest", "the DataFrame has no named columns. Add columns, and one row per sample.")
    role_indices, _ = find_columns(header, list(SAMPLE_ID_PREFIXES), column_names, covariates=covariates)
    id_prefixes = {index: SAMPLE_ID_PREFIXES[role] for role, index in role_indices.items()}

    sources: dict[str, Source] = {}
    column_texts = []
    for column_index, column in enumerate(columns):
        objects = {position: value for position, value in enumerate(column) if not _is_scalar(value)}
        texts = _format_column(column, blank_positions=list(objects))
        if column_index in id_prefixes:
            for position, source in objects.items():
                texts[position] = f"{id_prefixes[column_index]} {row_labels[position]}"
                sources[texts[position]] = source
        column_texts.append(texts)
    records = enumerate(zip(*column_texts, strict=True), FIRST_LINE)
    return ManifestTable(
        grid=Grid([(1, header), *((line, list(cells)) for line, cells in records if any(cells))]),
        locator=InMemoryLocator(sources, directory) if sources else FileLocator(None, directory),
        location_type="row",
        location_ids=dict(enumerate(row_labels, FIRST_LINE)),
        has_sample_files=not sources,
        version_stamp=make_unique_stamp() if sources else 0,
    )


def _get_row_labels(frame: pd.DataFrame) -> list[str]:
    labels = [" ".join(str(label).replace('"', " ").split()) for label in frame.index]
    if all(labels) and len(set(map(make_text_key, labels))) == len(labels):
        return labels
    return [str(position) for position in range(len(labels))]


def _is_scalar(value: Any) -> bool:
    return isinstance(value, os.PathLike) or (pd.api.types.is_scalar(value) and not isinstance(value, bytes))


def _format_column(column: pd.Series, blank_positions: Sequence[int]) -> list[str]:
    """Return the stripped cells that `to_csv` writes for `column`, with empty cells at `blank_positions`."""
    if blank_positions:
        values = column.to_numpy(object, copy=True)
        values[blank_positions] = None
        column = pd.Series(values, dtype=object, name=column.name)
    text = column.to_csv(header=False, index=False)
    try:
        return ["".join(fields).strip() for fields in csv.reader(io.StringIO(text, newline=""))]
    except csv.Error as error:
        raise InputError("bad_manifest", f"the column {column.name} cannot be read ({error}). Drop it.") from None
