"""Dot plot axes, which are linear in the transformed value and labelled in the file's units."""

import math
from dataclasses import dataclass

import numpy as np

from cytoserve.data.arrays import Floats
from cytoserve.preprocessing.transforms import Transform

# These three are fractions of the axis length.
MIN_LABEL_SPACING = 0.11
MIN_TICK_SPACING = 0.011
MARGIN_FRACTION = 0.03
_SUPERSCRIPT_DIGITS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


@dataclass(frozen=True)
class Axis:
    """One axis of a dot plot.

    Attributes:
        transform: The marker's transform.
        lower_limit: The transformed value at position 0.
        upper_limit: The transformed value at position 1.
    """

    transform: Transform
    lower_limit: float
    upper_limit: float

    @classmethod
    def from_values(cls, transform: Transform, transformed_values: Floats, marked_values: Floats) -> Axis:
        """Return an axis that covers quantiles 0.001 to 0.9998. Outliers lie on its edges, as on a cytometer.

        Args:
            transform: The transform that produced the values.
            transformed_values: [cells], for all plotted cells.
            marked_values: [marked cells]. Their quantiles are covered separately, so a rare population stays visible.
        """
        quantiles = [
            np.quantile(values, [0.001, 0.9998]) for values in (transformed_values[::3], marked_values) if len(values)
        ]
        lower_limit = float(np.min(quantiles))
        upper_limit = float(np.max(quantiles))
        if transform.kind == "none" and 0 < lower_limit < upper_limit / 2:
            lower_limit = 0
        margin = MARGIN_FRACTION * (upper_limit - lower_limit) or abs(upper_limit) or 1
        return cls(transform, lower_limit - margin, upper_limit + margin)

    def get_positions(self, transformed_values: Floats) -> Floats:
        """Map `transformed_values` linearly, so that the axis limits become 0 and 1."""
        return (transformed_values - self.lower_limit) / (self.upper_limit - self.lower_limit)

    def get_raw_value_position(self, raw_value: float) -> float:
        """Return the position of a value that is in the file's units."""
        return float(self.get_positions(self.transform(np.array([raw_value], np.float64)))[0])

    def compute_ticks(self) -> list[tuple[float, str]]:
        """Return the position and label of each tick. A minor tick has an empty label."""
        candidates = self._list_linear_ticks() if self.transform.kind == "none" else _list_decade_ticks()
        raw_values, labels = zip(*candidates, strict=True)
        positions = self.get_positions(self.transform(np.array(raw_values, np.float64))).tolist()
        ticks: list[tuple[float, str]] = []
        for position, label in zip(positions, labels, strict=True):
            distances = [(abs(position - tick_position), tick_label) for tick_position, tick_label in ticks]
            if 0 <= position <= 1 and all(distance > MIN_TICK_SPACING for distance, _ in distances):
                overlaps_label = any(tick_label and distance < MIN_LABEL_SPACING for distance, tick_label in distances)
                ticks.append((round(position, 4), "" if overlaps_label else label))
        return ticks

    def _list_linear_ticks(self) -> list[tuple[float, str]]:
        """Return values and labels at a step of 1, 2 or 5 times a power of 10, with at most 6 steps on the axis."""
        min_step = (self.upper_limit - self.lower_limit) / 6
        magnitude = 10.0 ** math.floor(math.log10(min_step))
        step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= min_step)
        multiples = range(math.floor(self.lower_limit / step), math.ceil(self.upper_limit / step) + 1)
        values = [step * multiple for multiple in multiples]
        return [(value, f"{value / 1000:g}K" if step >= 1000 and value else f"{value:g}") for value in values]


def _list_decade_ticks() -> list[tuple[float, str]]:
    """Return the values and labels of a logarithmic axis in priority order: zero, major ticks, minor ticks."""
    major_ticks: list[tuple[float, str]] = []
    minor_ticks: list[tuple[float, str]] = []
    for exponent in range(7, -1, -1):
        label = {0: "1", 1: "10"}.get(exponent, f"10{str(exponent).translate(_SUPERSCRIPT_DIGITS)}")
        for sign, prefix in ((1, ""), (-1, "-")):
            major_ticks.append((sign * 10.0**exponent, prefix + label))
            minor_ticks.extend((sign * digit * 10.0**exponent, "") for digit in range(9, 1, -1))
    return [(0.0, "0"), *major_ticks, *minor_ticks]
