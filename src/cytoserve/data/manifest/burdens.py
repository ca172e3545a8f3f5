"""Parses a manifest's burden column, which contains fractions or percentages."""

from collections.abc import Sequence
from typing import Literal

from cytoserve.data.manifest.columns import PERCENT_PATTERN, make_header_key
from cytoserve.data.manifest.values import is_missing_value, make_text_key, parse_number
from cytoserve.errors import InputError, format_option

type BurdenUnit = Literal["fraction", "percent"]


def infer_burden_unit(header: str, title: str, texts: Sequence[str]) -> BurdenUnit:
    """Return the unit of the cells that have no percent sign.

    Args:
        header: The column's header.
        title: The text above the header row.
        texts: The column's cells.

    Raises:
        InputError: `bad_manifest` if the unit is ambiguous.
    """
    # Normalisation converts full-width percent signs.
    header_text = make_text_key(header)
    texts = [make_text_key(text) for text in texts]
    unitless_values = [number for text in texts if "%" not in text and (number := parse_number(text, ".,"))]
    if PERCENT_PATTERN.search(header_text) or not unitless_values:
        return "percent"
    if "fraction" in header_text:
        return "fraction"
    count_above_one = sum(number > 1 for number in unitless_values)
    if 2 * count_above_one > len(unitless_values):
        return "percent"
    if count_above_one:
        reason = f"most are below 1, but the maximum is {max(unitless_values):g}"
    elif any("%" in text and parse_number(text, ".,") for text in texts):
        reason = "only some have a percent sign"
    elif PERCENT_PATTERN.search(make_text_key(title)) or make_header_key(header) != "burden":
        reason = "none is above 1, and the header has no unit"
    else:
        return "fraction"
    raise InputError(
        "bad_manifest",
        f"the values of {header} could be fractions or percentages: {reason}. "
        f"Pass {format_option('burden_unit', 'fraction')} or {format_option('burden_unit', 'percent')}.",
    )


def parse_burden(text: str, unit: BurdenUnit) -> float | None:
    """Return the burden as a fraction, or None if it is missing. A percent sign in `text` overrides `unit`."""
    if is_missing_value(text) or text in ("-", "\u2013", "\u2014"):
        return None
    scale = 100 if "%" in make_text_key(text) or unit == "percent" else 1
    number = parse_number(text, ".,")
    if number is None or not 0 <= number <= scale:
        raise InputError("bad_manifest", f"the burden {text} is not a fraction from 0 to 1 or a percentage up to 100.")
    return float(f"{number / scale:.12g}")  # Rounded, so that 5.2% equals 0.052.
