import tracemalloc

import numpy as np
import pytest

from cytoserve.data.io.reading import read_sample
from cytoserve.data.simulation import CHANNELS
from cytoserve.errors import CytoserveError
from tests.support.cohorts import make_sample


def test_events_above_intensity_limit_are_not_scored(predictor, specimen):
    events = specimen.events.copy()
    events[[3, 5, 8], [0, 4, 4]] = [1e22, -1e25, 3e38]
    scores = predictor.predict(make_sample(events, CHANNELS, spillover=specimen.spillover)).cell_scores
    assert np.flatnonzero(np.isnan(scores)).tolist() == [3, 5, 8]


def test_sample_with_many_non_finite_events_is_rejected(predictor, specimen):
    events = specimen.events.copy()
    events[:10_000, 4] = np.inf
    with pytest.raises(CytoserveError, match=r"10,000 .*60,000") as raised:
        predictor.predict(make_sample(events, CHANNELS, spillover=specimen.spillover))
    assert raised.value.code == "not_finite"


def test_peak_memory_is_8_bytes_per_event_plus_block_buffers(predictor, specimen):
    sample = make_sample(np.tile(specimen.events, (40, 1)), CHANNELS, spillover=specimen.spillover)
    tracemalloc.start()
    predictor.predict(sample)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * len(sample) + 8e6 * (1 + predictor.tube_scorers[0].backend.thread_count)


def test_events_of_float32_file_are_not_copied(specimen):
    content = specimen.to_fcs()
    assert np.shares_memory(read_sample(content).events.matrix, np.frombuffer(content, np.uint8))
