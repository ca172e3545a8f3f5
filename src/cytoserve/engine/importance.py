"""A case's marker importances, by masking one marker at a time in a subsample of its cells."""

import numpy as np

from cytoserve.data.arrays import Array, Floats
from cytoserve.engine.scoring import CaseScorer, ScoredCase
from cytoserve.engine.subsample import Subsample
from cytoserve.engine.threads import map_in_threads
from cytoserve.engine.tube_scoring import TubeScorer
from cytoserve.postprocessing.calibration.parameters import Calibration, compute_log_odds

NO_MARKER = -1


def compute_importances(
    scorer: CaseScorer, calibration: Calibration, case: ScoredCase, class_index: int
) -> dict[str, float]:
    """Return each explained marker's importance, largest first.

        importance_m = log odds(class | cells) - log odds(class | cells with marker m at its training mean)

    A marker is masked in every tube that has it.
    """
    tubes = scorer.spec.tubes
    pooled_features = {
        slot: _pool_masked_cells(scorer.tube_scorers[slot.tube], sample.subsample)
        for slot, sample in case.samples.items()
    }
    names = list(dict.fromkeys(name for tube in tubes for name in tube.explained_names))
    logits = []
    for tube, tube_logits in zip(tubes, scorer.compute_logits(pooled_features, case.covariates), strict=True):
        rows = {name: row for row, name in enumerate(tube.explained_names, 1)}
        logits.append(tube_logits[[0, *(rows.get(name, 0) for name in names)]])
    log_odds = compute_log_odds(calibration.compute_log_probabilities(np.stack(logits, axis=1)), class_index)
    importances = log_odds[0] - log_odds[1:]
    return {names[index]: float(importances[index]) for index in np.argsort(-importances, kind="stable")}


def _pool_masked_cells(scorer: TubeScorer, subsample: Subsample) -> Floats:
    """Return [1 + explained markers, pooled values]: the unmasked subsample, and then each marker masked in turn."""
    backend, pool, cells = scorer.backend, scorer.tube.pool, subsample.cells
    arrays = backend.arrays
    weights: Array = arrays.to_device(subsample.weights)
    masked_markers = np.array([NO_MARKER, *scorer.tube.explained_markers])
    batch_size = max(1, scorer.block_cells // len(weights))

    def pool_batch(start: int) -> Floats:
        markers = masked_markers[start : start + batch_size]
        # The cells are standardised, so a marker's training mean is zero.
        masks = arrays.to_device((np.arange(len(cells))[:, None] != markers).astype(np.float32))
        outputs = backend.run_cells((cells[:, None, :] * masks[:, :, None]).reshape(len(cells), -1))
        return pool.merge(pool.reduce(outputs.reshape(len(outputs), len(markers), -1), weights, arrays)[None]).T

    return np.concatenate(map_in_threads(pool_batch, range(0, len(masked_markers), batch_size), backend.thread_count))
