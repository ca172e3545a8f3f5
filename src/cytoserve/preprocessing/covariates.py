"""Encodes a case's covariates, such as age and sex, as inputs of a model's head."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cytoserve.data.arrays import Floats
from cytoserve.data.manifest.values import is_missing_value, make_text_key, parse_number
from cytoserve.errors import InputError

MAX_STANDARD_SCORE = 1e6
_NUMBER_WITH_UNIT = re.compile(r"[<>~]?\s*\d[\d.,]*\s*\D+")


@dataclass(frozen=True)
class Covariate:
    """The encoding of one covariate.

    Attributes:
        name: The manifest's column.
        levels: The categories, or None for a numeric covariate.
        mean: The training mean of a numeric covariate.
        deviation: Its training standard deviation, or 1 if that is 0.
    """

    name: str
    levels: list[str] | None = None
    mean: float = 0.0
    deviation: float = 1.0

    @classmethod
    def fit(cls, name: str, training_values: Sequence[object], all_values: Sequence[object]) -> Covariate:
        """Fit the moments to `training_values`. Levels come from `all_values`, so that no held-out level is unknown."""
        if any(_parse_value(value) is None for value in all_values):
            return cls(name, sorted({_make_key(value) for value in all_values}))
        numbers = np.array([_parse_value(value) for value in training_values])
        return cls(name, None, float(numbers.mean()), float(numbers.std()) or 1.0)

    def encode(self, value: object) -> list[float]:
        """Return `[(value - mean) / deviation]`, or the one-hot encoding minus `1 / len(levels)`."""
        if self.levels is not None:
            if _make_key(value) not in self.levels:
                raise InputError("bad_covariate", f"{self.name} must be one of {', '.join(self.levels)}.")
            return [(_make_key(value) == level) - 1 / len(self.levels) for level in self.levels]
        number = _parse_value(value)
        if number is None or abs(number - self.mean) > MAX_STANDARD_SCORE * self.deviation:
            raise InputError("bad_covariate", f"{self.name} must be a number, in the training cohort's unit.")
        return [(number - self.mean) / self.deviation]


def encode_covariates(covariates: Sequence[Covariate], values: Mapping[str, object]) -> Floats:
    """Return the concatenated float32 encodings of `values`, whose names are matched case-insensitively.

    Raises:
        InputError: `missing_covariate` or `bad_covariate`.
    """
    value_by_key = {_make_key(name): value for name, value in values.items() if value is not None and value != ""}
    if missing_names := [covariate.name for covariate in covariates if _make_key(covariate.name) not in value_by_key]:
        raise InputError(
            "missing_covariate", f"the model needs the covariates {', '.join(missing_names)}. Pass a value for each."
        )
    encodings = [covariate.encode(value_by_key[_make_key(covariate.name)]) for covariate in covariates]
    return np.array([number for encoding in encodings for number in encoding], np.float32)


def find_covariate_errors(name: str, text_by_location: Mapping[str, str]) -> list[str]:
    """Return a message for each missing value, and for each value that would make a numeric column categorical."""
    present_texts = {location: text for location, text in text_by_location.items() if not is_missing_value(text)}
    non_numeric = {location: text for location, text in present_texts.items() if _parse_value(text) is None}
    is_mostly_numeric = bool(present_texts) and 2 * len(non_numeric) <= len(present_texts)
    values_with_unit = {text for text in non_numeric.values() if _NUMBER_WITH_UNIT.fullmatch(text)}
    is_mostly_measurements = 2 * len(values_with_unit) > len(set(present_texts.values()))
    errors = []
    for location, text in text_by_location.items():
        # In a categorical column, `unknown` is a valid level.
        if location not in present_texts and (is_mostly_numeric or make_text_key(text) != "unknown"):
            errors.append(f"{location}: {name} is {text or 'empty'}. Enter a value, or remove the row or covariate.")
        elif location in non_numeric and (is_mostly_numeric or is_mostly_measurements):
            errors.append(
                f"{location}: {name} is {text}, in a numeric column. Enter only the number or, if the values are "
                "categories, start each with a letter."
            )
    return errors


def _make_key(value: object) -> str:
    return make_text_key(str(value))


def _parse_value(value: object) -> float | None:
    return parse_number(str(value))
