"""Follows a patient's leukaemia from their diagnostic sample, beside the cohort model."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cytoserve.data.arrays import Floats
from cytoserve.data.case import CaseSample
from cytoserve.data.sample import Sample
from cytoserve.engine.scoring import CaseScorer
from cytoserve.engine.slots import assign_diagnostic_tubes
from cytoserve.engine.tube_scoring import TubeScorer
from cytoserve.errors import InputError, prefix_errors
from cytoserve.models.card import ModelCard
from cytoserve.postprocessing.burden.diagnostic import CellClassifier, HealthyCells, fit_diagnostic
from cytoserve.postprocessing.burden.limits import BurdenLimits
from cytoserve.preprocessing.intensities import IntensityReader

MAX_DIAGNOSTIC_EVENTS = 20_000
MAX_PHENOTYPE_CELLS = 2_000
MAX_CACHED_FITS = 64


@dataclass(frozen=True)
class DiagnosticReference:
    """What was learnt from one tube of a patient's diagnostic sample.

    Attributes:
        classifier: Scores cells, on the tube's device.
        limits: The error model of those scores.
        phenotype: [panel markers, cells] compensated intensities of some of the leukaemic cells, for plots.
    """

    classifier: CellClassifier
    limits: BurdenLimits
    phenotype: Floats


@dataclass(frozen=True)
class TubeDiagnostic:
    """A tube's diagnostic sample, and its reference or None if it has no abnormal population."""

    sample: Sample
    reference: DiagnosticReference | None


class DiagnosticFitter:
    """Fits references to diagnostic samples, and caches the most recently used by content. It is thread-safe."""

    def __init__(self, card: ModelCard, scorer: CaseScorer, healthy_cells: Sequence[bytes | None]) -> None:
        self._card = card
        self._tube_scorers = scorer.tube_scorers
        self._healthy_cells = healthy_cells
        self._cache: OrderedDict[tuple[object, ...], DiagnosticReference | None] = OrderedDict()
        self._lock = threading.Lock()

    def fit_references(self, samples: Sequence[CaseSample]) -> dict[int, TubeDiagnostic | None]:
        """Return the diagnostic of each tube among `samples`, by tube index. It is None for a tube without limits.

        Raises:
            InputError: `no_diagnostic_support` if none of those tubes has stored healthy cells, or any error of a
                sample that does not match the model.
        """
        if not samples:
            return {}
        diagnostics: dict[int, TubeDiagnostic | None] = {}
        if any(self._healthy_cells):
            for tube_index, sample in assign_diagnostic_tubes(self._card, samples).items():
                limits, healthy_cells = self._card.tubes[tube_index].limits, self._healthy_cells[tube_index]
                if limits is not None and healthy_cells is not None:
                    diagnostics[tube_index] = TubeDiagnostic(
                        sample, self._get_reference(tube_index, sample, limits, healthy_cells)
                    )
                else:
                    diagnostics[tube_index] = None
        if not any(diagnostics.values()):
            raise InputError(
                "no_diagnostic_support",
                f"this {self._card.variant} model stores no healthy cells to compare the diagnostic sample with. Train "
                "csnn-mrd or csnn-reg with cross-validation, on a cohort that has disease in this tube.",
            )
        return diagnostics

    def _get_reference(
        self, tube_index: int, sample: Sample, limits: BurdenLimits, healthy_cells: bytes
    ) -> DiagnosticReference | None:
        # The digest of an in-memory sample covers only its values.
        key = tube_index, sample.sha256, sample.compensated, tuple(sample.channels), repr(sample.spillover)
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
        with prefix_errors(sample.name):
            reference = _fit_reference(
                self._tube_scorers[tube_index], sample, HealthyCells.from_bytes(healthy_cells), limits
            )
        with self._lock:
            self._cache[key] = reference
            if len(self._cache) > MAX_CACHED_FITS:
                self._cache.popitem(last=False)
        return reference


def _fit_reference(
    scorer: TubeScorer, sample: Sample, healthy: HealthyCells, limits: BurdenLimits
) -> DiagnosticReference | None:
    arrays, scored = scorer.backend.arrays, scorer.score_sample(sample)
    rows = np.flatnonzero(~np.isnan(scored.scores))
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), MAX_DIAGNOSTIC_EVENTS)).astype(int)]
    cells = np.ascontiguousarray(arrays.to_numpy(scored.prepared.read_block(rows).cells).T)
    fit = fit_diagnostic(cells, scored.scores[rows], healthy, limits)
    if fit is None:
        return None
    panel = scorer.tube.panel
    plotted_rows = rows[fit.leukaemic_rows[:: 1 + len(fit.leukaemic_rows) // MAX_PHENOTYPE_CELLS]]
    phenotype = IntensityReader(scored.prepared.sample, panel, range(len(panel.markers))).read_rows(plotted_rows)
    return DiagnosticReference(fit.classifier.to_device(arrays), fit.limits, phenotype)
