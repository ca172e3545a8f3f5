"""Applies a fitted panel to a sample. Training and serving use the same code."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cytoserve.data.arrays import NUMPY, Array, Floats, Integers, Mask, Namespace
from cytoserve.data.cell_types import encode_cell_types
from cytoserve.data.events import Rows
from cytoserve.data.sample import Sample
from cytoserve.errors import InputError
from cytoserve.preprocessing.compensation import Compensator
from cytoserve.preprocessing.filters import TimeFilter
from cytoserve.preprocessing.panel import Panel
from cytoserve.preprocessing.scale import PROBE_EVENT_COUNT
from cytoserve.preprocessing.transforms import MAX_INTENSITY, TransformTable

MAX_NON_FINITE_FRACTION = 0.05
KNOWN_TYPE_STEP = "known_type"
_HASH_MULTIPLIER = 0x9E3779B1 - (1 << 32)
"""Knuth's multiplicative hash constant, about 2**32 divided by the golden ratio, as an int32."""


@dataclass(frozen=True)
class Block:
    """A preprocessed block of a sample's rows.

    Attributes:
        cells: Standardised float32 [markers, kept cells], with a last row of cell type indices if the panel has types.
        is_retained: Whether each requested row is in `cells`, or None if all are.
        remaining_counts: The number of rows left after each filter, in order.
        hashes: A hash of each requested row's measured values: a pseudo-random number independent of row order.
    """

    cells: Array
    is_retained: Mask | None
    remaining_counts: dict[str, int]
    hashes: NDArray[np.uint32]


class Preprocessor:
    """A panel's transforms and moments, loaded on the device of `arrays`."""

    def __init__(self, panel: Panel, arrays: Namespace = NUMPY) -> None:
        self.panel = panel
        self.arrays = arrays
        self._transform_table = TransformTable(panel.transforms, arrays)
        row_count = len(panel.markers) + len(panel.cleanup.channels)
        self._overflow_weights = arrays.to_device(
            np.full(row_count, np.finfo(np.float32).max / MAX_INTENSITY, np.float32)
        )
        self._means = arrays.to_device(np.array(panel.means, np.float32)[:, None])
        self._inverse_deviations = arrays.to_device(1 / np.array(panel.deviations, np.float32)[:, None])

    def standardise_cells(self, linear: Array) -> tuple[Array, Mask]:
        """Transform and standardise `linear` in place.

        Args:
            linear: Compensated, contiguous float32 [markers + clean-up channels, cells].

        Returns:
            The rows of the panel's markers, and whether each cell is finite and below `MAX_INTENSITY` in all rows.
        """
        with np.errstate(invalid="ignore", over="ignore"):
            # One product detects NaN, infinity and, by overflow, values above `MAX_INTENSITY`.
            is_finite = self.arrays.xp.isfinite(self._overflow_weights @ linear)
            cells = self._transform_table.apply(linear)[: len(self._means)]
            cells -= self._means
            cells *= self._inverse_deviations
            return cells, self.arrays.to_numpy(is_finite)


class PreparedSample:
    """A sample that has been validated against a panel. Its blocks can be read from any thread.

    Attributes:
        sample: The sample on the panel's matrix, with its counts normalised.
        unknown_types: The sample's cell types that the panel does not have. Their cells are excluded.

    Raises:
        InputError: If the sample's markers, matrix, compensation or scale do not match the panel.
    """

    def __init__(self, sample: Sample, preprocessor: Preprocessor) -> None:
        panel = preprocessor.panel
        sample.check_single_sample(panel.expression.sample_column)
        self.sample = sample = panel.expression.normalise_counts(panel.expression.select_matrix(sample))
        self._preprocessor = preprocessor
        self._cleanup = panel.cleanup
        self._compensator = Compensator(sample, [*panel.markers, *panel.cleanup.channels], panel.compensation)
        self._hash_rows = [self._compensator.marker_rows[index] for index in panel.hash_markers]
        probe = self._compensator.read_finite_cells(sample.get_spaced_rows(PROBE_EVENT_COUNT))
        panel.scale.check_intensities(probe)
        if panel.expression.levels is not None:
            panel.expression.levels.check_values(probe)
        self._type_indices = None
        self.unknown_types: list[str] = []
        if panel.cell_type_column is not None:
            self._type_indices, self.unknown_types = encode_cell_types(sample, panel.cell_type_column, panel.cell_types)
        self._time_filter = None
        if panel.cleanup.time is not None:
            times = sample.read_channel(self._compensator.channel_indices[panel.cleanup.time])
            self._time_filter = TimeFilter.fit(times, self._read_unfiltered)

    def read_block(self, rows: Rows) -> Block:
        """Compensate, filter, transform and standardise the events `rows`."""
        arrays = self._preprocessor.arrays
        measured_values = self._compensator.read_measured(rows)
        device_measured = arrays.to_device(measured_values)
        linear = self._compensator.compensate(device_measured, arrays)
        hashes = self._hash_cells(device_measured, arrays)  # Computed while the values are in the CPU cache.
        masks = []
        if self._cleanup.steps:
            raw_values = [measured_values[row] for row in self._compensator.marker_rows]
            masks = list(self._cleanup.compute_masks(raw_values, arrays.to_numpy(linear), self._time_filter))
        cells, is_retained = self._preprocessor.standardise_cells(linear)
        if self._type_indices is not None:
            masks.append((KNOWN_TYPE_STEP, self._type_indices[rows] >= 0))
            cells = arrays.xp.concatenate([cells, arrays.to_device(self._type_indices[rows][None])])
        remaining_counts = {"finite": int(np.count_nonzero(is_retained))}
        for step, mask in masks:
            is_retained = is_retained & mask
            remaining_counts[step] = int(np.count_nonzero(is_retained))
        if min(remaining_counts.values()) == len(is_retained):
            return Block(cells, None, remaining_counts, hashes)
        return Block(cells[:, arrays.to_device(is_retained)], is_retained, remaining_counts, hashes)

    def _read_unfiltered(self, rows: Integers) -> Floats:
        arrays = self._preprocessor.arrays
        measured_values = arrays.to_device(self._compensator.read_measured(rows))
        cells, is_finite = self._preprocessor.standardise_cells(self._compensator.compensate(measured_values, arrays))
        return arrays.to_numpy(cells)[:, is_finite]

    def _hash_cells(self, measured: Array, arrays: Namespace) -> NDArray[np.uint32]:
        # torch has no uint32 arithmetic. int32 wraps to the same bits.
        bits = measured.view(arrays.xp.int32)
        hashes = arrays.xp.ones(measured.shape[1], dtype=bits.dtype, device=arrays.device)
        for row in self._hash_rows:
            hashes += bits[row]
            hashes *= _HASH_MULTIPLIER
        return arrays.to_numpy(hashes).view(np.uint32)


def check_remaining_counts(event_count: int, remaining_counts: Mapping[str, int]) -> None:
    """Check that enough of a sample's `event_count` events passed the filters.

    Args:
        event_count: The number of events before filtering.
        remaining_counts: The sum of `Block.remaining_counts` over the sample.

    Raises:
        InputError: `not_finite` if over `MAX_NON_FINITE_FRACTION` of the events are not finite, or `no_cells_left`.
    """
    non_finite_count = event_count - remaining_counts["finite"]
    if remaining_counts["finite"] == 0 or non_finite_count > MAX_NON_FINITE_FRACTION * event_count:
        raise InputError(
            "not_finite",
            f"{non_finite_count:,} of {event_count:,} events are empty or not finite in a required channel, above the "
            f"limit of {MAX_NON_FINITE_FRACTION:.0%}. Export the file again.",
        )
    if remaining_counts.get(KNOWN_TYPE_STEP) == 0:
        raise InputError(
            "no_cells_left", "no cell has a type that the model knows. Use the type names of the training cohort."
        )
    if empty_steps := [step for step, count in remaining_counts.items() if count == 0]:
        raise InputError(
            "no_cells_left",
            f"no event is left after the step {empty_steps[0]}. Check the specimen, and the units of any gate.",
        )
