"""Export of per-cell scores as Parquet files."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from cytoserve.engine.result import SampleResult
from cytoserve.errors import InputError, format_option
from cytoserve.files import report_write_errors


def get_score_paths(
    input_paths: Iterable[Path], output_directory: Path, other_input_paths: Iterable[Path] = ()
) -> dict[Path, Path]:
    """Map each of `input_paths` to `output_directory/<stem>.parquet`.

    Inputs with the same stem retain their relative directories, and also their suffixes if they are in one directory.

    Raises:
        InputError: `bad_option` if an output path is one of `input_paths` or `other_input_paths`.
    """
    resolved_paths = {input_path: input_path.resolve() for input_path in input_paths}
    paths_by_stem: dict[str, set[Path]] = {}
    for input_path, resolved_path in resolved_paths.items():
        paths_by_stem.setdefault(input_path.stem.casefold(), set()).add(resolved_path)
    output_paths = {}
    for input_path, resolved_path in resolved_paths.items():
        directory_counts = Counter(path.parent for path in paths_by_stem[input_path.stem.casefold()])
        name = resolved_path.name if directory_counts[resolved_path.parent] > 1 else input_path.stem
        subdirectory = resolved_path.parent.relative_to(os.path.commonpath(list(directory_counts)))
        output_paths[input_path] = output_directory / subdirectory / f"{name}.parquet"
    protected_paths = {*resolved_paths.values(), *(path.resolve() for path in other_input_paths)}
    if collisions := {path.resolve() for path in output_paths.values()} & protected_paths:
        raise InputError(
            "bad_option",
            f"The cell scores would overwrite the input file {collisions.pop()}. "
            f"Set {format_option('cells')} to another directory.",
        )
    return output_paths


def write_scores(sample_result: SampleResult, path: Path) -> None:
    """Write the per-cell columns of `sample_result` to a Parquet file at `path`."""
    with report_write_errors(path):
        pq.write_table(pa.table(sample_result.get_cell_columns()), path, use_dictionary=False)
