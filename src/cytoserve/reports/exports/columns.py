"""The channels of all export formats, with names that are valid in both FCS and Gating-ML."""

import re
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from cytoserve.data.arrays import Floats
from cytoserve.data.sample import Channel, Sample, Spillover
from cytoserve.errors import InputError
from cytoserve.preprocessing.compensation import compute_unmixing_matrix
from cytoserve.reports.case.samples import ReportSample

SCORE_COLUMN = "cytoserve_score"
CALL_COLUMN = "cytoserve_call"
SCORED_COLUMN = "cytoserve_scored"
GATE_COLUMN = "cytoserve_gate"
RESULT_COLUMNS = (SCORE_COLUMN, CALL_COLUMN, SCORED_COLUMN, GATE_COLUMN)


def get_result_columns(report_sample: ReportSample) -> dict[str, NDArray[np.generic]]:
    """Return [events] of values for each of `RESULT_COLUMNS`, in that order."""
    return {
        SCORE_COLUMN: report_sample.result.cell_scores,
        CALL_COLUMN: report_sample.marked_mask,
        SCORED_COLUMN: report_sample.scored_mask,
        GATE_COLUMN: report_sample.population_numbers,
    }


def sanitise_text(text: str) -> str:
    """Replace control characters, which XML forbids, and pad any `/` that would terminate an FCS keyword's value."""
    text = "".join(character if character.isprintable() else " " for character in text).strip().replace("/$", "/ $")
    prefix = " " if text.startswith("/") else ""
    suffix = " " if text.endswith("/") else ""
    return prefix + text + suffix


def get_exported_channels(sample: Sample) -> dict[int, Channel]:
    """Return the exported channels by their index in `sample`, omitting the result columns of an earlier export.

    Detector names are deduplicated, and characters that other FCS readers misparse are replaced by `_`.
    """
    channels: dict[int, Channel] = {}
    used_detectors = set[str]()
    for channel_index, channel in enumerate(sample.channels):
        if channel.detector in RESULT_COLUMNS:
            continue
        detector = sanitise_text(re.sub(r"[,$]|^\s*/|/\s*$", "_", channel.detector)) or "unnamed"
        while detector in used_detectors:
            detector += f"_{channel_index + 1}"
        used_detectors.add(detector)
        marker_name = sanitise_text(channel.name)
        channels[channel_index] = Channel(detector, None if marker_name in ("", detector) else marker_name)
    return channels


def read_original_events(report_sample: ReportSample, extra_column_count: int = 0) -> tuple[Floats, dict[int, Channel]]:
    """Read the uncompensated values of every numeric channel.

    Returns:
        A float32 matrix, [events, channels + extra_column_count], whose extra columns are uninitialised, and the
        exported channels by their index in the sample.
    """
    sample = report_sample.sample
    channels = {}
    for channel_index, channel in get_exported_channels(sample).items():
        with suppress(InputError):  # Skip a table column that is only partly numeric.
            sample.events.take(slice(0, 1), [channel_index])
            channels[channel_index] = channel
    events = np.empty((len(sample), len(channels) + extra_column_count), np.float32)

    def copy_block(rows: slice) -> None:
        events[rows, : len(channels)] = sample.events.take(rows, list(channels)).T

    report_sample.map_blocks(copy_block)
    return events, channels


def convert_spillover(sample: Sample, spillover: Spillover) -> Spillover:
    """Return `spillover` indexed by the exported detector names, whichever channel names it uses."""
    identity = np.eye(len(sample.channels))
    compensation_matrix = compute_unmixing_matrix(sample, range(len(identity)), spillover)
    differs_from_identity = (compensation_matrix != identity) | (compensation_matrix != identity).T
    channel_indices = [
        index
        for index, channel in enumerate(sample.channels)
        if differs_from_identity[index].any() or channel.detector in spillover.detectors
    ]
    # Adding 0.0 converts negative zeros.
    matrix = np.linalg.inv(compensation_matrix[np.ix_(channel_indices, channel_indices)]).T.round(12) + 0.0
    channels = get_exported_channels(sample)
    return Spillover([channels[index].detector for index in channel_indices], matrix.tolist())
