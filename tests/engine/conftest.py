import numpy as np
import pytest

import cytoserve
from cytoserve.data.simulation import simulate_specimen


@pytest.fixture(scope="session")
def predictor(cll):
    return cytoserve.load("cll")


@pytest.fixture(scope="session")
def specimen():
    """A new specimen for the model `cll`, with 60,000 events and a burden of 0.5%."""
    return simulate_specimen(np.random.default_rng(7), 60_000, 0.005)
