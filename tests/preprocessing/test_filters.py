import numpy as np
import pandas as pd
import pytest

import cytoserve
from cytoserve.data.io.fcs.writer import write_fcs
from cytoserve.data.sample import Channel, Spillover
from cytoserve.errors import InputError
from cytoserve.preprocessing.filters import plan_cleanup
from cytoserve.preprocessing.gates import Gate
from cytoserve.preprocessing.marker_selection import choose_markers
from cytoserve.preprocessing.panel_fitting import PanelPlan, fit_panel
from cytoserve.preprocessing.preprocessor import PreparedSample, Preprocessor
from tests.support import cohorts
from tests.support.commands import run_cli

CHANNELS = [*cohorts.make_channels(), Channel("FSC-A"), Channel("FSC-H"), Channel("Time")]
CD3, CD4, AREA, TIME = 0, 1, 6, 8
EVENT_COUNT = 10_000
MAX_INTENSITY = 262_143
SATURATED_ROWS = slice(0, None, 100)
DOUBLET_ROWS = slice(7, None, 50)
ZERO_ROWS = slice(1, None, 3)


def simulate_acquisition(seed=0, burden=0.0):
    """Return a stable acquisition with 1% saturated events, 2% doublets, and CD4 at zero in a third."""
    rng = np.random.default_rng(seed)
    stains = rng.permutation(cohorts.simulate_cells(rng, EVENT_COUNT, burden))
    height = rng.normal(50_000, 5000, EVENT_COUNT)
    events = np.column_stack(
        [stains, height * rng.uniform(1.1, 1.3, EVENT_COUNT), height, rng.exponential(1, EVENT_COUNT).cumsum()]
    )
    events[SATURATED_ROWS, CD3] = MAX_INTENSITY
    events[ZERO_ROWS, CD4] = 0
    events[DOUBLET_ROWS, AREA] *= 2
    return events.astype(np.float32)


def compute_retained_mask(events, steps=(), gates=(), **sample_options):
    """Return the mask of the `events` that pass a panel fitted to other acquisitions."""
    markers, _ = choose_markers(CHANNELS, cohorts.MARKERS, {})
    plan = PanelPlan(markers, cleanup=plan_cleanup(markers, CHANNELS, steps, list(map(Gate.parse, gates))))
    panel = fit_panel(plan, [cohorts.make_sample(simulate_acquisition(seed), CHANNELS) for seed in (1, 2)])
    block = PreparedSample(cohorts.make_sample(events, CHANNELS, **sample_options), Preprocessor(panel)).read_block(
        slice(None)
    )
    return np.ones(len(events), bool) if block.is_retained is None else block.is_retained


def test_no_event_is_removed_by_default():
    assert compute_retained_mask(simulate_acquisition()).all()


@pytest.mark.parametrize(
    ("step", "rows"), [("margins", SATURATED_ROWS), ("doublets", DOUBLET_ROWS), ("time", slice(0))]
)
def test_step_removes_exactly_its_target_events(step, rows):
    assert (
        np.flatnonzero(~compute_retained_mask(simulate_acquisition(burden=0.3), [step])).tolist()
        == list(range(EVENT_COUNT))[rows]
    )


@pytest.mark.parametrize("anomaly", ["clog", "dimming"])
def test_unstable_interval_is_removed(anomaly):
    events = simulate_acquisition()
    affected_rows = slice(4000, 5000)
    if anomaly == "clog":
        time_deltas = np.diff(events[:, TIME], prepend=0)
        time_deltas[affected_rows] *= 10
        events[:, TIME] = time_deltas.cumsum()
    else:
        events[affected_rows, :AREA] /= 20
    assert np.flatnonzero(~compute_retained_mask(events, ["time"])).tolist() == list(range(EVENT_COUNT))[affected_rows]


def test_gate_applies_to_compensated_values():
    events = simulate_acquisition()
    uncompensated_events = events.copy()
    uncompensated_events[:, CD4] += events[:, CD3] / 2
    spillover = Spillover(["FL1-A", "FL2-A"], [[1, 0.5], [0, 1]])
    expected = (events[:, CD4] > 1000) & (events[:, CD4] < 5000) & (events[:, AREA] < 70_000)
    assert (
        compute_retained_mask(uncompensated_events, gates=["1e3 < cd4 < 5000", "FSC-A<7e4"], spillover=spillover)
        == expected
    ).all()


@pytest.mark.parametrize("text", ["CD3", "CD3>high", "5<CD3<1", "CD3>1,000", "CD3=4"])
def test_invalid_gate_is_rejected(text):
    with pytest.raises(InputError, match="not a gate"):
        Gate.parse(text)


def test_steps_are_stored_and_produce_equal_counts_for_fcs_and_table(tmp_path):
    rows = [["file", "subject", "label"]]
    for number in range(4):
        (tmp_path / f"{number}.fcs").write_bytes(write_fcs(simulate_acquisition(number, 0.2 * (number % 2)), CHANNELS))
        rows.append([f"{number}.fcs", f"s{number}", number % 2])
    manifest = cohorts.write_table(tmp_path / "manifest.csv", rows)
    options = ["--clean", "margins,doublets,time", "--gate", "CD45>3000", "--folds", 0, "--max-cells", 500]
    training_result = run_cli(
        "train", manifest, "--model", "csnn-class", "--name", "clean", *options, *cohorts.FAST_CSNN_OPTIONS
    )
    assert "time, margins, doublets, CD45>3000" in training_result.stderr

    events = simulate_acquisition(9, 0.1)
    is_retained = events[:, 5] > 3000
    is_retained[SATURATED_ROWS] = is_retained[DOUBLET_ROWS] = False
    counts = {
        "finite": EVENT_COUNT,
        "time": EVENT_COUNT,
        "margins": 9900,
        "doublets": 9700,
        "CD45>3000": is_retained.sum(),
    }
    table = pd.DataFrame(events, columns=[channel.name for channel in CHANNELS]).iloc[:, ::-1]
    from_fcs, from_table = map(cytoserve.load("clean").predict, [write_fcs(events, CHANNELS), table.to_csv().encode()])
    assert from_fcs.to_dict()["samples"][0]["cleanup"] == counts
    assert (np.isfinite(from_fcs.cell_scores) == is_retained).all()
    np.testing.assert_allclose(from_table.cell_scores, from_fcs.cell_scores, atol=1e-5)
    assert "margins 9,900, doublets 9,700" in run_cli("predict", "clean", tmp_path / "0.fcs").stdout
    with pytest.raises(InputError, match="no event is left after the step CD45>3000"):
        cytoserve.load("clean").predict(table.assign(CD45=table.CD45.clip(upper=2999)))


def test_gate_applies_only_to_tubes_with_its_marker(tmp_path):
    manifest = cohorts.write_two_tube_cohort(tmp_path)
    first_tube, second_tube = run_cli("check", manifest, "--gate", "CD3>0", "--gate", "CD45>1").stderr.split("Tube B")
    assert "after: CD3>0, CD45>1\n" in first_tube
    assert "after: CD45>1\n" in second_tube
    for option, message in [("--gate=CD99>0", "gate CD99>0"), ("--clean=doublets", "FSC-H"), ("--clean=dirt", "dirt")]:
        result = run_cli("check", manifest, option)
        assert (result.status, message in result.stdout) == (2, True)
