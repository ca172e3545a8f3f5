"""Decodes the DATA segment lazily, one requested block at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cytoserve.data.arrays import Floats
from cytoserve.data.events import ColumnEvents, Events, RowEvents, Rows
from cytoserve.data.io.fcs.parameters import Parameter

NUMPY_ITEM_SIZES = (1, 2, 4, 8)


def make_events(event_bytes: NDArray[np.uint8], parameters: Sequence[Parameter], byte_order: str) -> Events:
    """Return the fastest view that can decode `event_bytes`, which has the shape [events, bytes per event]."""
    dtypes = [_get_dtype(parameter, byte_order) for parameter in parameters]
    if len(set(dtypes)) == 1 and all(parameter.byte_count in NUMPY_ITEM_SIZES for parameter in parameters):
        matrix = event_bytes.view(dtypes[0])
        needs_conversion = any(parameter.is_scaled or parameter.mask for parameter in parameters)
        return ScaledEvents(matrix, parameters) if needs_conversion else RowEvents(matrix)
    ends = accumulate(parameter.byte_count for parameter in parameters)
    columns = [
        event_bytes[:, end - parameter.byte_count : end] for end, parameter in zip(ends, parameters, strict=True)
    ]
    return MixedTypeEvents(columns, parameters=parameters, byte_order=byte_order)


@dataclass(frozen=True)
class ScaledEvents(RowEvents):
    """Values of one dtype, of which some need a bit mask, a gain, a time step or a logarithmic conversion."""

    parameters: Sequence[Parameter]

    def take(self, rows: Rows, columns: Sequence[int]) -> Floats:
        stored = self.take_stored(rows, columns)
        parameters = [self.parameters[column] for column in columns]
        if any(parameter.mask for parameter in parameters):
            masks = [parameter.mask or np.iinfo(stored.dtype).max for parameter in parameters]
            # Broadcasting one mask is several times faster than one mask per row.
            stored = stored & np.array(masks[:1] if len(set(masks)) == 1 else masks, stored.dtype.type)[:, None]
        with np.errstate(over="ignore", invalid="ignore"):
            values = stored.astype(np.float32)
            for row, parameter in enumerate(parameters):
                if parameter.is_scaled:
                    parameter.scale_values(stored[row], values[row])
        return values


@dataclass(frozen=True, kw_only=True)
class MixedTypeEvents(ColumnEvents):
    """Values of several dtypes, or of a size that numpy does not support. Each column is uint8 [events, bytes]."""

    parameters: Sequence[Parameter]
    byte_order: str

    def take(self, rows: Rows, columns: Sequence[int]) -> Floats:
        values = np.empty((len(columns), len(self.columns[0][rows])), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            for column, output_row in zip(columns, values, strict=True):
                parameter = self.parameters[column]
                stored = self._decode_column(self.columns[column][rows], parameter)
                parameter.scale_values(stored & parameter.mask if parameter.mask else stored, output_row)
        return values

    def _decode_column(self, column_bytes: NDArray[np.uint8], parameter: Parameter) -> NDArray[Any]:
        dtype = _get_dtype(parameter, self.byte_order)
        if padding := dtype.itemsize - parameter.byte_count:
            column_bytes = np.pad(column_bytes, [(0, 0), (0, padding) if self.byte_order == "<" else (padding, 0)])
        return np.ascontiguousarray(column_bytes).view(dtype)[:, 0]


def _get_dtype(parameter: Parameter, byte_order: str) -> np.dtype[Any]:
    item_size = next(size for size in NUMPY_ITEM_SIZES if size >= parameter.byte_count)
    return np.dtype(f"{byte_order}{'f' if parameter.is_float else 'u'}{item_size}")
