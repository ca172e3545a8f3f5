"""The transforms from linear intensities to the scale on which a model is trained."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Literal

import numpy as np
from numpy.lib.introspect import opt_func_info
from numpy.typing import NDArray

from cytoserve.data.arrays import Array, Floats, Namespace
from cytoserve.errors import InputError

DEFAULT_LOGICLE_TOP = 262_144.0
MAX_INTENSITY = 1e20
"""A larger value is not a measurement. Its event is excluded, like one that is not finite."""
_HIGH_UINT16_INDEX = int(sys.byteorder == "little")
_ARCSINH_TARGETS = opt_func_info("^arcsinh$", "float32").get("arcsinh", {}).values()
NUMPY_VECTORISES_ARCSINH = any(not target["current"].startswith("baseline") for target in _ARCSINH_TARGETS)
"""True with AVX-512, where numpy's arcsinh is four times faster than the lookup table. Otherwise it is slower."""


@dataclass(frozen=True)
class Transform:
    """An elementwise transform.

    Attributes:
        kind: `none`; `arcsinh`, which is `asinh(x / parameter)`; `log1p`, which is `sign(x) * log(1 + |x|)`; or
            `logicle`, with T = `parameter`, M = 4.5, W = 0.5 and A = 0.
        parameter: The cofactor of arcsinh, or the top of the logicle scale.
    """

    kind: Literal["none", "arcsinh", "logicle", "log1p"] = "none"
    parameter: float = 0.0

    @classmethod
    def parse(cls, text: str) -> Transform:
        """Parse `none`, `arcsinh:COFACTOR`, `logicle`, `logicle:TOP` or `log1p`, or raise `bad_option`."""
        kind, _, parameter_text = text.strip().lower().partition(":")
        try:
            parameter = float(parameter_text) if parameter_text else None
        except ValueError:
            parameter = math.nan
        if kind in ("none", "log1p") and parameter is None:
            return cls("none" if kind == "none" else "log1p")
        if kind in ("arcsinh", "asinh") and parameter is not None and 0 < parameter < math.inf:
            return cls("arcsinh", parameter)
        if kind == "logicle" and (parameter is None or 0 < parameter < math.inf):
            return cls("logicle", parameter or DEFAULT_LOGICLE_TOP)
        raise InputError(
            "bad_option", f"'{text}' is not a transform. Use none, arcsinh:COFACTOR, logicle, logicle:TOP or log1p."
        )

    def __str__(self) -> str:
        return f"{self.kind}:{self.parameter:g}" if self.parameter else self.kind

    def __call__(self, values: Floats) -> Floats:
        """Return the exact transform of `values`, in the same shape."""
        if self.kind == "arcsinh":
            return np.asarray(np.arcsinh(values / self.parameter))
        if self.kind == "log1p":
            return np.asarray(np.sign(values) * np.log1p(np.abs(values)))
        if self.kind == "logicle":
            from flowutils.transforms import logicle  # It is slow to import, and most panels do not need it.

            column = np.array(values, np.float64).reshape(-1, 1)
            return np.reshape(logicle(column, [0], t=self.parameter, m=4.5, w=0.5, a=0), np.shape(values))
        return values


class TransformTable:
    """Applies one transform per row by piecewise linear interpolation, with an absolute error of at most 6e-6.

    This is much faster than solving the logicle equation, and runs on any device. The high 16 bits of a float32 (the
    sign, the exponent and 7 mantissa bits) index one of 128 segments per octave. Arcsinh is computed directly on
    devices where that is faster.
    """

    def __init__(self, transforms: Sequence[Transform], arrays: Namespace) -> None:
        self._xp = arrays.xp
        self._interpolated_rows: list[tuple[slice, Array]] = []
        self._arcsinh_rows: list[tuple[slice, float]] = []
        start = 0
        for transform, group in groupby(transforms):
            rows = slice(start, start + len(list(group)))
            start = rows.stop
            if transform.kind == "arcsinh" and (NUMPY_VECTORISES_ARCSINH or arrays.device != "cpu"):
                self._arcsinh_rows.append((rows, transform.parameter))
            elif transform.kind != "none":
                self._interpolated_rows.append((rows, arrays.to_device(_build_segment_table(transform))))

    def apply(self, linear: Array) -> Array:
        """Transform `linear`, a contiguous float32 [markers, cells], in place, and return it."""
        xp = self._xp
        for rows, cofactor in self._arcsinh_rows:
            values = linear[rows]
            values *= 1 / cofactor
            xp.asinh(values, out=values)
        for rows, table in self._interpolated_rows:
            values = linear[rows]
            segments = xp.take(table, xp.asarray(values.view(xp.uint16)[:, _HIGH_UINT16_INDEX::2], dtype=xp.int64))
            values *= segments.real
            values += segments.imag
        return linear


@lru_cache(maxsize=64)
def _build_segment_table(transform: Transform) -> NDArray[np.complex64]:
    """Return `slope + 1j * intercept` for each of the 65,536 segments, so that one lookup returns both."""
    bits = np.arange(1 << 16, dtype=np.uint32) << 16
    with np.errstate(invalid="ignore"):
        starts = bits.view(np.float32).astype(np.float64)
        ends = (bits + 0xFFFF).view(np.float32).astype(np.float64)
    is_valid = np.abs(ends) < MAX_INTENSITY
    starts = starts[is_valid]
    ends = ends[is_valid]
    # Interpolating at the two Chebyshev nodes has half the error of interpolating at the endpoints.
    first_nodes, second_nodes = (starts + (ends - starts) * (1 + sign / math.sqrt(2)) / 2 for sign in (-1, 1))
    first_values = transform(first_nodes)
    slopes = (transform(second_nodes) - first_values) / (second_nodes - first_nodes)
    table = np.full(len(bits), np.nan, np.complex64)
    table[is_valid] = slopes + 1j * (first_values - slopes * first_nodes)
    return table
