"""The settings of the TerraFlow variants. `models/terraflow/README.md` describes each."""

import math
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Interval

from cytoserve.errors import InputError

type PositiveFraction = Annotated[float, Interval(ge=1e-4, le=1)]


@dataclass(frozen=True)
class SearchSettings:
    """The settings that both TerraFlow variants have."""

    depth: Annotated[int, Interval(ge=1, le=5)] = 5
    """The maximum number of markers in a phenotype."""
    detection_cells: Annotated[float, Ge(1)] = 100.0
    detection_share: PositiveFraction = 0.01
    """The detection limit is the smaller of `detection_cells` and this fraction of the median sample size."""
    parent_share: PositiveFraction = 0.95
    """A phenotype with more than this fraction of a parent's cells is excluded."""
    pruning: PositiveFraction = 0.97
    """A marker is dropped if this fraction of the local optimum's correlation remains."""
    overlap: PositiveFraction = 0.5
    """The minimum Jaccard index at which phenotypes are grouped as gates of one cell type."""
    fdr: PositiveFraction = 0.05
    phenotypes: Annotated[int, Interval(ge=1, le=100)] = 20
    """The maximum number of phenotypes in the regression."""
    ridge_folds: Annotated[int, Interval(ge=2, le=100)] = 10
    permutations: Annotated[int, Interval(ge=99, le=100_000)] = 999
    elimination_folds: Annotated[int, Interval(ge=0, le=100)] = 10
    """At least 2, or 0 to disable marker elimination."""
    lasso_penalty: PositiveFraction = 0.05
    length_penalty: Annotated[float, Interval(ge=0, le=10)] = 0.1
    """The increase in a phenotype's lasso penalty weight for each marker after the first."""

    def __post_init__(self) -> None:
        if self.elimination_folds == 1:
            raise InputError("bad_setting", "the setting elimination_folds is 1, and must be 0 or from 2 to 100.")


@dataclass(frozen=True)
class SigmoidSettings(SearchSettings):
    """The settings of `terraflow`."""

    alpha: Annotated[float, Interval(ge=-15, le=-0.1)] = -9.0
    """The sigmoid's argument at a marker's lower bound."""
    beta: Annotated[float, Interval(ge=0.1, le=15)] = 5.0
    """The sigmoid's argument at a marker's upper bound."""
    tail: Annotated[float, Interval(ge=0, le=0.25)] = 0.001
    """The fraction of training cells beyond each bound."""


@dataclass(frozen=True)
class BooleanSettings(SearchSettings):
    """The settings of `terraflow-boolean`."""

    thresholds: tuple[str | dict[str, float], ...] = ()
    """`MARKER=VALUE` strings or a recipe's mapping, in the files' units. Other markers' thresholds are estimated."""
    several_tubes: bool = False
    """Whether `thresholds` may name markers that a tube does not have."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.parse_thresholds()

    def parse_thresholds(self) -> list[tuple[str, float]]:
        """Return `thresholds` as (marker name, value) pairs.

        Raises:
            InputError: An entry has no marker name, or its value is not a finite number.
        """
        thresholds = []
        for entry in self.thresholds:
            if isinstance(entry, dict):
                thresholds += [_parse_threshold(name, value) for name, value in entry.items()]
            else:
                name, _, text = entry.rpartition("=")
                thresholds.append(_parse_threshold(name, text))
        return thresholds


def _parse_threshold(name: str, value: str | float) -> tuple[str, float]:
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not (name.strip() and math.isfinite(number)):
        raise InputError(
            "bad_setting",
            f"the setting thresholds has the invalid entry '{name}={value}'. Use the form CD4=1500,CD8=900.",
        )
    return name.strip(), number
