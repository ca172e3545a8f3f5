"""A sample's measurements, kept in the file's memory layout and read in blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from cytoserve.data.arrays import Floats, Integers

type Rows = slice | Integers


class Events(Protocol):
    """A read-only matrix with one row per event and one column per channel."""

    def __len__(self) -> int: ...

    def get_optimal_columns(self, required_columns: Sequence[int]) -> list[int]:
        """Return the columns to pass to `take`: `required_columns`, or a superset if that avoids a copy."""

    def take(self, rows: Rows, columns: Sequence[int]) -> Floats:
        """Return uncompensated scale values as float32 [columns, rows], possibly a read-only, unaligned view."""


@dataclass(frozen=True)
class RowEvents:
    """Events in a row-major `matrix` of shape [events, channels], as in an FCS file."""

    matrix: NDArray[Any]

    def __len__(self) -> int:
        return len(self.matrix)

    def get_optimal_columns(self, required_columns: Sequence[int]) -> list[int]:
        column_count = self.matrix.shape[1]
        return list(range(column_count)) if 2 * len(required_columns) >= column_count else list(required_columns)

    def take_stored(self, rows: Rows, columns: Sequence[int]) -> NDArray[Any]:
        """Return [columns, rows] in the dtype of `matrix`, without a copy if `columns` is every column in order."""
        block = self.matrix[rows].T
        return block if list(columns) == list(range(len(block))) else block[list(columns)]

    def take(self, rows: Rows, columns: Sequence[int]) -> Floats:
        with np.errstate(over="ignore", invalid="ignore"):
            return self.take_stored(rows, columns).astype(np.float32, copy=False)


@dataclass(frozen=True)
class ColumnEvents:
    """Events stored as one array per channel, as in a table."""

    columns: Sequence[NDArray[Any]]

    def __len__(self) -> int:
        return len(self.columns[0])

    def get_optimal_columns(self, required_columns: Sequence[int]) -> list[int]:
        return list(required_columns)

    def take(self, rows: Rows, columns: Sequence[int]) -> Floats:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.stack([self.columns[column][rows] for column in columns], dtype=np.float32)


@dataclass(frozen=True)
class SubsetEvents:
    """A view of the rows of `events` whose indices are in `rows`."""

    events: Events
    rows: Integers

    def __len__(self) -> int:
        return len(self.rows)

    def get_optimal_columns(self, required_columns: Sequence[int]) -> list[int]:
        return self.events.get_optimal_columns(required_columns)

    def take(self, rows: Rows, columns: Sequence[int]) -> Floats:
        return self.events.take(self.rows[rows], columns)


@dataclass(frozen=True)
class RowScaledEvents:
    """A view of `events` in which row i is multiplied by `factors[i]`."""

    events: Events
    factors: Floats

    def __len__(self) -> int:
        return len(self.events)

    def get_optimal_columns(self, required_columns: Sequence[int]) -> list[int]:
        return list(required_columns)

    def take(self, rows: Rows, columns: Sequence[int]) -> Floats:
        with np.errstate(invalid="ignore"):
            return self.events.take(rows, columns) * self.factors[rows]
