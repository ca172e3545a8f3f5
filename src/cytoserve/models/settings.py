"""Constraints on a family's settings.

The range of a single field is declared with `annotated_types`, and is enforced when a user's overrides are parsed.
A constraint between fields is checked in `__post_init__`, with `require_between`.
"""

import math
from typing import Annotated

from annotated_types import Ge, Interval

from cytoserve.errors import InputError

type PositiveInt = Annotated[int, Ge(1)]
type NonNegativeInt = Annotated[int, Ge(0)]
type LayerWidth = Annotated[int, Interval(ge=1, le=4096)]
type DropoutRate = Annotated[float, Interval(ge=0, le=0.95)]
type LearningRate = Annotated[float, Interval(ge=1e-9, le=1e3)]
type BoundedCount = Annotated[int, Interval(ge=0, le=10**7)]


def require_between(settings: object, low: float, high: float, *names: str) -> None:
    """Check that the fields `names` of `settings`, or all their elements, are from `low` to `high` inclusive.

    Raises:
        InputError: A value is out of range or NaN. The code is `bad_setting`.
    """
    for name in names:
        value = getattr(settings, name)
        numbers = value if isinstance(value, list | tuple) else [value]
        if not all(low <= number <= high for number in numbers):
            valid_range = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            raise InputError("bad_setting", f"the setting {name} is {value}, and must be {valid_range}.")
