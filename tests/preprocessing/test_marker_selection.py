import numpy as np
import pytest

from cytoserve.data.sample import Channel, Spillover
from cytoserve.training.cohort.options import CohortOptions
from cytoserve.training.cohort.panel_planning import plan_tube
from tests.support.cohorts import MARKERS, make_channels, make_sample, simulate_cells

CELL_COUNT = 200


def plan_with_column(make_column, is_rounded=False, **options):
    rng = np.random.default_rng(0)
    samples = []
    for index in range(3):
        events = np.column_stack([simulate_cells(rng, CELL_COUNT, 0), make_column(rng, index)])
        samples.append(make_sample(events.round() if is_rounded else events, [*make_channels(), Channel("extra")]))
    return plan_tube(None, samples, None, CohortOptions(**options), has_other_tubes=False)


@pytest.mark.parametrize(
    "make_column",
    [
        lambda rng, _: np.cumsum(rng.integers(1, 50, CELL_COUNT)),
        lambda rng, _: rng.permutation(CELL_COUNT),
        lambda rng, _: rng.integers(2, size=CELL_COUNT),
        lambda rng, _: rng.integers(12, size=CELL_COUNT),
        lambda _, index: np.full(CELL_COUNT, index),
    ],
    ids=["source row", "shuffled row", "flag", "cluster", "file index"],
)
def test_bookkeeping_column_is_excluded_by_its_values_unless_named(make_column):
    plan = plan_with_column(make_column)
    assert ([marker.name for marker in plan.panel.markers], list(plan.exclusions)) == (MARKERS, ["extra"])
    assert plan_with_column(make_column, markers=["CD3", "extra"]).has_marker("extra")


@pytest.mark.parametrize(
    ("make_column", "is_rounded"),
    [
        (lambda rng, _: rng.integers(1 << 18, size=CELL_COUNT), False),
        (lambda rng, _: np.sort(rng.normal(size=CELL_COUNT)), False),
        (lambda rng, _: rng.poisson(2, CELL_COUNT), True),
        (lambda rng, index: index * rng.normal(size=CELL_COUNT), False),
    ],
    ids=["integer channel", "sorted marker", "dim ion counts", "zero in one sample"],
)
def test_measured_column_is_retained(make_column, is_rounded):
    assert plan_with_column(make_column, is_rounded).has_marker("extra")


def test_uncompensated_twin_is_excluded_and_training_detectors_are_recorded():
    events = np.random.default_rng(0).normal(size=(CELL_COUNT, 3))
    samples = [
        make_sample(
            events,
            [Channel("FITC-A", "CD3"), Channel("FITC-H", "CD3"), Channel(detector, "CD4")],
            spillover=Spillover(["FITC-A", detector], [[1, 0.2], [0, 1]]),
        )
        for detector in ("PE-A", "APC-A")
    ]
    plan = plan_tube(None, samples, None, CohortOptions(), has_other_tubes=False)
    detectors = [(marker.detector, marker.other_detectors) for marker in plan.panel.markers]
    assert (detectors, list(plan.exclusions)) == ([("FITC-A", []), ("PE-A", ["APC-A"])], ["FITC-H"])
