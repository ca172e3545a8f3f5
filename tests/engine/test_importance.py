import numpy as np
import pytest

import cytoserve
from cytoserve.data.simulation import CHANNELS
from cytoserve.engine import tube_scoring
from tests.support.cohorts import make_sample
from tests.support.results import assert_json_close


def test_subsample_importances_approximate_those_of_all_cells(predictor, specimen, monkeypatch):
    estimated_importances = predictor.predict(specimen.to_fcs()).marker_importances
    monkeypatch.setattr(tube_scoring, "MIN_SUBSAMPLE_CELLS", 10**6)
    monkeypatch.setattr(tube_scoring, "MAX_SUBSAMPLE_CELLS", 10**6)
    exact_importances = cytoserve.load("cll").predict(specimen.to_fcs()).marker_importances
    assert estimated_importances != exact_importances
    assert estimated_importances == pytest.approx(
        exact_importances, abs=0.25 * max(map(abs, exact_importances.values()))
    )


def test_duplicating_every_cell_preserves_importances_and_clears_few_cells_flag(predictor, specimen):
    events = specimen.events[:40]
    original = predictor.predict(make_sample(events, CHANNELS, spillover=specimen.spillover))
    duplicated_output = predictor.predict(
        make_sample(np.tile(events, (5000, 1)), CHANNELS, spillover=specimen.spillover)
    )
    assert_json_close(original.marker_importances, duplicated_output.marker_importances, 1e-3)
    assert "few_cells" in [flag.code for flag in original.flags]
    assert "few_cells" not in [flag.code for flag in duplicated_output.flags]
