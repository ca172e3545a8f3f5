"""The stored error model of a burden measurement."""

import math
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Interval

from cytoserve.errors import InputError

Z_95 = 1.96
MIN_INFORMATIVE_RECOVERY = 0.05


@dataclass(frozen=True)
class AssaySettings:
    """The settings of every variant that learns from burdens.

    Attributes:
        detection_cells: The fewest pathological cells that count as a detection.
        quantification_cells: The fewest pathological cells that count as a measurement.
        adequate_cells: The fewest scored cells with which a sample can be negative. 0 means enough cells to detect
            0.1%, or half of the median training sample if that is fewer.
    """

    detection_cells: Annotated[int, Ge(1)] = 20
    quantification_cells: int = 50
    adequate_cells: Annotated[int, Interval(ge=0, le=10**9)] = 0

    def __post_init__(self) -> None:
        if self.detection_cells > self.quantification_cells:
            raise InputError(
                "bad_setting",
                f"the setting detection_cells is {self.detection_cells}, and must be at most "
                f"quantification_cells ({self.quantification_cells}).",
            )


@dataclass(frozen=True)
class PredictionInterval:
    """The typical value of a quantity that varies between subjects, and its expected range for a new subject."""

    low: float
    centre: float
    high: float


@dataclass(frozen=True)
class ThresholdCalibration:
    """The response at one score threshold, measured on held-out subjects: `response = blank + recovery * burden`.

    Attributes:
        threshold: The response is the fraction of cells that score above it or, if it is None, the mean score.
        blank: The response of a healthy subject.
        recovery: The increase in the response for each unit of true burden.
    """

    threshold: float | None
    blank: PredictionInterval
    recovery: PredictionInterval

    def compute_critical_response(self, cell_count: float) -> float:
        """Return the highest response of a blank of `cell_count` cells: the donors' and the counting error combined."""
        blank = self.blank
        return blank.centre + math.hypot(blank.high - blank.centre, Z_95 * math.sqrt(blank.centre / cell_count))

    def compute_signal_interval(self, response: float, cell_count: float) -> tuple[float, float]:
        """Return the 95% score interval of `recovery * burden`. It excludes zero above the critical response.

        Its ends are `m - blank` for the roots m of (response - m)^2 = d^2 + z^2 m / n, where d is the distance from the
        blank's centre to the opposite end of its interval.
        """
        blank, offset = self.blank, Z_95**2 / 2 / cell_count
        counting_variance = 2 * offset * response + offset**2
        signal = response + offset - blank.centre
        low = signal - math.sqrt((blank.high - blank.centre) ** 2 + counting_variance)
        high = signal + math.sqrt((blank.centre - blank.low) ** 2 + counting_variance)
        return max(low, 0), max(high, 2 * offset)


@dataclass(frozen=True)
class BurdenLimits:
    """Everything that is needed to estimate one tube's burden and its limits.

    Attributes:
        calibrations: By decreasing threshold. A high threshold has a low blank, and a low one misses few cells.
        detection_cells: See `AssaySettings`.
        quantification_cells: See `AssaySettings`.
        adequate_cells: See `AssaySettings`, with the default resolved.
        healthy_subject_count: The number of healthy subjects from which the blanks were measured.
        unseen_phenotype_count: The number of held-out leukaemias from which the recovery was measured. If it is 0, the
            recovery is that of leukaemias that the model was trained on.
        typical_cell_count: The scored cells of the median training sample, or 0 if an earlier release omitted it.
    """

    calibrations: list[ThresholdCalibration]
    detection_cells: int
    quantification_cells: int
    adequate_cells: int
    healthy_subject_count: int
    unseen_phenotype_count: int
    typical_cell_count: int = 0

    @property
    def is_blind(self) -> bool:
        """Whether the recovery is so low that the limits, which are divided by it, are meaningless."""
        return self.calibrations[-1].recovery.centre < MIN_INFORMATIVE_RECOVERY
