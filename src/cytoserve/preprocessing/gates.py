"""One-dimensional gates: an open interval of one marker, in the file's units after compensation."""

import math
import re
from dataclasses import dataclass

from cytoserve.data.arrays import Floats, Mask
from cytoserve.errors import InputError

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


@dataclass(frozen=True)
class Gate:
    """The events with `lower_bound < marker < upper_bound`. A bound of None is infinite."""

    marker: str
    lower_bound: float | None = None
    upper_bound: float | None = None

    @classmethod
    def parse(cls, text: str) -> Gate:
        """Parse `MARKER>LOW`, `MARKER<HIGH` or `LOW<MARKER<HIGH`, or raise `bad_option`."""
        if match := re.fullmatch(rf"\s*({_NUMBER})\s*<\s*([^<>=]+?)\s*<\s*({_NUMBER})\s*", text):
            if float(match[1]) < float(match[3]):
                return cls(match[2], float(match[1]), float(match[3]))
        elif match := re.fullmatch(rf"\s*([^<>=]+?)\s*([<>])\s*({_NUMBER})\s*", text):
            return cls(match[1], float(match[3])) if match[2] == ">" else cls(match[1], None, float(match[3]))
        raise InputError("bad_option", f"'{text}' is not a gate. Write 'CD45>1000', 'SSC-A<9e4' or '200<CD19<5000'.")

    def __str__(self) -> str:
        if self.upper_bound is None:
            return f"{self.marker}>{self.lower_bound:g}"
        prefix = "" if self.lower_bound is None else f"{self.lower_bound:g}<"
        return f"{prefix}{self.marker}<{self.upper_bound:g}"

    def compute_mask(self, values: Floats) -> Mask:
        """Return whether each of the marker's compensated `values` is inside the gate."""
        lower_bound = -math.inf if self.lower_bound is None else self.lower_bound
        upper_bound = math.inf if self.upper_bound is None else self.upper_bound
        return (values > lower_bound) & (values < upper_bound)
