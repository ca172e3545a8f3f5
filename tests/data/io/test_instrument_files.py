"""Public instrument files, and small files that each have one format violation."""

import json

import flowio
import numpy as np
import pytest

from cytoserve.data.channels import Marker
from cytoserve.data.io.reading import read_sample
from cytoserve.data.sample import UnusableSpillover
from cytoserve.errors import InputError
from cytoserve.preprocessing.compensation import Compensation, Compensator
from tests.support.commands import run_cli


@pytest.fixture
def instrument_directory(real_data):
    return real_data / "fcs-zoo"


def read_compensated(path, *markers):
    markers = [Marker(name, name) if isinstance(name, str) else name for name in markers]
    return Compensator(read_sample(path), markers, Compensation()).read_finite_cells(slice(None)).T


def test_every_data_set_matches_reference_values(instrument_directory):
    for file, first_data_set in json.loads((instrument_directory / "expected.json").read_text()).items():
        for number, expected in enumerate([first_data_set, *first_data_set.get("later_data_sets", [])], 1):
            (record,) = run_cli(
                "inspect",
                f"{instrument_directory / file}#{number}" if number > 1 else instrument_directory / file,
                "--json",
            ).records
            assert (record["events"], record["channels"]) == (expected["events"], expected["channels"]), file
            assert [marker or "" for marker in record["markers"]] == expected["markers"], file
            assert record["medians"] == pytest.approx(expected["median_scale"], rel=1e-6), file
        sample = read_sample(instrument_directory / file, data_set=1)
        matrix = first_data_set["spillover"]
        assert (len(sample.data_sets) or 1) == first_data_set["data_sets"], file
        assert (sample.spillover is None) == (matrix is None), file
        assert isinstance(sample.spillover, UnusableSpillover) == bool(matrix and not matrix["has_numbers"]), file
        if matrix and matrix["has_numbers"]:
            names = [first_data_set["channels"][int(name) - 1] if name.isdigit() else name for name in matrix["names"]]
            is_exact_identity = sample.spillover.is_close_to_identity(1e-8)
            assert (sample.spillover.detectors, is_exact_identity) == (names, matrix["identity"]), file
            assert sample.spillover.is_identity == (is_exact_identity or file == "cytek-aurora-unmixed.fcs"), file


@pytest.mark.parametrize("file", ["attune-nxt", "bd-accuri-c6plus-int32", "bd-facscan-fcs20-log-latin1"])
def test_values_match_flowio(instrument_directory, file):
    sample = read_sample(instrument_directory / f"{file}.fcs")
    values = sample.events.take(slice(None), range(len(sample.channels))).T
    np.testing.assert_allclose(values, flowio.FlowData(str(instrument_directory / f"{file}.fcs")).as_array(), rtol=1e-6)


def test_compensated_flag_is_set_only_for_compensated_files(instrument_directory):
    files = [file for file in instrument_directory.iterdir() if file.suffix in (".fcs", ".lmd")]
    compensated_names = {file.name for file in files if read_sample(file, data_set=1).compensated}
    assert compensated_names == {
        "bd-lsr2-already-compensated.fcs",
        "coulter-fc500-10bit.lmd",
        "coulter-fc500-two-datasets.lmd",
    }


def test_lmd_defaults_to_compensated_display_data_set(instrument_directory):
    display_sample, raw_sample = (
        read_sample(instrument_directory / f"coulter-fc500-10bit.lmd{suffix}") for suffix in ("", "#2")
    )
    fl1, fl2 = raw_sample.read_channel(2) / 1024, raw_sample.read_channel(3) / 1024
    is_bright = (fl1 > 5) & (fl2 > 5)
    assert np.median((fl2 - display_sample.read_channel(3))[is_bright] / fl1[is_bright]) == pytest.approx(
        0.112, abs=0.04
    )
    assert isinstance(raw_sample.spillover, UnusableSpillover)


def test_multi_sample_file_requires_data_set_number(instrument_directory):
    with pytest.raises(InputError, match=r"4 samples.*108 events.*50,081 events"):
        read_sample(instrument_directory / "guava-muse-four-datasets.fcs")


@pytest.mark.parametrize(
    ("file", "markers", "first_row"),
    [
        ("duplicate-marker", [Marker("CD45", "FL2-A")], [20]),
        ("empty-marker", ["CD4"], [20]),
        ("spaced-marker", ["CD19", "TCR\u03b3\u03b4 (pan)"], [10, 20]),
        ("exported-compensated", ["FL1-A", "FL2-A"], [10, 20]),
        ("spillover", ["FL1-A", "FL2-A"], [10, 18]),
        ("spillover-by-number", ["FL1-A", "FL2-A"], [10, 18]),
        ("float-with-log-keyword", ["FL1-A", "FL2-A"], [5000, 2]),
        ("log-and-gain", ["FL1-A", "FL2-A"], [100, 50]),
        ("zero-gain", ["FL1-A", "FL2-A"], [10, 20]),
        ("column-type-3.2", ["FL1-A", "FL2-A"], [1, 7]),
    ],
)
def test_unambiguous_violation_is_corrected(real_data, file, markers, first_row):
    assert read_compensated(real_data / "fcs-cases" / f"{file}.fcs", *markers)[0] == pytest.approx(first_row)


@pytest.mark.parametrize(
    ("file", "marker", "message", "is_readable"),
    [
        ("duplicate-channel", "FL1-A", "channel 1.*channel 2", True),
        ("duplicate-marker", "CD45", "FL1-A.*FL2-A", True),
        ("spillover-unknown-channel", "FL1-A", "FL9-A", True),
        ("no-events", "FL1-A", r"no-events\.fcs.*empty", False),
        ("wrong-total", "FL1-A", "1000 .* 3", False),
    ],
)
def test_ambiguous_violation_raises_specific_error(real_data, file, marker, message, is_readable):
    path = real_data / "fcs-cases" / f"{file}.fcs"
    assert run_cli("inspect", path).status == (0 if is_readable else 2)
    with pytest.raises(InputError, match=message):
        read_compensated(path, marker)


def test_non_finite_events_are_excluded_and_counted(real_data):
    path = real_data / "fcs-cases" / "not-finite.fcs"
    assert len(read_compensated(path, "FL1-A", "FL2-A")) < 3
    assert "not finite in 1 of" in run_cli("inspect", path).stdout
