"""A sample: the events of one file, with its channels and metadata."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from cytoserve.data.arrays import Floats, Integers
from cytoserve.data.channel_names import make_name_key, split_header
from cytoserve.data.events import Events, SubsetEvents
from cytoserve.errors import InputError, format_option, select_remedy

type Strings = NDArray[np.object_]
"""An array of `str`. A missing value is the empty string."""

type Aliases = Mapping[str, Sequence[str]]
"""The other spellings of each marker."""

FINGERPRINT_EVENT_COUNT = 64
IDENTITY_TOLERANCE = 1e-5
"""Cytek's SpectroFlo writes an identity matrix with one off-diagonal entry of 0.000001."""
_ID_SUFFIXES = ("", "id", "ids", "name", "no", "num", "number", "idx", "index", "#", ":")
SAMPLE_COLUMN_KEYS = frozenset(
    ["origident", "mouseid", "animalid"]
    + [
        noun + suffix
        for noun in ("sample", "specimen", "subject", "patient", "donor", "participant", "individual")
        for suffix in _ID_SUFFIXES
    ]
)
FILE_COLUMN_KEYS = frozenset(
    ["$fil", "filescattered"]
    + [
        prefix + "file" + suffix
        for prefix in ("", "fcs", "omiq", "orig", "original", "source")
        for suffix in _ID_SUFFIXES
    ]
)
"""The name keys of the columns in which concatenation tools record each event's source file."""
MIN_BLOCK_AUTOCORRELATION = 0.5


@dataclass(frozen=True)
class Channel:
    """A column of a sample: a detector (`$PnN` in FCS) and, if the file names one, its marker (`$PnS`).

    `aliases` are the other names that the caller declared for it.
    """

    detector: str
    marker: str | None = None
    aliases: tuple[str, ...] = ()

    @classmethod
    def from_header(cls, header: str) -> Channel:
        """Parse a table's header, which is a marker, a detector or both."""
        return cls(*split_header(header))

    @property
    def name(self) -> str:
        return self.marker or self.detector

    def __str__(self) -> str:
        return self.detector if self.name == self.detector else f"{self.marker} ({self.detector})"


@dataclass(frozen=True)
class Spillover:
    """A spillover matrix: `matrix[i][j]` is the signal of dye i in detector j, relative to that in detector i."""

    detectors: list[str]
    matrix: list[list[float]]

    @property
    def is_identity(self) -> bool:
        return self.is_close_to_identity(IDENTITY_TOLERANCE)

    def is_close_to_identity(self, tolerance: float) -> bool:
        """Return True if the diagonal is 1, and no other entry exceeds `tolerance` in magnitude."""
        return all(
            math.isclose(value, row_index == column_index, rel_tol=1e-5, abs_tol=tolerance)
            for row_index, row in enumerate(self.matrix)
            for column_index, value in enumerate(row)
        )


@dataclass(frozen=True)
class UnusableSpillover(Spillover):
    """A placeholder for a matrix that is malformed or ambiguous. It is neither the identity nor invertible."""

    detectors: list[str] = field(default_factory=list)
    matrix: list[list[float]] = field(default_factory=lambda: [[np.nan]])
    cause: str = ""

    @property
    def error_message(self) -> str:
        """The error message: `cause`, and the remedy for the current interface."""
        return (
            f"{self.cause}. Export the file again with its matrix or, if its values are already compensated, "
            f"pass {format_option('compensated', True)}."
        )


@dataclass(frozen=True)
class DataSet:
    """A summary of one data set of an FCS file: its 1-based number, its event count (`$TOT`) and a label."""

    number: int
    events: int | None
    label: str

    def __str__(self) -> str:
        size = "" if self.events is None else f"{self.events:,} events"
        return f"#{self.number} ({', '.join(filter(None, [self.label, size]))})"


@dataclass(frozen=True, eq=False)
class Sample:
    """The events of one file or in-memory table. A format with further capabilities overrides the methods.

    Attributes:
        name: The name of the sample in messages.
        channels: One entry per column of `events`.
        events: The uncompensated scale values.
        spillover: The file's spillover matrix, if it has one.
        compensated: Whether the file or the caller declares every channel to be compensated.
        notes: Remarks from the reader on how it interpreted the file.
        content: The bytes that the sample was read from, or None for an in-memory table.
        text_columns: A lazy decoder for each string column of a table or each column of `obs`, such as `cell_type`.
        data_set: The 1-based number of this sample's data set in its file.
        data_sets: All data sets of the file, if it has more than one.
        raw_detectors: The detectors from which the instrument computed the file's unmixed channels.
    """

    name: str
    channels: list[Channel]
    events: Events
    spillover: Spillover | None = None
    compensated: bool = False
    notes: list[str] = field(default_factory=list)
    content: memoryview | None = None
    text_columns: Mapping[str, Callable[[], Strings]] = field(default_factory=dict)
    data_set: int = 1
    data_sets: list[DataSet] = field(default_factory=list)
    raw_detectors: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if not self.channels or len(self.events) == 0:
            raise InputError("empty_sample", "the event table is empty (0 events). Export it again, or exclude it.")

    def __len__(self) -> int:
        return len(self.events)

    @cached_property
    def sha256(self) -> str:
        """The digest of `content` (followed by `#2` for data set 2), or of the float32 events if `content` is None."""
        digest = hashlib.sha256()
        if self.content is not None:
            digest.update(self.content)
            digest.update(b"#%d" % self.data_set if self.data_set > 1 else b"")
            return digest.hexdigest()
        for channel_index in range(len(self.channels)):
            with suppress(InputError):  # No result can depend on an unreadable column.
                digest.update(self.read_channel(channel_index).tobytes())
        return digest.hexdigest()

    @cached_property
    def events_sha256(self) -> str:
        """A digest of evenly spaced events that is invariant to keywords, channel names and channel order."""
        rows = self.get_spaced_rows(FINGERPRINT_EVENT_COUNT)
        digest = hashlib.sha256(b"%d" % len(self))
        try:
            digest.update(np.sort(self.events.take(rows, range(len(self.channels))), axis=0).tobytes())
        except InputError:
            return self.sha256
        return digest.hexdigest()

    @property
    def is_sparse(self) -> bool:
        """Whether the values are stored as a sparse matrix."""
        return False

    @property
    def is_feature_matrix(self) -> bool:
        """Whether every channel is a feature, because the format stores annotations and embeddings separately."""
        return False

    def read_channel(self, channel_index: int) -> Floats:
        """Return the uncompensated values of one channel, as float32 [events]."""
        values: Floats = self.events.take(slice(None), [channel_index])[0]
        return values

    def get_spaced_rows(self, max_count: int) -> Integers:
        """Return at most `max_count` row indices, evenly spaced over the acquisition."""
        return np.linspace(0, len(self) - 1, min(max_count, len(self))).astype(np.int64)

    def read_block(self, rows: Integers, columns: Sequence[int] | Integers) -> Any:
        """Return the values as [rows, columns]: a CSR array if `events` is sparse, and otherwise a numpy array."""
        return self.events.take(rows, np.asarray(columns).tolist()).T

    def count_stored_values(self) -> int:
        """Return the number of values that the source stores, which excludes the zeros of a sparse matrix."""
        return len(self) * len(self.channels)

    def get_stored_matrix(self) -> tuple[Any, Integers] | None:
        """Return the feature matrix as stored, [events, channels], and its row indices in the source.

        Returns:
            None unless `is_feature_matrix` is true.
        """
        return None

    def select_rows(self, rows: Integers) -> Self:
        """Return a view of the events at the indices `rows`, with their text columns."""

        def read_subset(read_column: Callable[[], Strings]) -> Strings:
            return read_column()[rows]

        text_columns = {name: partial(read_subset, read_column) for name, read_column in self.text_columns.items()}
        return replace(self, events=SubsetEvents(self.events, rows), text_columns=text_columns)

    def add_aliases(self, aliases: Aliases) -> Self:
        """Return the sample in which a channel with any name of an entry of `aliases` also matches the others."""
        if not aliases:
            return self
        names_by_key: dict[str, list[str]] = {}
        for marker, spellings in aliases.items():
            for name in (marker, *spellings):
                names_by_key.setdefault(make_name_key(name), []).extend([marker, *spellings])
        channels = []
        for channel in self.channels:
            keys = map(make_name_key, dict.fromkeys([channel.name, channel.detector, str(channel)]))
            names = [name for key in keys for name in names_by_key.get(key, [])]
            channels.append(replace(channel, aliases=(*channel.aliases, *names)) if names else channel)
        return replace(self, channels=channels)

    def list_matrices(self) -> list[str]:
        """Return the names that `select_matrix` accepts."""
        return ["X"]

    def resolve_matrix_name(self, requested_name: str | None) -> str:
        """Return the full name of the matrix that the training option `matrix` selects, or of the default matrix.

        Raises:
            InputError: `bad_option` if `requested_name` is not None and the format has only one matrix.
        """
        if requested_name is not None:
            raise InputError("bad_option", f"{format_option('matrix')} applies only to h5ad files. Omit it.")
        return "X"

    def select_matrix(self, matrix_name: str) -> Self:
        """Return the sample with the values of the named matrix. A format with only one matrix ignores the name."""
        return self

    def check_single_sample(self, sample_column: str | None) -> None:
        """Raise `several_samples` if annotations, such as `sample_column`, assign the events to several samples.

        A cohort that is passed as one sample would otherwise get one confident prediction for many patients.
        """
        indices = {} if self.is_sparse else {channel.name: index for index, channel in enumerate(self.channels)}
        names = [*self.text_columns, *indices]
        id_columns = [name for name in names if name == sample_column or make_name_key(name) in SAMPLE_COLUMN_KEYS]
        # One sample can be acquired as several files, so a column of files counts only if there is none of samples.
        for name in id_columns or [name for name in names if make_name_key(name) in FILE_COLUMN_KEYS]:
            if name in self.text_columns:
                value_count = len(set(self.text_columns[name]()))
            else:
                value_count = _count_ids(self.read_channel(indices[name]))
            if value_count > 1:
                raise InputError(
                    "several_samples",
                    f"the column {name} has {value_count:,} values, so the data is not one sample. "
                    f"{self._get_pooling_remedy()} If it is one sample, remove the column.",
                )

    def _get_pooling_remedy(self) -> str:
        return select_remedy(
            python="Pass the events of each sample separately.",
            cli="Export one file per sample.",
            http="Send one file per sample.",
        )


def _count_ids(values: Floats) -> int:
    """Return the number of distinct `values`, or 1 if they are the random jitter of one id.

    FlowJo adds jitter to the ids of concatenated files. Several such ids form blocks, which are autocorrelated.
    """
    values = values[np.isfinite(values)]
    if len(values) == 0 or values.min() == values.max():
        return 1
    distinct_count = len(np.unique(values))
    if 2 * distinct_count <= len(values) or np.array_equal(values, np.round(values)):
        return distinct_count
    deviations = values - values.mean(dtype=np.float64)
    has_blocks = deviations[1:] @ deviations[:-1] > MIN_BLOCK_AUTOCORRELATION * (deviations @ deviations)
    return distinct_count if has_blocks else 1
