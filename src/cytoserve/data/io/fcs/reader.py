"""Reads an FCS file as a sample whose events are a view of the DATA segment."""

from cytoserve.data.io.fcs.data_segment import get_event_bytes
from cytoserve.data.io.fcs.data_sets import describe_data_sets, is_lmd_pair, read_text_segments, select_data_set
from cytoserve.data.io.fcs.decoding import make_events
from cytoserve.data.io.fcs.parameters import parse_byte_order, parse_parameter
from cytoserve.data.io.fcs.spillover import attach_spillover
from cytoserve.data.io.fcs.text import make_corrupt_error, make_unsupported_error
from cytoserve.data.limits import check_size
from cytoserve.data.sample import Sample


def read_fcs(content: memoryview, name: str, data_set: int | None = None) -> Sample:
    """Read the 1-based `data_set` of a list-mode FCS file. It can be None if the file has one sample.

    Raises:
        InputError: `bad_fcs`, `unsupported_fcs`, `several_samples`, `no_such_data_set` or `too_large`.
    """
    notes: list[str] = []
    segments = read_text_segments(content, notes)
    data_set = select_data_set(segments, data_set)
    text = segments[data_set - 1]
    if text.get_value("$MODE").upper() in ("C", "U"):
        raise make_unsupported_error("the file contains histograms instead of events ($MODE is not L)")
    channel_count = text.require_integer("$PAR")
    check_size(0, channel_count)
    if channel_count == 0:
        raise make_corrupt_error("the file has no channels ($PAR is 0)")
    parameters = [parse_parameter(text, number, notes) for number in range(1, channel_count + 1)]
    event_bytes = get_event_bytes(text, parameters)
    if text.get_value("$UNSTAINEDCENTERS"):
        notes.append("The file has the central values of unstained cells ($UNSTAINEDCENTERS). They are not subtracted.")
    is_lmd = is_lmd_pair(segments)
    if is_lmd:
        notes.append("The file has the same events twice: as displayed by the instrument (#1), and raw (#2).")
    sample = Sample(
        name,
        [parameter.channel for parameter in parameters],
        make_events(event_bytes, parameters, parse_byte_order(text)),
        notes=list(dict.fromkeys(notes)),
        content=content,
        data_set=data_set,
        data_sets=describe_data_sets(segments) if len(segments) > 1 else [],
    )
    return attach_spillover(sample, text, display_text=segments[0] if is_lmd and data_set == 2 else None)
