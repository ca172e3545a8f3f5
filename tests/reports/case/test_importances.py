from itertools import combinations

import numpy as np
import pytest

import cytoserve
from cytoserve.data.io.reading import read_sample
from tests.support.reports.importances import measure_log_odds_decrease
from tests.support.reports.unsafe_names import MARKERS, simulate_table


@pytest.mark.parametrize("burden", [0.3, 0.5])
def test_signal_markers_rank_first_and_have_largest_ablation_effect(unsafe_sample_path, burden):
    predictor = cytoserve.load("unsafe-names")
    sample = read_sample(simulate_table(np.random.default_rng(4), 3000, burden))
    ranked_markers = list(predictor.predict(sample).marker_importances)
    assert set(ranked_markers[:2]) == set(list(predictor.card.importances)[:2]) == set(MARKERS[3:5])
    # Ablating CD8 would change which cells pass the model's clean-up gate.
    control_pairs = combinations([name for name in ranked_markers[2:] if name != "CD8"], 2)
    control_decreases = [measure_log_odds_decrease(predictor, sample, pair) for pair in control_pairs]
    assert measure_log_odds_decrease(predictor, sample, ranked_markers[:2]) > 2 * np.abs(control_decreases).max()
