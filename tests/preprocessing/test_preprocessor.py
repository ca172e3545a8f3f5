import numpy as np
import pytest

from cytoserve.data.channels import Marker
from cytoserve.data.io.reading import read_sample
from cytoserve.data.sample import Channel, Spillover
from cytoserve.data.simulation import CHANNELS, simulate_specimen
from cytoserve.errors import InputError
from cytoserve.preprocessing.compensation import Compensation, Compensator
from cytoserve.preprocessing.marker_selection import choose_markers
from cytoserve.preprocessing.panel_fitting import PanelPlan, fit_panel
from cytoserve.preprocessing.preprocessor import PreparedSample, Preprocessor
from tests.support import cohorts
from tests.support.cohorts import make_sample

SPILLOVER = Spillover(["FL1-A", "FL2-A"], [[1, 0.2], [0, 1]])
MARKER_PAIR = [Marker("FL1-A", "FL1-A"), Marker("FL2-A", "FL2-A")]


def read_compensated(detectors, compensation=None, markers=MARKER_PAIR, events=((10.0, 20.0),), **sample_options):
    sample = make_sample(events, list(map(Channel, detectors)), **sample_options)
    return Compensator(sample, markers, compensation or Compensation()).read_finite_cells(slice(None)).T.tolist()


@pytest.fixture(scope="module")
def specimen():
    return simulate_specimen(np.random.default_rng(0), 4000, 0.1)


@pytest.fixture(scope="module")
def panel(specimen):
    plan = PanelPlan(choose_markers(CHANNELS, None, {})[0], Compensation("required"))
    return fit_panel(plan, [read_sample(specimen.to_fcs())])


def test_preprocessing_matches_numpy_reference(specimen, panel):
    expected = specimen.events[:, :-1].astype(np.float64)
    expected[:, 3:] = np.arcsinh(expected[:, 3:] @ np.linalg.inv(specimen.spillover.matrix) / 150)
    cells = PreparedSample(read_sample(specimen.to_fcs()), Preprocessor(panel)).read_block(slice(None)).cells
    np.testing.assert_allclose(cells.T, (expected - panel.means) / panel.deviations, atol=1e-4)


def test_compensation_is_applied_once():
    assert read_compensated(["FL1-A", "FL2-A"], spillover=SPILLOVER) == [[10, 18]]
    assert read_compensated(["FJComp-FL1-A", "FJComp-FL2-A"], spillover=SPILLOVER) == [[10, 20]]
    assert read_compensated(["FL1-A", "FL2-A"], spillover=SPILLOVER, compensated=True) == [[10, 20]]


def test_spillover_from_non_panel_channel_is_removed():
    assert read_compensated(["FL1-A", "FL2-A"], markers=MARKER_PAIR[1:], spillover=SPILLOVER) == [[18]]


def test_non_finite_value_in_unused_channel_preserves_event():
    assert read_compensated(["FL1-A", "FL2-A", "other"], events=[[10, 20, np.nan]], spillover=SPILLOVER) == [[10, 18]]


@pytest.mark.parametrize("spillover", [None, Spillover(["FL1-A", "FL2-A"], [[1, 0], [0, 1]])])
def test_missing_matrix_is_rejected_if_required(spillover):
    with pytest.raises(InputError, match="no spillover matrix"):
        read_compensated(["FL1-A", "FL2-A"], Compensation("required"), spillover=spillover)


@pytest.mark.parametrize(
    ("spillover", "message"),
    [
        (Spillover(["FL1-A", "FL9-A"], [[1, 0.2], [0, 1]]), "FL9-A"),
        (Spillover(["FL1-A", "FL2-A"], [[1, 1], [1, 1]]), "inverted"),
    ],
)
def test_unusable_matrix_is_rejected(spillover, message):
    with pytest.raises(InputError, match=message):
        read_compensated(["FL1-A", "FL2-A"], spillover=spillover)


@pytest.mark.parametrize(
    "rescale",
    [
        lambda values: np.arcsinh(values / 150),
        lambda values: values * 16,
        lambda values: values / 64,
        lambda values: values * 0,
    ],
)
def test_rescaled_sample_is_rejected(specimen, panel, rescale):
    with pytest.raises(InputError, match="another scale"):
        PreparedSample(make_sample(rescale(specimen.events), CHANNELS, compensated=True), Preprocessor(panel))


@pytest.mark.parametrize("burden", [0, 0.95])
def test_extreme_burden_passes_scale_check(panel, burden):
    sample = read_sample(simulate_specimen(np.random.default_rng(1), 2000, burden).to_fcs())
    assert PreparedSample(sample, Preprocessor(panel)).read_block(slice(None)).cells.shape == (13, 2000)


def test_transformed_values_with_different_cofactor_are_rejected():
    raw_events = cohorts.simulate_cells(np.random.default_rng(0), 2000, 0.1)
    plan = PanelPlan(choose_markers(cohorts.make_channels(), None, {})[0])
    preprocessor = Preprocessor(fit_panel(plan, [make_sample(np.arcsinh(raw_events / 150))]))
    assert (
        PreparedSample(make_sample(np.arcsinh(raw_events / 50)), preprocessor).read_block(slice(None)).is_retained
        is None
    )
    with pytest.raises(InputError, match=r"1\.\d times larger"):
        PreparedSample(make_sample(np.arcsinh(raw_events / 5)), preprocessor)


def test_rare_disease_passes_scale_check_with_two_markers():
    rng = np.random.default_rng(0)
    samples = [make_sample(cohorts.simulate_cells(rng, 500, burden)) for burden in [0] * 9 + [0.2]]
    panel = fit_panel(PanelPlan(choose_markers(cohorts.make_channels(), cohorts.SIGNAL_MARKERS, {})[0]), samples)
    assert PreparedSample(samples[-1], Preprocessor(panel)).read_block(slice(None)).cells.shape == (2, 500)


@pytest.mark.parametrize("rule", ["required", "if_present"])
def test_matrix_on_height_does_not_compensate_area(rule):
    spillover = Spillover(["FL1-H", "FL2-H"], SPILLOVER.matrix)
    detectors = ["FL1-A", "FL2-A", "FL1-H", "FL2-H"]
    with pytest.raises(InputError, match="FL1-H but not FL1-A") as raised:
        read_compensated(detectors, Compensation(rule), events=[[1, 2, 3, 4]], spillover=spillover)
    assert raised.value.code == "missing_spillover"


def test_matrix_of_unused_channels_is_not_inverted_and_is_not_compensation():
    options = {"events": [[1, 2, 3, 4]], "spillover": Spillover(["V1-A", "V2-A"], [[1, 0.5], [0, 0]])}
    detectors = ["FL1-A", "FL2-A", "V1-A", "V2-A"]
    assert read_compensated(detectors, **options) == [[1, 2]]
    with pytest.raises(InputError) as raised:
        read_compensated(detectors, Compensation("required"), **options)
    assert raised.value.code == "missing_spillover"


def test_near_identity_matrix_is_compensation_only_under_tolerance_of_format_1():
    spillover = Spillover(SPILLOVER.detectors, [[1, 0], [1e-6, 1]])
    values = read_compensated(spillover.detectors, Compensation("required", None, 1e-8), spillover=spillover)
    np.testing.assert_allclose(values, [[10, 20]], rtol=1e-5)
    with pytest.raises(InputError) as raised:
        read_compensated(spillover.detectors, Compensation("required"), spillover=spillover)
    assert raised.value.code == "missing_spillover"
