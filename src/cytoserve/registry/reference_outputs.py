"""Reference outputs for a fixed pseudo-random input, verified at each load.

Checksums show that the files are intact. These show that the installed code, libraries and device compute the same
function from them.
"""

import numpy as np

from cytoserve.data.arrays import Floats
from cytoserve.engine.predictor import Predictor
from cytoserve.engine.tube_scoring import TubeScorer
from cytoserve.preprocessing.preprocessor import Preprocessor

type ReferenceOutputs = dict[str, list[float]]

CELL_COUNT = 64
MAX_VALUES_PER_STAGE = 256
TOLERANCE = 1e-3
"""Far above the float32 rounding errors by which backends differ."""


def compute_reference_outputs(predictor: Predictor) -> ReferenceOutputs:
    """Return a sample of each stage's output values, by stage name. The names are stored keys."""
    tubes = [_run_stages(scorer) for scorer in predictor.tube_scorers]
    stages = {f"tube {number} {name}": values for number, tube in enumerate(tubes, 1) for name, values in tube.items()}
    logits = np.concatenate([tube["logits"] for tube in tubes])
    stages["probabilities"] = np.exp(predictor.card.calibration.compute_log_probabilities(logits))
    return {
        name: values.ravel()[:: 1 + values.size // MAX_VALUES_PER_STAGE].tolist() for name, values in stages.items()
    }


def verify_reference_outputs(predictor: Predictor, stored: ReferenceOutputs) -> None:
    """Raise `ValueError` unless `predictor` reproduces every `stored` stage within `TOLERANCE`."""
    actual = compute_reference_outputs(predictor)
    for stage, expected in stored.items():
        if not np.allclose(actual[stage], expected, TOLERANCE, TOLERANCE, equal_nan=True):
            raise ValueError(f"its {stage} differ from the reference outputs")


def _run_stages(scorer: TubeScorer) -> dict[str, Floats]:
    tube, backend, arrays = scorer.tube, scorer.backend, scorer.backend.arrays
    random_state = np.random.RandomState(0)  # Unlike a Generator's, its stream is the same in every numpy release.

    def draw_normal(*shape: int) -> Floats:
        return random_state.standard_normal(shape).astype(np.float32)

    intensities = np.exp(2 + 3 * draw_normal(len(tube.panel.markers) + len(tube.panel.cleanup.channels), CELL_COUNT))
    standardised_cells, _ = Preprocessor(tube.panel, arrays).standardise_cells(arrays.to_device(intensities))
    cells = draw_normal(tube.shape.inputs, CELL_COUNT)
    if tube.shape.cell_types:
        cells[-1] = np.arange(CELL_COUNT) % tube.shape.cell_types
    outputs = backend.run_cells(arrays.to_device(cells))
    pooled_features = tube.pool.merge(tube.pool.reduce(outputs, None, arrays)[None])
    visit_count, covariates = tube.shape.visits, draw_normal(1, tube.shape.covariates)
    logits, *_ = backend.run_head(np.tile(pooled_features, (1, visit_count, 1)), np.ones((1, visit_count)), covariates)
    stages = {
        "standardised cells": arrays.to_numpy(standardised_cells),
        "cell outputs": arrays.to_numpy(outputs),
        "logits": logits,
    }
    for name in tube.uncertainty_functions:
        stages[f"{name} outputs"] = arrays.to_numpy(backend.run_uncertainty(name, arrays.to_device(cells)))
    return stages
