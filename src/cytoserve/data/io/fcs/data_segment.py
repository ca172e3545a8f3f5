"""Locates the DATA segment. Both the HEADER and the TEXT segment declare its offsets, and either can be wrong."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cytoserve.data.io.fcs.decoding import make_events
from cytoserve.data.io.fcs.parameters import Parameter, is_time_parameter, parse_byte_order, parse_range
from cytoserve.data.io.fcs.text import HEADER_BYTES, TextSegment, make_corrupt_error
from cytoserve.data.limits import check_size

CHECKSUM_BYTES = 8
PROBE_EVENT_COUNT = 4096
MAX_VIOLATION_FRACTION = 0.01
FLOAT_RANGE_FACTOR = 16
"""Compensated floats can exceed `$PnR`, but not by the orders of magnitude that misaligned bytes give."""
MIN_FLOAT_MAGNITUDE = 1e-20

type Span = tuple[int, int]
"""The offsets of a segment's first and last byte."""


def get_event_bytes(text: TextSegment, parameters: Sequence[Parameter]) -> NDArray[np.uint8]:
    """Return a view of the DATA segment, of shape [events, bytes per event].

    Raises:
        InputError: `bad_fcs` if no declared span fits the events, or two equally plausible spans disagree.
    """
    bytes_per_event = sum(parameter.byte_count for parameter in parameters)
    keyword_span = (text.get_integer("$BEGINDATA") or 0, text.get_integer("$ENDDATA") or 0)
    spans = [span for span in (text.header_data_span, keyword_span) if span[0] >= HEADER_BYTES]
    if not spans and text.get_integer("$TOT") != 0:
        raise make_corrupt_error("neither the header nor the keywords have the offsets of the DATA segment")
    if text.version == "2.0" and not text.get_value("$TOT"):  # `$TOT` is optional in FCS 2.0.
        first, last = spans[0]
        event_count = max(last + 1 - first, 0) // bytes_per_event
    else:
        event_count = text.require_integer("$TOT")
    check_size(event_count, 0)
    if event_count == 0:
        return np.empty((0, bytes_per_event), np.uint8)

    byte_count = event_count * bytes_per_event
    ranks = {span: _rank_span(text, span, byte_count) for span in spans if _is_valid_span(text, span, byte_count)}
    if not ranks:
        first, last = max(spans, key=lambda span: span[1])
        stored_count = max(min(last + 1, len(text.content)) - first, 0) // bytes_per_event
        if stored_count == event_count:
            raise make_corrupt_error("the offsets of the DATA segment do not match its events")
        raise make_corrupt_error(f"$TOT declares {event_count} events but the DATA segment has {stored_count}")
    readings = {
        first: np.frombuffer(text.content, np.uint8, byte_count, first).reshape(event_count, bytes_per_event)
        for first, _ in ranks
    }
    if len(readings) == 1:
        return readings.popitem()[1]
    violations = {first: _measure_violations(text, parameters, reading) for first, reading in readings.items()}
    criteria = [
        {first for first, fraction in violations.items() if fraction <= MAX_VIOLATION_FRACTION},
        {first for (first, _), rank in ranks.items() if rank == min(ranks.values())},
        {first for first, fraction in violations.items() if fraction == 0},
    ]
    for starts in criteria:
        if len(starts) == 1:
            return readings[starts.pop()]
    raise make_corrupt_error(
        f"the header and the keywords disagree on the start of the DATA segment, {min(readings)} or {max(readings)}, "
        "and the events do not show which is correct"
    )


def _measure_violations(text: TextSegment, parameters: Sequence[Parameter], event_bytes: NDArray[np.uint8]) -> float:
    """Return the largest fraction, over the channels, of events that are outside `$PnR` or whose time decreases."""
    rows = np.linspace(0, len(event_bytes) - 1, min(PROBE_EVENT_COUNT, len(event_bytes))).astype(np.int64)
    unscaled_parameters = [replace(parameter, mask=None, factor=1.0, log_slope=0.0) for parameter in parameters]
    events = make_events(event_bytes[rows], unscaled_parameters, parse_byte_order(text))
    fractions = []
    for index, values in enumerate(events.take(slice(None), range(len(parameters)))):
        magnitudes = np.abs(values)
        is_valid = np.isfinite(values) & ((values == 0) | (magnitudes > MIN_FLOAT_MAGNITUDE))
        if is_time_parameter(text, index + 1):  # Many instruments count time beyond its `$PnR`.
            is_valid[1:] &= values[1:] >= values[:-1]
        else:
            factor = FLOAT_RANGE_FACTOR if parameters[index].is_float else 1
            is_valid &= magnitudes <= np.float64(factor * parse_range(text, index + 1))
        fractions.append(1 - is_valid.mean())
    return float(max(fractions))


def _is_valid_span(text: TextSegment, span: Span, byte_count: int) -> bool:
    first, last = span
    end = first + byte_count
    overlaps_text = first < text.text_span[1] and end > text.text_span[0]
    if end > len(text.content) or overlaps_text:
        return False
    # Many writers are off by one in the end offset, and some pad the segment with zeros or spaces.
    padding = np.frombuffer(text.content[end : last + 1], np.uint8)
    return abs(last + 1 - end) <= 1 or (len(padding) > 0 and padding.min() == padding.max() and padding[0] in (0, 32))


def _rank_span(text: TextSegment, span: Span, byte_count: int) -> tuple[bool, int]:
    """Return a sort key that prefers events that end at the end of the file, and then a span of the exact size."""
    first, last = span
    trailing_bytes = len(text.content) - first - byte_count
    return trailing_bytes not in (0, CHECKSUM_BYTES), abs(last + 1 - first - byte_count)
