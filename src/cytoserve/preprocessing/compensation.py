"""Fluorescence compensation, applied exactly once to each sample."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cytoserve.data.arrays import NUMPY, Array, Floats, Namespace
from cytoserve.data.channel_names import is_compensated_name, make_name_key, split_pulse_feature
from cytoserve.data.channels import Marker, match_markers
from cytoserve.data.events import Rows
from cytoserve.data.sample import IDENTITY_TOLERANCE, Channel, Sample, Spillover, UnusableSpillover
from cytoserve.errors import InputError, format_option
from cytoserve.preprocessing.marker_selection import is_scatter

MAX_CONDITION_NUMBER = 1e6


@dataclass(frozen=True)
class Compensation:
    """A model's compensation policy.

    Attributes:
        rule: `required` if the training files needed compensation; `applied` if they had a matrix that was already
            applied; `if_present` to apply a file's matrix if it has one; or `never`.
        matrix: The lab's matrix, which overrides the matrix of each file.
        identity_tolerance: The largest off-diagonal entry of a matrix that counts as the identity.
    """

    rule: Literal["required", "if_present", "never", "applied"] = "if_present"
    matrix: Spillover | None = None
    identity_tolerance: float = IDENTITY_TOLERANCE

    def get_pending_matrix(self, sample: Sample, channel_indices: Sequence[int]) -> Spillover | None:
        """Return the matrix that must still be applied to the channels `channel_indices` of `sample`, or None.

        Raises:
            InputError: `bad_spillover` if the matrix is unusable or may already be applied, or `missing_spillover`.
        """
        detectors = [sample.channels[index].detector for index in channel_indices]
        if self.rule == "never" or sample.compensated or any(map(is_compensated_name, detectors)):
            return None
        spillover = self.matrix or sample.spillover
        if isinstance(spillover, UnusableSpillover):
            raise InputError("bad_spillover", spillover.error_message)
        if spillover is not None and not spillover.is_close_to_identity(self.identity_tolerance):
            channels = [sample.channels[index] for index in channel_indices]
            if not self._check_coverage(spillover, channels, sample):
                return None
            if self.rule == "applied":
                raise InputError(
                    "bad_spillover",
                    "the sample has a spillover matrix, and the matrices of the model's training files were already "
                    f"applied. If this one is too, pass {format_option('compensated', True)}. Otherwise export "
                    "compensated values.",
                )
            return spillover
        if self.rule == "required":
            raise InputError(
                "missing_spillover",
                "the sample has no spillover matrix, and the model's training files required one. Export it with its "
                f"matrix or, if its values are already compensated, pass {format_option('compensated', True)}.",
            )
        return None

    def _check_coverage(self, spillover: Spillover, channels: Sequence[Channel], sample: Sample) -> bool:
        """Return whether `spillover` concerns `channels`, or raise `missing_spillover` if it omits a stain."""
        covered_detectors = _find_covered_detectors(spillover, channels)
        covered_stems = {make_name_key(split_pulse_feature(detector)[0]) for detector in covered_detectors}
        for detector, counterpart in find_uncompensated_twins(spillover, channels).items():
            if make_name_key(split_pulse_feature(detector)[0]) not in covered_stems:
                raise _make_coverage_error(f"names {counterpart} but not {detector}, which the model uses")
        # `compute_unmixing_matrix` rejects a matrix whose detectors the sample lacks.
        if covered_detectors or len(_find_covered_detectors(spillover, sample.channels)) < len(spillover.detectors):
            return True
        if self.rule == "required" and not all(map(is_scatter, channels)):
            raise _make_coverage_error("names none of the model's channels")
        return False


def find_uncompensated_twins(spillover: Spillover, channels: Sequence[Channel]) -> dict[str, str]:
    """Map each detector of `channels` that `spillover` omits, such as `FITC-H`, to its twin there, such as `FITC-A`."""
    twin_by_stem = {make_name_key(split_pulse_feature(name)[0]): name for name in spillover.detectors}
    covered_detectors = _find_covered_detectors(spillover, channels)
    counterparts = {}
    for channel in channels:
        if channel.detector not in covered_detectors and not is_scatter(channel):
            stem, feature = split_pulse_feature(channel.detector)
            if feature in ("area", "height") and (counterpart := twin_by_stem.get(make_name_key(stem))):
                counterparts[channel.detector] = counterpart
    return counterparts


def _find_covered_detectors(spillover: Spillover, channels: Sequence[Channel]) -> set[str]:
    keys = set(map(make_name_key, spillover.detectors))
    return {
        channel.detector
        for channel in channels
        if keys & {make_name_key(channel.detector), make_name_key(channel.name)}
    }


def _make_coverage_error(cause: str) -> InputError:
    return InputError(
        "missing_spillover",
        f"the spillover matrix {cause}. Export the file with a matrix for the model's channels or, if their values "
        f"are already compensated, pass {format_option('compensated', True)}.",
    )


def compute_unmixing_matrix(sample: Sample, channel_indices: Sequence[int], spillover: Spillover) -> Floats:
    """Return the weights W, of shape [channel_indices, channels], for which `compensated = W @ measured`.

    W is a selection of the rows of `inv(S).T`, where S is `spillover` extended by the identity to all channels.

    Raises:
        InputError: `bad_spillover` if a detector of `spillover` has no unique channel, or S is ill-conditioned.
    """
    indices_by_key = defaultdict(list)
    for index, channel in enumerate(sample.channels):
        for key in {make_name_key(channel.detector), make_name_key(channel.name)}:
            indices_by_key[key].append(index)
    detector_indices = []
    for detector in spillover.detectors:
        key = make_name_key(detector)
        matches = indices_by_key[key]
        matches = [index for index in matches if make_name_key(sample.channels[index].detector) == key] or matches
        if len(matches) != 1 or matches[0] in detector_indices:
            cause = "has no unique channel" if matches else "is not a channel"
            raise InputError(
                "bad_spillover",
                f"the spillover matrix names {detector}, which {cause} of the sample, so the sample cannot be "
                "compensated. Export all channels, or export compensated values.",
            )
        detector_indices.append(matches[0])
    matrix = np.array(spillover.matrix)
    if not np.isfinite(matrix).all() or np.linalg.cond(matrix) > MAX_CONDITION_NUMBER:
        raise InputError("bad_spillover", "the spillover matrix cannot be inverted. Compute the compensation again.")
    weights = np.eye(len(sample.channels))
    weights[np.ix_(detector_indices, detector_indices)] = np.linalg.inv(matrix).T
    return weights[list(channel_indices)]


class Compensator:
    """Reads a sample's compensated intensities for `markers`, in blocks.

    One matrix product selects, orders and compensates the markers, and returns one contiguous row per marker.
    If `markers` is a subset of a panel, `panel_indices` has the full panel's channels, which decide on the matrix.

    Attributes:
        channel_indices: The index of each marker in the sample's channels.
        marker_rows: The row of each marker in the result of `read_measured`.
        applies_matrix: Whether a spillover matrix is applied.
    """

    def __init__(
        self, sample: Sample, markers: Sequence[Marker], compensation: Compensation, panel_indices: Sequence[int] = ()
    ) -> None:
        self._events = sample.events
        self.channel_indices = match_markers(markers, sample.channels)
        spillover = compensation.get_pending_matrix(sample, panel_indices or self.channel_indices)
        weights = None if spillover is None else compute_unmixing_matrix(sample, self.channel_indices, spillover)
        required_columns = self.channel_indices
        if weights is not None:
            required_columns = sorted({*required_columns, *np.flatnonzero(weights.any(axis=0)).tolist()})
        self._columns = sample.events.get_optimal_columns(required_columns)
        row_by_column = {column: row for row, column in enumerate(self._columns)}
        self.marker_rows = [row_by_column[column] for column in self.channel_indices]
        self._required_rows = [row_by_column[column] for column in required_columns]
        self._weights = None if weights is None else weights[:, self._columns].astype(np.float32)
        self.applies_matrix = weights is not None

    def read_measured(self, rows: Rows) -> Floats:
        """Return the uncompensated input of `compensate` for the events `rows`, as float32 [columns, rows]."""
        return self._events.take(rows, self._columns)

    def compensate(self, measured: Array, arrays: Namespace = NUMPY) -> Array:
        """Return a new float32 [markers, cells]. A cell is not finite if any required channel of it is not."""
        if self._weights is None:
            return arrays.make_contiguous(measured[self.marker_rows])
        weights = arrays.to_device(self._weights)
        with np.errstate(invalid="ignore", over="ignore"):
            linear = arrays.product(weights, measured)
            # 0 * NaN is NaN, so a non-finite value in an unused channel propagates to every row.
            if len(self._required_rows) < len(measured) and not arrays.xp.isfinite(linear[0]).all():
                linear = weights[:, self._required_rows] @ measured[self._required_rows]
        return linear

    def read_finite_cells(self, rows: Rows) -> Floats:
        """Return the compensated values [markers, cells] of the events among `rows` that are finite."""
        linear: Floats = self.compensate(self.read_measured(rows))
        return linear[:, np.isfinite(linear).all(axis=0)]
