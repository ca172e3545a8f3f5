"""Parses each FCS parameter's storage format, and the conversion from its stored values to scale values."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cytoserve.data.arrays import Floats
from cytoserve.data.io.fcs.text import TextSegment, make_corrupt_error, make_unsupported_error
from cytoserve.data.sample import Channel
from cytoserve.errors import InputError

FLOAT_BYTES = {"F": 4, "D": 8}


@dataclass(frozen=True)
class Parameter:
    """The encoding of one channel.

    The scale value of a stored x is `factor * exp(log_slope * x)` if `log_slope` is non-zero, and else `factor * x`.

    Attributes:
        channel: The detector and the marker.
        byte_count: The size of one value.
        is_float: Whether values are floats, as opposed to unsigned integers.
        mask: The bits that contain the value, or None if all do.
        factor: The inverse gain, the time step, or the offset of a logarithmic amplifier.
        log_slope: `ln(10) * decades / range` for a logarithmic amplifier, and else 0.
    """

    channel: Channel
    byte_count: int
    is_float: bool
    mask: int | None = None
    factor: float = 1.0
    log_slope: float = 0.0

    @property
    def is_scaled(self) -> bool:
        return self.factor != 1 or self.log_slope != 0

    def scale_values(self, stored: NDArray[Any], out: Floats) -> None:
        """Write the scale values of `stored`, which is already masked, to `out`."""
        linear = np.exp(stored * np.float64(self.log_slope)) if self.log_slope else stored
        np.multiply(linear, np.float64(self.factor), out=out)


def parse_byte_order(text: TextSegment) -> str:
    """Return `$BYTEORD` as numpy's `<` or `>`."""
    value = text.get_value("$BYTEORD")
    order = value.replace(" ", "").split(",")
    ascending = [str(index + 1) for index in range(len(order))]
    if order not in (ascending, ascending[::-1]):
        raise make_unsupported_error(f"the byte order ($BYTEORD) is {value[:20]!r}, neither little nor big-endian")
    return "<" if order == ascending else ">"


def parse_parameter(text: TextSegment, number: int, notes: list[str]) -> Parameter:
    """Parse the `$Pn` keywords of the 1-based parameter `number`. Ignored keywords are reported in `notes`."""
    prefix = f"$P{number}"
    marker = text.get_value(f"{prefix}S") or text.get_value(f"{prefix}ANALYTE") or None
    channel = Channel(text.get_value(f"{prefix}N") or marker or f"P{number}", marker)
    data_type = (text.get_value(f"{prefix}DATATYPE") or text.get_value("$DATATYPE")).upper()
    if data_type == "A":
        raise make_unsupported_error("the events are stored as ASCII text ($DATATYPE is A)")
    if data_type not in ("I", *FLOAT_BYTES):
        raise make_corrupt_error("the keyword $DATATYPE is missing or is not I, F or D")
    is_float = data_type in FLOAT_BYTES
    byte_count, mask = (FLOAT_BYTES[data_type], None) if is_float else _parse_integer_format(text, prefix)
    if is_time_parameter(text, number):
        return Parameter(channel, byte_count, is_float, mask, factor=_parse_time_step(text, notes))
    decades, offset = _parse_amplification(text, f"{prefix}E")
    if not decades:
        return Parameter(channel, byte_count, is_float, mask, factor=1 / (_get_number(text, f"{prefix}G") or 1))
    if is_float:
        notes.append("Some float channels are declared logarithmic ($PnE). Floats are read as stored.")
        return Parameter(channel, byte_count, is_float)
    if not (value_range := _get_number(text, f"{prefix}R")):
        raise make_corrupt_error(f"the logarithmic channel {channel} has no range ({prefix}R)")
    log_slope = math.log(10) * decades / value_range
    return Parameter(channel, byte_count, is_float, mask, factor=offset or 1, log_slope=log_slope)


def is_time_parameter(text: TextSegment, number: int) -> bool:
    """Return True if the 1-based parameter `number` is the acquisition time."""
    name = text.get_value(f"$P{number}N") or text.get_value(f"$P{number}S")
    return "time" in (name.lower(), text.get_value(f"$P{number}TYPE").lower())


def parse_range(text: TextSegment, number: int) -> float:
    """Return `$PnR` of the 1-based parameter `number`, or infinity if it is missing or invalid."""
    try:
        return _get_number(text, f"$P{number}R") or math.inf
    except InputError:
        return math.inf


def _parse_integer_format(text: TextSegment, prefix: str) -> tuple[int, int | None]:
    """Return the byte count of an integer parameter, and the mask that its range implies."""
    bit_count = text.require_integer(f"{prefix}B")
    if not 1 <= bit_count <= 64:
        raise make_unsupported_error(f"the file has integers of {bit_count} bits ({prefix}B)")
    byte_count = math.ceil(bit_count / 8)  # The FC 500 declares 10 bits and stores 16.
    value_range = math.ceil(_get_number(text, f"{prefix}R"))
    used_bits = min(bit_count, (value_range - 1).bit_length()) if value_range > 1 else bit_count
    return byte_count, (1 << used_bits) - 1 if used_bits < 8 * byte_count else None


def _parse_amplification(text: TextSegment, keyword: str) -> tuple[float, float]:
    """Return the decades and the offset of `$PnE`."""
    fields = text.get_value(keyword).split(",")
    if len(fields) == 4:  # Two numbers with decimal commas.
        fields = [".".join(fields[:2]), ".".join(fields[2:])]
    return _parse_number(fields[0], keyword), _parse_number(",".join(fields[1:]), keyword)


def _parse_time_step(text: TextSegment, notes: list[str]) -> float:
    try:
        return _get_number(text, "$TIMESTEP") or 1
    except InputError:
        notes.append("$TIMESTEP is not a number, so time is in the instrument's ticks.")
        return 1


def _get_number(text: TextSegment, keyword: str) -> float:
    return _parse_number(text.get_value(keyword), keyword)


def _parse_number(value: str, keyword: str) -> float:
    """Parse a finite, non-negative number. An empty `value` is 0."""
    try:
        number = float(value.replace(",", ".").strip() or 0)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise make_corrupt_error(f"the keyword {keyword} is {value[:20]!r}; expected a non-negative number")
    return number
