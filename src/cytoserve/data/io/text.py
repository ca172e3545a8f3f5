"""Decodes delimited text and splits it into records, for sample tables, spreadsheets and cell labels alike.

A separator cannot be identified from character counts: titles, decimal commas and free text all contain candidates.
`detect_separators` therefore returns every candidate, and each reader keeps the one whose records fit its schema.
"""

import codecs
import csv
import io
from collections.abc import Iterator

SHEET_SEPARATORS = ",;\t|"
NUMERIC_TABLE_SEPARATORS = "\t;,| "
"""The comma ranks lower in a numeric table, where it can be the decimal mark."""
LATIN_1_ERRORS = "cytoserve.latin-1"
"""A codec error handler that reads invalid bytes as Latin-1, so that distinct marker names stay distinct."""


def _decode_as_latin_1(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("latin-1"), error.end


codecs.register_error(LATIN_1_ERRORS, _decode_as_latin_1)


def decode_text(content: bytes, errors: str = "replace") -> str:
    """Decode `content` as UTF-8, or as UTF-16 if it starts with that byte order mark. The mark is removed."""
    import webencodings  # Binary formats do not need it.

    text: str = webencodings.decode(content, "utf-8", errors)[0]
    return text


def detect_separators(text: str, separators: str = SHEET_SEPARATORS, default: str = ",") -> list[str]:
    """Return the `separators` that occur in `text`, in order. `default` is always included, for a single column."""
    return [separator for separator in separators if separator == default or separator in text]


def split_records(text: str, separator: str, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Yield the 1-based number of each record's last line, and its fields.

    Raises:
        csv.Error: If a field is too long or, with `strict`, a quotation mark is misplaced or unclosed.
    """
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=strict)
    for fields in reader:
        yield reader.line_num, fields
