"""Scores one sample's cells in a single pass over blocks."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from cytoserve.data.arrays import Floats, Integers
from cytoserve.data.sample import Sample
from cytoserve.engine.backends.protocol import Backend
from cytoserve.engine.subsample import Subsample, draw_rows
from cytoserve.engine.threads import map_in_threads
from cytoserve.errors import InputError, prefix_errors
from cytoserve.models.card import TubeSpec
from cytoserve.postprocessing.burden.diagnostic import CellClassifier
from cytoserve.postprocessing.quality.checks import DriftDetector, QualityMetrics
from cytoserve.preprocessing.preprocessor import PreparedSample, Preprocessor, check_remaining_counts

MIN_SUBSAMPLE_CELLS = 256
MAX_SUBSAMPLE_CELLS = 1024
MAX_MASKED_VALUES = 1 << 22
"""Limits the subsample's cells times markers times explained markers, which is the work of the importances."""


@dataclass(frozen=True)
class AttentionTerms:
    """Each cell's unnormalised term of the logits, for a tube with `AttentionAttribution`.

    Attributes:
        values: [logits, events], NaN where an event was not scored.
        cell_types: [events] type indices.
    """

    values: Floats
    cell_types: Integers

    @classmethod
    def allocate(cls, logit_count: int, event_count: int) -> AttentionTerms:
        """Return terms in which no event is scored yet."""
        return cls(np.full((logit_count, event_count), np.nan, np.float32), np.zeros(event_count, np.uint8))

    def compute_sampling_scores(self) -> Floats:
        """Return each term's magnitude relative to its type's total, so that a subsample contains every type."""
        magnitudes: Floats = np.abs(self.values).sum(axis=0)
        type_totals = np.bincount(self.cell_types, np.fmax(magnitudes, 0))
        magnitudes *= (len(magnitudes) / np.maximum(type_totals, 1e-25)).astype(np.float32).take(self.cell_types)
        return magnitudes


@dataclass(frozen=True)
class ScoredSample:
    """The output of the pass over one sample.

    Attributes:
        prepared: The sample, bound to the tube's panel.
        scores: [events] in file order, NaN where an event was not scored.
        pooled: The input of the network's head.
        remaining: The number of events left after each clean-up step.
        mean_score: The mean over the scored cells.
        subsample: The cells used for importances, quality metrics and posterior draws.
        quality: The sample's drift from the training cohort.
        attention_terms: Present if the tube has `AttentionAttribution`.
        diagnostic_scores: [events] the scores of the patient-specific classifier, if one was given.
    """

    prepared: PreparedSample
    scores: Floats
    pooled: Floats
    remaining: dict[str, int]
    mean_score: float
    subsample: Subsample
    quality: QualityMetrics
    attention_terms: AttentionTerms | None
    diagnostic_scores: Floats | None

    @property
    def scored_count(self) -> int:
        return min(self.remaining.values())


@dataclass(frozen=True)
class _BlockSummary:
    remaining: dict[str, int]
    pool_state: Floats | None = None
    score_sum: float = 0.0
    magnitude_sum: float = 0.0


class TubeScorer:
    """Scores samples with one tube's panel and network. It is thread-safe.

    Attributes:
        tube: The tube's specification.
        backend: The runtime of its network.
        block_cells: The number of events in one block.
    """

    def __init__(self, tube: TubeSpec, backend: Backend) -> None:
        self.tube = tube
        self.backend = backend
        self.block_cells = max(64, backend.block_values // max(16, tube.shape.markers))
        self._preprocessor = Preprocessor(tube.panel, backend.arrays)
        self._drift_detector = DriftDetector(tube.drift_reference)
        subsample_size = MAX_MASKED_VALUES // (tube.shape.markers * len(tube.explained_markers))
        self._subsample_size = int(np.clip(subsample_size, MIN_SUBSAMPLE_CELLS, MAX_SUBSAMPLE_CELLS))

    def score_sample(self, sample: Sample, classifier: CellClassifier | None = None) -> ScoredSample:
        """Preprocess, score and pool every event of `sample`, and also score it with a patient's `classifier`."""
        with prefix_errors(sample.name):
            return self._score_prepared(PreparedSample(sample, self._preprocessor), classifier)

    def _score_prepared(self, prepared: PreparedSample, classifier: CellClassifier | None) -> ScoredSample:
        tube, arrays, event_count = self.tube, self.backend.arrays, len(prepared.sample)
        scores, hashes = np.empty(event_count, np.float32), np.empty(event_count, np.uint32)
        diagnostic_scores = None if classifier is None else np.full(event_count, np.nan, np.float32)
        terms = None
        if tube.attribution is not None:
            terms = AttentionTerms.allocate(len(tube.detail_names[tube.attribution.BASELINE_DETAIL]), event_count)

        def score_block(start: int) -> _BlockSummary:
            rows = slice(start, start + self.block_cells)
            with self.backend.use_stream():
                block = prepared.read_block(rows)
                hashes[rows] = block.hashes
                if block.is_retained is not None:
                    scores[rows] = np.nan
                    if not block.is_retained.any():
                        return _BlockSummary(block.remaining_counts)
                outputs = self.backend.run_cells(block.cells)
                block_scores = arrays.to_numpy(outputs[0])
                row_selector = slice(None) if block.is_retained is None else block.is_retained
                scores[rows][row_selector] = block_scores
                if classifier is not None and diagnostic_scores is not None:
                    diagnostic_scores[rows][row_selector] = arrays.to_numpy(
                        classifier.compute_scores(block.cells, arrays.xp)
                    )
                if terms is not None:
                    terms.values[:, rows][:, row_selector] = arrays.to_numpy(outputs[: len(terms.values)])
                    terms.cell_types[rows][row_selector] = arrays.to_numpy(outputs[-1])
                pool_state = tube.pool.reduce(outputs, None, arrays)
            return _BlockSummary(
                block.remaining_counts, pool_state, float(block_scores.sum()), float(np.abs(block_scores).sum())
            )

        blocks = map_in_threads(score_block, range(0, event_count, self.block_cells), self.backend.thread_count)
        remaining_counts: Counter[str] = Counter()
        for summary in blocks:
            remaining_counts.update(summary.remaining)
        check_remaining_counts(event_count, remaining_counts)
        scored_count = min(remaining_counts.values())
        pooled_features = tube.pool.merge(
            np.stack([summary.pool_state for summary in blocks if summary.pool_state is not None])
        )
        magnitude_sum = sum(summary.magnitude_sum for summary in blocks)
        if not (np.isfinite(pooled_features).all() and np.isfinite(magnitude_sum)):
            raise InputError(
                "wrong_scale", "its values overflow float32 in the model, so they are not intensities. Export it again."
            )

        sampling_scores: Floats = scores
        if terms is not None:
            sampling_scores = terms.compute_sampling_scores()
            magnitude_sum = float(np.nansum(sampling_scores))
        rows, weights = draw_rows(
            sampling_scores, hashes, scored_count, magnitude_sum / scored_count, self._subsample_size
        )
        subsample = Subsample(prepared.read_block(rows).cells, weights)
        explained_cells = arrays.to_numpy(subsample.cells)[tube.explained_markers]
        return ScoredSample(
            prepared=prepared,
            scores=scores,
            pooled=pooled_features,
            remaining=dict(remaining_counts),
            mean_score=sum(summary.score_sum for summary in blocks) / scored_count,
            subsample=subsample,
            quality=self._drift_detector.measure_sample(explained_cells, weights, event_count, scored_count),
            attention_terms=terms,
            diagnostic_scores=diagnostic_scores,
        )
