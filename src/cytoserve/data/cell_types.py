"""Reads the type of each cell from a column of `obs` or of a table."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from cytoserve.data.arrays import Floats, Integers
from cytoserve.data.channel_names import make_name_key
from cytoserve.data.manifest.values import make_text_key
from cytoserve.data.sample import Sample, Strings
from cytoserve.errors import InputError, format_option, prefix_errors

MAX_CELL_TYPES = 250
DEFAULT_COLUMN_PATTERNS = (r"celltypes?", r"celltype(name|label|annotation)s?|(cell)?annotations?|(cell)?population")
"""Patterns for name keys. The second applies only if no column matches the first."""


def choose_cell_type_column(samples: Sequence[Sample], requested_column: str | None) -> str | None:
    """Return `requested_column` as the first sample spells it, or else a default column that all samples have.

    Raises:
        InputError: `missing_cell_types` if a sample does not have exactly one `requested_column`.
    """
    if requested_column is not None:
        for sample in samples:
            with prefix_errors(sample.name):
                _resolve_column(sample, requested_column)
        return _resolve_column(samples[0], requested_column)
    for pattern in DEFAULT_COLUMN_PATTERNS:
        if matches := [name for name in _list_columns(samples[0]) if re.fullmatch(pattern, make_name_key(name))]:
            is_usable = len(matches) == 1 and all(_match_columns(sample, matches[0]) for sample in samples)
            return matches[0] if is_usable else None
    return None


def read_cell_types(sample: Sample, column: str) -> Strings:
    """Return the type of each event as a string, in file order. A missing type is the empty string."""
    name = _resolve_column(sample, column)
    if name in sample.text_columns:
        return sample.text_columns[name]()
    channel_index = [channel.name for channel in sample.channels].index(name)
    numbers, codes = np.unique(sample.read_channel(channel_index), return_inverse=True)
    types: Strings = np.array(["" if np.isnan(number) else f"{number:.8g}" for number in numbers], object)[codes]
    return types


def collect_cell_types(samples: Sequence[Sample], column: str) -> list[str]:
    """Return the sorted cell types of the training `samples`, with one spelling of each."""
    spellings = sorted({name for sample in samples for name in _factorise_types(sample, column)[0]}, reverse=True)
    types = sorted({make_text_key(name): name for name in spellings if make_text_key(name)}.values())
    if not 0 < len(types) <= MAX_CELL_TYPES:
        raise InputError(
            "bad_cell_types",
            f"the column {column} has {len(types):,} cell types, but must have 1 to {MAX_CELL_TYPES}. Name another "
            f"column with {format_option('cell_type')}.",
        )
    return types


def encode_cell_types(sample: Sample, column: str, known_types: Sequence[str]) -> tuple[Floats, list[str]]:
    """Return each event's index in `known_types` as float32, or -1 for an unknown type, and the unknown types."""
    names, codes = _factorise_types(sample, column)
    index_by_key = {make_text_key(name): index for index, name in enumerate(known_types)}
    indices = np.array([index_by_key.get(make_text_key(name), -1) for name in names], np.float32)
    return indices[codes], sorted(name for name, index in zip(names, indices, strict=True) if index < 0)


def _factorise_types(sample: Sample, column: str) -> tuple[list[str], Integers]:
    encoded_types = pa.array(read_cell_types(sample, column), pa.string()).dictionary_encode()
    return encoded_types.dictionary.to_pylist(), encoded_types.indices.to_numpy()


def _list_columns(sample: Sample) -> list[str]:
    """Return the text columns and the channels, which include numeric types such as cluster numbers."""
    return [*sample.text_columns, *(channel.name for channel in sample.channels)]


def _match_columns(sample: Sample, column: str) -> list[str]:
    if column in sample.text_columns:
        return [column]
    matches = [name for name in _list_columns(sample) if make_name_key(name) == make_name_key(column)]
    return [name for name in matches if name == column] or list(dict.fromkeys(matches))


def _resolve_column(sample: Sample, column: str) -> str:
    matches = _match_columns(sample, column)
    if len(matches) != 1:
        raise InputError(
            "missing_cell_types",
            f"the sample needs exactly one column of cell types named {column}. "
            f"Its text columns are: {', '.join(sample.text_columns) or 'none'}.",
        )
    return matches[0]
