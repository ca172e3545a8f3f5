"""Moves large arrays to memory-mapped files, so that a cohort need not fit in memory. FCS files are always mapped."""

import tempfile
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from cytoserve.data.events import ColumnEvents
from cytoserve.data.sample import Sample
from cytoserve.errors import UnavailableError

MIN_MAPPED_BYTES = 1 << 20


def write_mapped_array(chunks: Iterable[NDArray[Any]], dtype: DTypeLike) -> NDArray[Any]:
    """Concatenate `chunks` in a temporary file, and return a flat, read-only mapping of it.

    The file is unlinked before the function returns, so it does not outlive the array.
    """
    try:
        with tempfile.NamedTemporaryFile(prefix="cytoserve-") as file:
            for chunk in chunks:
                file.write(np.ascontiguousarray(chunk, dtype).data)
            file.flush()
            with pa.memory_map(file.name) as mapping:
                return np.frombuffer(mapping.read_buffer(), dtype)
    except OSError as error:
        raise UnavailableError(
            "no_scratch_space",
            f"a temporary file cannot be written ({error.strerror}). Set TMPDIR to a directory with free space.",
        ) from None


def map_sample_to_disk(sample: Sample) -> Sample:
    """Return `sample` with its table columns in a mapped file, if they total at least `MIN_MAPPED_BYTES`."""
    events = sample.events
    if not isinstance(events, ColumnEvents) or sum(column.nbytes for column in events.columns) < MIN_MAPPED_BYTES:
        return sample
    end_offsets = np.cumsum([column.nbytes for column in events.columns])
    buffer = write_mapped_array((np.ascontiguousarray(column).view(np.uint8) for column in events.columns), np.uint8)
    columns = [
        column_bytes.view(column.dtype).reshape(column.shape)
        for column_bytes, column in zip(np.split(buffer, end_offsets[:-1]), events.columns, strict=True)
    ]
    return replace(sample, events=replace(events, columns=columns))
