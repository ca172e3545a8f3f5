"""Reads the linked list of data sets in an FCS file, and selects one."""

import re
from collections.abc import Sequence
from dataclasses import replace

from cytoserve.data.io.fcs.text import TextSegment, read_text_segment
from cytoserve.data.limits import check_data_set_count
from cytoserve.data.sample import DataSet
from cytoserve.errors import InputError, LimitError, select_remedy

LABEL_KEYWORDS = ("$WELLID", "GTI$WELL", "$SMNO", "GTI$SAMPLEID", "TUBE NAME", "$SRC", "$BTIM")
MAX_LABEL_LENGTH = 60
MAX_LISTED_DATA_SETS = 6
_HEADER_PATTERN = re.compile(rb"FCS[1-3]\.[0-9] {4}[ 0-9]{16}")


def read_text_segments(content: memoryview, notes: list[str]) -> list[TextSegment]:
    """Return the TEXT segment of each data set, also of appended files. A dangling `$NEXTDATA` is added to `notes`."""
    segments = [read_text_segment(content)]
    while True:
        next_segment = None
        if next_offset := segments[-1].get_integer("$NEXTDATA"):
            next_segment = _read_next_segment(segments[-1], next_offset, content)
            if next_segment is None:
                notes.append(f"$NEXTDATA of data set #{len(segments)} does not point to a readable data set.")
        if (next_segment := next_segment or _read_appended_segment(segments[-1])) is None:
            return segments
        segments.append(next_segment)
        check_data_set_count(len(segments))


def is_lmd_pair(segments: Sequence[TextSegment]) -> bool:
    """Return True for a Beckman Coulter LMD file, which has its events twice: displayed in FCS 2.0, raw in FCS 3."""
    if [segment.version[:1] for segment in segments] != ["2", "3"] or segments[1].is_appended:
        return False
    return segments[0].get_integer("$TOT") == segments[1].get_integer("$TOT")


def describe_data_sets(segments: Sequence[TextSegment]) -> list[DataSet]:
    """Summarise each data set. Its label is the first non-empty value among `LABEL_KEYWORDS`."""
    data_sets = []
    for number, segment in enumerate(segments, 1):
        label = next(filter(None, map(segment.get_value, LABEL_KEYWORDS)), "")
        data_sets.append(DataSet(number, segment.get_integer("$TOT"), label[:MAX_LABEL_LENGTH]))
    return data_sets


def select_data_set(segments: Sequence[TextSegment], number: int | None) -> int:
    """Return the 1-based number of the data set to read.

    Raises:
        InputError: `several_samples` if `number` is None and the file has several samples, or `no_such_data_set`.
    """
    if number is None and len(segments) > 1 and not is_lmd_pair(segments):
        descriptions = [str(data_set) for data_set in describe_data_sets(segments[:MAX_LISTED_DATA_SETS])]
        if len(segments) > MAX_LISTED_DATA_SETS:
            descriptions.append("...")
        path_remedy = "Select one by appending its number to the path, as in file.fcs#2, or export one file per sample."
        http_remedy = "Select one with the data_set parameter, as in data_set=2, or export one file per sample."
        remedy = select_remedy(python=path_remedy, cli=path_remedy, http=http_remedy)
        raise InputError(
            "several_samples", f"the file contains {len(segments)} samples: {', '.join(descriptions)}. {remedy}"
        )
    return validate_data_set_number(number, len(segments))


def validate_data_set_number(number: int | None, data_set_count: int) -> int:
    """Return `number`, or 1 for None. Raise `no_such_data_set` unless it is from 1 to `data_set_count`."""
    if number is not None and not 1 <= number <= data_set_count:
        raise InputError("no_such_data_set", f"the file has no data set #{number}. The last is #{data_set_count}.")
    return number or 1


def _read_next_segment(segment: TextSegment, offset: int, content: memoryview) -> TextSegment | None:
    # The standard makes `offset` relative to this data set, but some writers make it relative to the file.
    for remainder in (segment.content[offset:], content[offset:]):
        if bytes(remainder[:3]) == b"FCS" and len(segment.content) - len(remainder) >= segment.text_span[1]:
            try:
                return read_text_segment(remainder)
            except LimitError:
                raise
            except InputError:
                continue
    return None


def _read_appended_segment(segment: TextSegment) -> TextSegment | None:
    """Return the data set whose HEADER follows the TEXT and DATA of `segment`, if there is one."""
    data_ends = [end for end in (segment.header_data_span[1], segment.get_integer("$ENDDATA")) if end]
    search_start = max(segment.text_span[1], min(data_ends, default=0))
    match = _HEADER_PATTERN.search(segment.content, min(search_start, len(segment.content)))
    return replace(read_text_segment(segment.content[match.start() :]), is_appended=True) if match else None
