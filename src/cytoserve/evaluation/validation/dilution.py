"""In-silico dilution: cells of the positive specimens, mixed into the blank ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cytoserve.data.arrays import Floats
from cytoserve.evaluation.validation.cases import EvaluatedCase, ScoreHistogram
from cytoserve.postprocessing.burden.estimation import POSITIVE_STATUSES
from cytoserve.postprocessing.burden.fitting import estimate_from_curve
from cytoserve.postprocessing.burden.limits import BurdenLimits

DILUTION_BURDENS = (1e-5, 3e-5, 1e-4, 3e-4, 5e-4, 1e-3, 2e-3, 3e-3, 1e-2, 3e-2, 0.1)
MIN_PAIR_COUNT = 40
REPLICATE_COUNT = 5
MIN_SOURCE_CELLS = 50


@dataclass(frozen=True)
class DilutionLevel:
    """The performance at one true burden.

    Attributes:
        burden: The true burden.
        detected: The fraction of the mixtures that were positive.
        recovery: The mean estimate divided by the true burden.
        total_error: The root mean square of the relative error.
        repeatability: The coefficient of variation between replicates of one mixture.
    """

    burden: float
    detected: float
    recovery: float
    total_error: float
    repeatability: float


def simulate_dilution_series(
    cases: Sequence[EvaluatedCase], limits: BurdenLimits, seed: int = 0
) -> list[DilutionLevel]:
    """Measure each of `DILUTION_BURDENS` that some positive case can be diluted to.

    A cell's score does not depend on the other cells, so mixing score histograms is equivalent to mixing cells.
    """
    rng = np.random.default_rng(seed)
    blanks = [case.histogram for case in cases if case.label == 0 and case.histogram]
    levels = []
    for burden in DILUTION_BURDENS:
        sources = [
            (case.histogram, case.true_burden)
            for case in cases
            if case.histogram and case.true_burden and case.true_burden >= 0.999 * burden
            if case.true_burden * case.histogram.cell_count >= MIN_SOURCE_CELLS
        ]
        if not sources:
            continue
        source_order = rng.permutation(max(MIN_PAIR_COUNT, len(sources))) % len(sources)
        blank_order = rng.permutation(max(MIN_PAIR_COUNT, len(blanks))) % len(blanks)
        pairs = []
        for source_index, blank_index in zip(source_order, blank_order, strict=False):
            (source, source_burden), blank = sources[source_index], blanks[blank_index]
            curves = (_draw_mixture(source, blank, min(burden / source_burden, 1), rng) for _ in range(REPLICATE_COUNT))
            pairs.append([estimate_from_curve(limits, curve, blank.cell_count) for curve in curves])
        estimates = np.array([[replicate.fraction for replicate in pair] for pair in pairs])
        levels.append(
            DilutionLevel(
                burden=burden,
                detected=float(
                    np.mean([replicate.status in POSITIVE_STATUSES for pair in pairs for replicate in pair])
                ),
                recovery=float(estimates.mean() / burden),
                total_error=float(np.sqrt(np.mean((estimates / burden - 1) ** 2))),
                repeatability=float(np.sqrt(estimates.var(axis=1, ddof=1).mean()) / max(estimates.mean(), 1e-12)),
            )
        )
    return levels


def _draw_mixture(
    source: ScoreHistogram, blank: ScoreHistogram, source_fraction: float, rng: np.random.Generator
) -> Floats:
    """Return the response curve of a new specimen with the blank's cell count."""
    probabilities = np.concatenate([source_fraction * source.fractions, (1 - source_fraction) * blank.fractions])
    counts = rng.multinomial(blank.cell_count, probabilities / probabilities.sum())
    counts_above = counts.reshape(2, -1).sum(axis=0)[::-1].cumsum()[::-1][1:]
    curve: Floats = np.append(counts_above, counts @ np.concatenate([source.means, blank.means])) / blank.cell_count
    return curve
