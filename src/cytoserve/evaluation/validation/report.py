"""Computes the figures of a validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

import numpy as np
from scipy import stats

from cytoserve.data.arrays import Floats
from cytoserve.engine.decision import INDETERMINATE
from cytoserve.evaluation.metrics import compute_metrics
from cytoserve.evaluation.validation.cases import EvaluatedCase, to_predictions
from cytoserve.evaluation.validation.dilution import DilutionLevel, simulate_dilution_series
from cytoserve.models.card import ModelCard
from cytoserve.postprocessing.burden.estimation import POSITIVE_STATUSES

MIN_DETECTION_RATE = 0.95
MAX_TOTAL_ERROR = 0.3
MIN_REGRESSION_POINTS = 3
RESAMPLE_COUNT = 1000


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class ClassRate:
    """The recall of one class. The field names are keys of `validate --json`.

    Attributes:
        name: `Sensitivity`, `Specificity` or `Recall of CLASS`.
        right: The number of cases with the correct label.
        no_call: The number of indeterminate cases, which count as incorrect.
        cases: The number of cases in the class.
        subjects: The number of subjects in the class.
        share: `right / cases`, with a Clopper-Pearson interval for the number of subjects.
    """

    name: str
    right: int
    no_call: int
    cases: int
    subjects: int
    share: Estimate


@dataclass(frozen=True)
class BurdenAgreement:
    """The agreement of the model's burdens with the laboratory's, on a log10 scale.

    Attributes:
        pairs: The laboratory's and the model's burden, for each case that both found positive.
        missed: The number of cases that only the laboratory found positive.
        slope: Of the Deming regression.
        intercept: Of the Deming regression.
        ratio: The geometric mean of model / laboratory, with the Bland-Altman limits of agreement.
    """

    pairs: list[list[float]]
    missed: int
    slope: Estimate
    intercept: Estimate
    ratio: Estimate


@dataclass(frozen=True)
class MissedCase:
    """A case of any class but the first that was not given its label.

    Attributes:
        row: The number of its first row in the manifest, as in a spreadsheet.
        label: The true class.
        prediction: The predicted label.
        true_burden: The manifest's burden, if there is one.
        burden: The model's estimate, if it has limits.
        lod: The specimen's reported limit of detection, if it has one.
        flagged: Whether the result has a quality flag.
    """

    row: int
    label: str
    prediction: str
    true_burden: float | None
    burden: float | None
    lod: float | None
    flagged: bool


@dataclass(frozen=True)
class ValidationReport:
    """A model's performance on independent cases. The figures of burdens are None for a model without limits.

    Attributes:
        cases: The number of cases.
        subjects: The number of subjects.
        flagged: The number of cases with a quality flag.
        rates: The recall of each class.
        auc: The AUC.
        blank_cells: The number of cells in the median blank.
        limit_of_blank: The highest burden expected of 95% of blanks.
        limit_of_detection: The lowest dilution from which 95% of mixtures are detected.
        limit_of_quantification: The lowest dilution from which the total error is also 30% or less.
        dilutions: The dilution series.
        linearity: The `slope` and `r_squared` on log scales, `from` and `to` the quantified dilutions.
        agreement: The comparison with the manifest's burdens.
        missed_cases: The missed cases, in manifest order.
    """

    cases: int
    subjects: int
    flagged: int
    rates: list[ClassRate]
    auc: Estimate
    blank_cells: int | None = None
    limit_of_blank: float | None = None
    limit_of_detection: float | None = None
    limit_of_quantification: float | None = None
    dilutions: list[DilutionLevel] = field(default_factory=list)
    linearity: dict[str, float] | None = None
    agreement: BurdenAgreement | None = None
    missed_cases: list[MissedCase] = field(default_factory=list)


def build_validation_report(card: ModelCard, cases: Sequence[EvaluatedCase]) -> ValidationReport:
    """Compute the validation figures from the model's results for labelled `cases`."""
    metrics = compute_metrics(to_predictions(cases, card.classes), seed=0)
    names = ["Specificity", "Sensitivity"] if len(card.classes) == 2 else [f"Recall of {name}" for name in card.classes]
    report = ValidationReport(
        cases=len(cases),
        subjects=len({case.subject for case in cases}),
        flagged=sum(case.is_flagged for case in cases),
        rates=[
            _compute_class_rate(name, card.classes[label], [case for case in cases if case.label == label])
            for label, name in enumerate(names)
        ],
        auc=Estimate(metrics["auc"], metrics["auc_low"], metrics["auc_high"]),
        missed_cases=_list_missed_cases(cases, card.classes),
    )
    limits = None if card.burden_tube is None else card.tubes[card.burden_tube].limits
    if limits is None:
        return report
    blanks = [case for case in cases if case.label == 0]
    blank_burdens = np.array([burden.fraction for case in blanks if (burden := case.cohort_burden or case.burden)])
    # Few blanks underestimate their 95th percentile, and a normal distribution a long tail, so the larger is used.
    parametric_limit = blank_burdens.mean() + 1.645 * blank_burdens.std(ddof=len(blank_burdens) > 1)
    levels = simulate_dilution_series(cases, limits)
    lloq = _find_lowest_level(
        levels, lambda level: level.detected >= MIN_DETECTION_RATE and level.total_error <= MAX_TOTAL_ERROR
    )
    return replace(
        report,
        blank_cells=round(np.median([case.histogram.cell_count for case in blanks if case.histogram])),
        limit_of_blank=float(max(parametric_limit, np.quantile(blank_burdens, 0.95))),
        limit_of_detection=_find_lowest_level(levels, lambda level: level.detected >= MIN_DETECTION_RATE),
        limit_of_quantification=lloq,
        dilutions=levels,
        linearity=_fit_linearity([level for level in levels if lloq and level.burden >= lloq]),
        agreement=_compute_agreement(cases),
    )


def fit_deming_regression(points: Floats) -> tuple[Floats, Floats]:
    """Return the slope and intercept through `points` [..., points, 2], with equal error variances on both axes.

    slope = (Syy - Sxx + sqrt((Syy - Sxx)^2 + 4 Sxy^2)) / (2 Sxy)
    """
    means = points.mean(axis=-2)
    x, y = np.moveaxis(points - means[..., None, :], -1, 0)
    variance_difference, covariance = (y**2 - x**2).sum(axis=-1), (x * y).sum(axis=-1)
    denominator = np.where(np.abs(covariance) > 1e-12, 2 * covariance, np.nan)
    slope = (variance_difference + np.hypot(variance_difference, 2 * covariance)) / denominator
    return slope, means[..., 1] - slope * means[..., 0]


def _compute_class_rate(name: str, class_name: str, cases: Sequence[EvaluatedCase]) -> ClassRate:
    labels, subject_count = [case.prediction.label for case in cases], len({case.subject for case in cases})
    correct_count = labels.count(class_name)
    rate = correct_count / len(cases)
    successes, failures = rate * subject_count, (1 - rate) * subject_count
    low = stats.beta.ppf(0.025, successes, failures + 1) if rate else 0.0
    high = stats.beta.ppf(0.975, successes + 1, failures) if rate < 1 else 1.0
    estimate = Estimate(rate, float(low), float(high))
    return ClassRate(name, correct_count, labels.count(INDETERMINATE), len(cases), subject_count, estimate)


def _list_missed_cases(cases: Sequence[EvaluatedCase], classes: Sequence[str]) -> list[MissedCase]:
    return [
        MissedCase(
            row=case.row_number,
            label=classes[case.label],
            prediction=case.prediction.label,
            true_burden=case.true_burden,
            burden=case.burden.fraction if case.burden and case.burden.lod is not None else None,
            lod=case.burden.lod if case.burden else None,
            flagged=case.is_flagged,
        )
        for case in cases
        if case.label > 0 and case.prediction.label != classes[case.label]
    ]


def _find_lowest_level(levels: Sequence[DilutionLevel], is_passing: Callable[[DilutionLevel], bool]) -> float | None:
    """Return the lowest burden at which that level and every higher one pass."""
    passing_levels = list(takewhile(is_passing, reversed(levels)))
    return passing_levels[-1].burden if passing_levels else None


def _fit_linearity(levels: Sequence[DilutionLevel]) -> dict[str, float] | None:
    if len(levels) < MIN_REGRESSION_POINTS:
        return None
    line = stats.linregress(*np.log10([[level.burden, level.recovery * level.burden] for level in levels]).T)
    return {
        "slope": float(line.slope),
        "r_squared": float(line.rvalue**2),
        "from": levels[0].burden,
        "to": levels[-1].burden,
    }


def _compute_agreement(cases: Sequence[EvaluatedCase]) -> BurdenAgreement | None:
    """Compare on the log scale, since errors grow with the burden."""
    positives = [(case.true_burden, case.burden) for case in cases if case.true_burden and case.burden]
    pairs = np.array(
        [
            [true_burden, burden.fraction]
            for true_burden, burden in positives
            if burden.status in POSITIVE_STATUSES and burden.fraction > 0
        ]
    )
    if len(pairs) < MIN_REGRESSION_POINTS or not np.ptp(pairs, axis=0).all():
        return None
    points = np.log10(pairs)
    resamples = points[np.random.default_rng(0).integers(len(points), size=(RESAMPLE_COUNT, len(points)))]
    slope, intercept = (
        Estimate(float(value), *np.nanquantile(resampled, [0.025, 0.975]).tolist())
        for value, resampled in zip(fit_deming_regression(points), fit_deming_regression(resamples), strict=True)
    )
    differences = points[:, 1] - points[:, 0]
    ratios = 10 ** (differences.mean() + np.array([0, -1.96, 1.96]) * differences.std(ddof=1))
    return BurdenAgreement(pairs.tolist(), len(positives) - len(pairs), slope, intercept, Estimate(*ratios.tolist()))
