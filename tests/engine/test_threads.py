import pytest
import threadpoolctl

from cytoserve.engine.threads import map_in_threads, use_cancellation_check
from cytoserve.postprocessing.quality import checks


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpoolctl.threadpool_info() if "numpy" in library["filepath"]}


def test_prediction_uses_one_blas_thread_and_restores_callers_limit(predictor, specimen, monkeypatch):
    observed_counts = []
    compute_distances = checks.compute_nearest_distances

    def record_thread_counts(*arrays):
        observed_counts.append(get_blas_thread_counts())
        return compute_distances(*arrays)

    monkeypatch.setattr(checks, "compute_nearest_distances", record_thread_counts)
    with threadpoolctl.threadpool_limits(2, "blas"):
        predictor.predict(specimen.to_fcs())
        assert (observed_counts, get_blas_thread_counts()) == ([{1}], {2})


def test_cancellation_check_stops_processing_between_blocks():
    processed_items = []

    def check_cancellation():
        if len(processed_items) >= 10:
            raise TimeoutError

    with use_cancellation_check(check_cancellation), pytest.raises(TimeoutError):
        map_in_threads(processed_items.append, range(1000), thread_count=2)
    assert len(processed_items) <= 11
    assert map_in_threads(abs, [-1], thread_count=2) == [1]


def test_exception_in_any_block_propagates_to_caller():
    with pytest.raises(ZeroDivisionError):
        map_in_threads(lambda number: 1 / (number - 700), range(1000), thread_count=2)
