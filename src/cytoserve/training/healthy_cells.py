"""Selects the healthy cells that a model stores, against which a patient's diagnostic sample is compared."""

from collections import Counter

import numpy as np

from cytoserve.engine.tube_scoring import ScoredSample
from cytoserve.postprocessing.burden.diagnostic import HealthyCells
from cytoserve.training.cohort.loading import Cohort, LabelledCase

MAX_STORED_CELLS = 100_000
MAX_STORED_VALUES = 1 << 21
MIN_CELLS_PER_SAMPLE = 32


class HealthyCellCollector:
    """Keeps a stratified subsample of each healthy sample of one tube: its highest scores, and as many random cells."""

    def __init__(self, cohort: Cohort, marker_count: int) -> None:
        self._sample_counts = Counter(case.subject for case in cohort.cases if case.label == 0)
        self._cells_per_donor = min(MAX_STORED_CELLS, MAX_STORED_VALUES // marker_count) // len(self._sample_counts)
        # The donors are numbered at random, since the manifest's order would identify them.
        self._rng = np.random.default_rng(0)
        self._donors = dict(zip(self._sample_counts, self._rng.permutation(len(self._sample_counts)), strict=True))
        self._parts: list[HealthyCells] = []

    def add_sample(self, case: LabelledCase, sample: ScoredSample) -> None:
        """Subsample `sample`, which belongs to the healthy `case`."""
        sample_count = self._sample_counts[case.subject]
        stratum_size = max(self._cells_per_donor // sample_count, MIN_CELLS_PER_SAMPLE) // 2
        ranked_rows = np.argsort(-sample.scores, kind="stable")[: sample.scored_count]
        top_rows, other_rows = ranked_rows[:stratum_size], ranked_rows[stratum_size:]
        drawn_rows = self._rng.choice(other_rows, min(stratum_size, len(other_rows)), replace=False)
        rows = np.concatenate([top_rows, drawn_rows])
        represented_counts = np.repeat([1, len(other_rows) / max(len(drawn_rows), 1)], [len(top_rows), len(drawn_rows)])
        self._parts.append(
            HealthyCells(
                cells=sample.prepared.read_block(rows).cells.T,
                weights=represented_counts / (sample.scored_count * sample_count),
                donors=np.full(len(rows), self._donors[case.subject]),
            )
        )

    def to_bytes(self) -> bytes:
        """Return the stored form of all the collected cells."""
        parts = sorted(self._parts, key=lambda part: part.donors[0])
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        return HealthyCells(*map(np.concatenate, fields)).to_bytes()
