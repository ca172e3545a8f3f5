"""Posterior intervals of a case's probabilities, and variances of its cell scores."""

import numpy as np

from cytoserve.data.arrays import Floats
from cytoserve.engine.scoring import CaseScorer, ScoredCase
from cytoserve.engine.subsample import Subsample
from cytoserve.engine.threads import map_in_threads
from cytoserve.engine.tube_scoring import ScoredSample, TubeScorer
from cytoserve.errors import InputError, format_option
from cytoserve.models.card import DRAWS, VARIANCE, ModelSpec
from cytoserve.postprocessing.calibration.parameters import Calibration

INTERVAL_QUANTILES = (0.025, 0.975)


def compute_probability_intervals(
    scorer: CaseScorer, calibration: Calibration, case: ScoredCase
) -> dict[str, list[float]] | None:
    """Return each class's 95% posterior interval, or None for a model without a posterior.

    The draws run on the subsample. Each draw's difference from the posterior mean on that subsample is added to the
    logits of all the cells, so that the sampling error cancels.
    """
    if not scorer.spec.has_uncertainty(DRAWS):
        return None
    pooled_features = {
        slot: _pool_draws(scorer.tube_scorers[slot.tube], sample.subsample) for slot, sample in case.samples.items()
    }
    draws = np.stack(scorer.compute_logits(pooled_features, case.covariates), axis=1)
    probabilities = np.exp(calibration.compute_log_probabilities(case.logits + (draws - draws[0])))
    low, high = np.quantile(probabilities, INTERVAL_QUANTILES, axis=0)
    intervals = np.stack([np.minimum(low, probabilities[0]), np.maximum(high, probabilities[0])], axis=1)
    return dict(zip(scorer.spec.classes, intervals.tolist(), strict=True))


def require_variance(spec: ModelSpec) -> None:
    """Raise `no_variance` unless the model provides the variance of its cell scores."""
    if not spec.has_uncertainty(VARIANCE):
        raise InputError(
            "no_variance",
            f"a {spec.variant} model has no variance for its cell scores. Omit {format_option('variance')}.",
        )


def compute_cell_variances(scorer: TubeScorer, sample: ScoredSample) -> Floats:
    """Return [events] variances in file order, NaN where an event was not scored. It reads the cells again."""
    backend, variances = scorer.backend, np.full(len(sample.scores), np.nan, np.float32)

    def fill_block(start: int) -> None:
        rows = slice(start, start + scorer.block_cells)
        with backend.use_stream():
            block = sample.prepared.read_block(rows)
            if block.cells.shape[1]:
                row_selector = slice(None) if block.is_retained is None else block.is_retained
                variances[rows][row_selector] = backend.arrays.to_numpy(
                    backend.run_uncertainty(VARIANCE, block.cells)[0]
                )

    map_in_threads(fill_block, range(0, len(variances), scorer.block_cells), backend.thread_count)
    return variances


def _pool_draws(scorer: TubeScorer, subsample: Subsample) -> Floats:
    """Return [draws, pooled values], of which the first row is the posterior mean."""
    pool, arrays = scorer.tube.pool, scorer.backend.arrays
    outputs = scorer.backend.run_uncertainty(DRAWS, subsample.cells)
    return pool.merge(pool.reduce(outputs, arrays.to_device(subsample.weights), arrays)[None]).T
