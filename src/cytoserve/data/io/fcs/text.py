"""Parses the HEADER and TEXT segments of an FCS data set: its segment offsets and its keywords."""

import re
from dataclasses import dataclass

from cytoserve.data.io.text import LATIN_1_ERRORS
from cytoserve.data.limits import check_keyword_bytes
from cytoserve.errors import InputError

HEADER_BYTES = 58
_STANDARD_KEYWORD = rb" *+(?:\$[A-Z]\w*+|SPILL|SPILLOVER|TRANSFORMATION) *+"


def make_corrupt_error(cause: str) -> InputError:
    """Return the error `bad_fcs`, with `cause` followed by the remedy."""
    return InputError("bad_fcs", f"{cause}. The file is corrupt or incomplete: copy or export it again.")


def make_unsupported_error(cause: str) -> InputError:
    """Return the error `unsupported_fcs`, with `cause` followed by the remedy."""
    return InputError("unsupported_fcs", f"{cause}. Export the file as FCS 3.0 or 3.1 in list mode.")


@dataclass(frozen=True)
class TextSegment:
    """The metadata of one data set.

    Attributes:
        content: The file from this data set's HEADER onwards. All offsets are relative to its start.
        keywords: The values by upper-case keyword, including those of the supplemental TEXT segment.
        text_span: The offsets of the first and last byte of TEXT.
        header_data_span: The offsets of the first and last byte of DATA according to the HEADER, which has zeros
            for offsets above 99,999,999.
        is_appended: Whether the data set is a separate file that was appended, with no `$NEXTDATA` that points to it.
    """

    content: memoryview
    keywords: dict[str, str]
    text_span: tuple[int, int]
    header_data_span: tuple[int, int]
    is_appended: bool = False

    @property
    def version(self) -> str:
        return str(self.content[3:6], "ascii", errors="replace")

    def get_value(self, keyword: str) -> str:
        """Return the value of `keyword`, or `""` if it is missing."""
        return self.keywords.get(keyword, "")

    def get_integer(self, keyword: str) -> int | None:
        """Return the value of `keyword`, or None if it is missing or is not a non-negative integer."""
        return _parse_integer(self.get_value(keyword))

    def require_integer(self, keyword: str) -> int:
        """Return the value of `keyword`, or raise `bad_fcs` if it is missing or is not a non-negative integer."""
        if (number := self.get_integer(keyword)) is None:
            raise make_corrupt_error(f"the keyword {keyword} is missing or is not an integer")
        return number


def read_text_segment(content: memoryview) -> TextSegment:
    """Parse the data set whose HEADER is at the start of `content`."""
    text_first, text_last, data_first, data_last = (
        _parse_integer(str(content[offset : offset + 8], "latin-1").strip()) or 0 for offset in (10, 18, 26, 34)
    )
    if not HEADER_BYTES <= text_first < text_last <= len(content):
        raise make_corrupt_error("the offsets in the FCS header are not integers, or point outside the file")
    delimiter = bytes(content[text_first : text_first + 1])
    # If the end offset of TEXT is one too large, it would include the first byte of DATA.
    text_end = text_last if text_last == data_first else text_last + 1
    keywords = _parse_keywords(content[text_first + 1 : text_end], delimiter)
    supplement_first = _parse_integer(keywords.get("$BEGINSTEXT", "")) or 0
    supplement_last = _parse_integer(keywords.get("$ENDSTEXT", "")) or 0
    is_after_text = text_last <= supplement_first < supplement_last
    is_before_text = HEADER_BYTES <= supplement_first < supplement_last <= text_first
    if is_after_text or is_before_text:
        if supplement_last > len(content):
            raise make_corrupt_error("the supplemental TEXT segment extends past the end of the file")
        supplement = content[supplement_first : supplement_last + 1]
        if delimiter in (supplement[:1], supplement[-1:]):  # Partec instruments store a zip archive here instead.
            keywords = _parse_keywords(supplement, delimiter) | keywords
    return TextSegment(content, keywords, (text_first, text_last), (data_first, data_last))


def _parse_integer(value: str) -> int | None:
    match = re.fullmatch(r"\+?([0-9]{1,30})(?:\.0*)?", value)
    return int(match[1]) if match else None


def _parse_keywords(segment: memoryview, delimiter: bytes) -> dict[str, str]:
    """Parse keyword-value pairs. A doubled delimiter is literal in a value, and an empty value after a keyword.

    Some writers do not escape the delimiter in dates and paths. Parsing resynchronises at each standard keyword, so
    that such a value does not swap all later keywords and values.
    """
    check_keyword_bytes(len(segment))
    escaped = re.escape(delimiter)
    pair_pattern = re.compile(rb"([^%b]++)(?:%b((?:[^%b]++|%b%b)*+))?" % ((escaped,) * 5))
    boundary_pattern = rb"(?i)%b(?=%b%b)" % (escaped, _STANDARD_KEYWORD, escaped)
    keywords = {}
    for section in re.split(boundary_pattern, bytes(segment).rstrip(b" \0\r\n")):
        pairs = pair_pattern.findall(section)
        if len(pairs) == 2 and not pairs[1][1] and not section.endswith(delimiter):
            # One unescaped delimiter: keep `CD3/CD19` instead of truncating it to `CD3`.
            (keyword, value), (remainder, _) = pairs
            pairs = [(keyword, value + delimiter + remainder)]
        for keyword, value in pairs:
            keywords[_decode_field(keyword).upper()] = _decode_field(value.replace(delimiter * 2, delimiter))
    return keywords


def _decode_field(field: bytes) -> str:
    return field.decode(errors=LATIN_1_ERRORS).strip(" \0\t\r\n")
