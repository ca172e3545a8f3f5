import numpy as np
import pytest

from cytoserve.data.channels import Marker
from cytoserve.data.sample import Channel
from cytoserve.preprocessing.panel_fitting import PanelPlan, fit_panel
from tests.support import cohorts

RNG = np.random.default_rng(0)
FLOW_EVENTS = cohorts.simulate_cells(RNG, 2000, 0.1)
ION_COUNTS = RNG.poisson(np.where(RNG.random(FLOW_EVENTS.shape) < 0.3, 200, 0.4))


@pytest.mark.parametrize(
    ("events", "detector", "expected"),
    [
        (FLOW_EVENTS, "FL{}-A", "arcsinh:150"),
        (np.arcsinh(FLOW_EVENTS / 150), "FL{}-A", "none"),
        (ION_COUNTS, "Nd14{}Di", "arcsinh:5"),
        (ION_COUNTS, "column {}", "arcsinh:5"),
        (np.arcsinh(ION_COUNTS / 5), "Nd14{}Di", "none"),
        (10 ** RNG.uniform(0, 4, FLOW_EVENTS.shape), "FL{}-H", "arcsinh:5"),
        (RNG.integers(1024, size=FLOW_EVENTS.shape), "FL{}-H", "none"),
    ],
    ids=["digital", "digital, transformed", "mass", "mass, as a table", "mass, transformed", "analogue", "display"],
)
def test_default_transform_matches_data_type(events, detector, expected):
    channels = [Channel(detector.format(number), name) for number, name in enumerate(cohorts.MARKERS)]
    plan = PanelPlan([Marker(channel.name, channel.detector) for channel in channels])
    assert set(map(str, fit_panel(plan, [cohorts.make_sample(events, channels)]).transforms)) == {expected}
