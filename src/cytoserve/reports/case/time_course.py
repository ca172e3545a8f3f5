"""The results of one subject across visits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cytoserve.engine.result import Result
from cytoserve.postprocessing.burden.estimation import POSITIVE_STATUSES, Burden


@dataclass(frozen=True)
class Visit:
    """One point of a time course.

    Attributes:
        name: The visit's name in the manifest or request.
        label: The predicted label, or `rejected` if the input was invalid.
        burden: The burden, or None if the model or the visit has none.
        is_flagged: Whether the result has a quality flag that requires review.
    """

    name: str
    label: str
    burden: Burden | None
    is_flagged: bool

    @classmethod
    def from_result(cls, name: str, result: Result | None) -> Visit:
        """Summarise `result`, which is None for a visit whose input was rejected."""
        if result is None:
            return cls(name, label="rejected", burden=None, is_flagged=False)
        return cls(name, label=result.prediction.label, burden=result.burden, is_flagged=result.review)

    @property
    def plotted_fraction(self) -> float | None:
        """The burden, or the limit of detection if it is not detected, because the estimate is then noise."""
        if self.burden is None or self.burden.status == "inadequate":
            return None
        return self.burden.fraction if self.burden.status in (*POSITIVE_STATUSES, "uncalibrated") else self.burden.lod


def get_exclusion_limit(burden: Burden, validated_lod: float | None) -> float:
    """Return the highest true burden that a `not_detected` result does not exclude.

    `validated_lod` is the cohort model's, so it does not apply to a comparison with a diagnostic sample.
    """
    limits = [burden.lod, burden.interval and burden.interval[1], burden.reference == "cohort" and validated_lod]
    return max(limit or 0.0 for limit in limits)


def format_log_changes(visits: Sequence[Visit], validated_lod: float | None) -> list[tuple[str, str]]:
    """Return each visit's log10 change in burden from the previous and from the first visit that has a burden.

    A change to or from a `not_detected` visit is a bound, from `get_exclusion_limit`. It is empty if the bound does not
    show the direction of the change, or if the visit has no burden.
    """
    changes: list[tuple[str, str]] = []
    earlier_burdens: list[Burden] = []
    for visit in visits:
        burden = visit.burden
        if burden is None or not (burden.status == "not_detected" or _is_measured(burden)):
            changes.append(("", ""))
            continue
        if earlier_burdens:
            from_previous = _format_log_change(earlier_burdens[-1], burden, validated_lod)
            changes.append((from_previous, _format_log_change(earlier_burdens[0], burden, validated_lod)))
        else:
            changes.append(("", ""))
        earlier_burdens.append(burden)
    return changes


def _is_measured(burden: Burden) -> bool:
    """Return True for a positive burden, unless only another tube is positive."""
    return burden.status in POSITIVE_STATUSES and burden.fraction > 0 and burden.fraction >= (burden.lob or 0)


def _format_log_change(earlier: Burden, later: Burden, validated_lod: float | None) -> str:
    earlier_value, later_value = (
        burden.fraction if _is_measured(burden) else get_exclusion_limit(burden, validated_lod)
        for burden in (earlier, later)
    )
    change = math.log10(later_value / earlier_value)
    if _is_measured(earlier) and _is_measured(later):
        prefix = "" if earlier.status == later.status == "quantified" else "≈ "
        return f"{prefix}{change:+z.2f}"
    if _is_measured(earlier) and change < 0:
        return f"≤ {change:+.2f}"
    return f"≥ {change:+.2f}" if _is_measured(later) and change > 0 else ""


@dataclass(frozen=True)
class LogScale:
    """A logarithmic axis from `10 ** min_exponent` to `10 ** max_exponent`."""

    min_exponent: int
    max_exponent: int

    @classmethod
    def from_visits(cls, visits: Sequence[Visit]) -> LogScale:
        """Return integer decades that cover each burden, upper confidence limit and limit of detection of `visits`."""
        burdens = [visit.burden for visit in visits if visit.burden]
        fractions = [visit.plotted_fraction for visit in visits]
        fractions += [burden.lod for burden in burdens]
        fractions += [burden.interval[1] for burden in burdens if burden.interval]
        exponents = [math.log10(max(fraction, 1e-7)) for fraction in fractions if fraction is not None] or [0]
        return cls(math.ceil(min(exponents) - 1.1), math.ceil(max(exponents)))

    def get_position(self, fraction: float) -> float:
        """Map `fraction` to a position from 0 to 1, clipping it at the lower limit."""
        exponent = math.log10(max(fraction, 10.0**self.min_exponent))
        return (exponent - self.min_exponent) / (self.max_exponent - self.min_exponent)
