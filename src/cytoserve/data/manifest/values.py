"""Parses the text of a manifest's cell as a name, a number or a missing value."""

import math
import re
import unicodedata
from collections.abc import Iterable

_MISSING_VALUE = re.compile(
    r"|n[./]?a\.?|<na>|nan|null|\?+|unknown|missing|pending|tbd|#n/a|#[a-z/0]+[!?]", re.IGNORECASE
)
_GROUPED_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}([,.' ])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_UNGROUPED_NUMBER = re.compile(r"[+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][+-]?\d+)?")


def normalise_text(text: str) -> str:
    """Remove format characters, redundant whitespace, and the `.0` that software appends to an integer."""
    visible_text = "".join(character for character in text if unicodedata.category(character) != "Cf")
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", " ".join(visible_text.split()))


def make_text_key(text: str) -> str:
    """Return a key that is equal for all spellings of a label, subject or tube."""
    return unicodedata.normalize("NFKC", normalise_text(text)).casefold()


def is_missing_value(text: str) -> bool:
    """Return True if `text` is empty, a placeholder such as `NA`, or a spreadsheet error value."""
    return _MISSING_VALUE.fullmatch(text.strip()) is not None


def is_ambiguous_number(text: str) -> bool:
    """Return True if the only mark in `text` could be a decimal mark or a thousands separator, as in `1,234`."""
    return _AMBIGUOUS_NUMBER.fullmatch(_normalise_number(text)) is not None


def find_decimal_marks(texts: Iterable[str]) -> set[str]:
    """Return the decimal marks of the unambiguous numbers in `texts`."""
    numbers = (_remove_grouping(_normalise_number(text)) for text in texts if not is_ambiguous_number(text))
    return {mark for number in numbers if _UNGROUPED_NUMBER.fullmatch(number) for mark in ".," if mark in number}


def parse_number(text: str, decimal_marks: str = ".") -> float | None:
    """Parse `text` as a finite number, ignoring a trailing percent sign.

    Returns:
        None if `text` is not a number, or is ambiguous (`1,234`) and its mark is not in `decimal_marks`.
    """
    text = _normalise_number(text)
    if not (ambiguous_match := _AMBIGUOUS_NUMBER.fullmatch(text)):
        text = _remove_grouping(text)
    elif ambiguous_match[1] not in decimal_marks:
        return None
    number = float(text.replace(",", ".")) if _UNGROUPED_NUMBER.fullmatch(text) else math.nan
    return number if math.isfinite(number) else None


def _normalise_number(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\u2212", "-").strip().removesuffix("%").strip()


def _remove_grouping(text: str) -> str:
    match = _GROUPED_NUMBER.fullmatch(text)
    return text.replace(match[1], "") if match else text
