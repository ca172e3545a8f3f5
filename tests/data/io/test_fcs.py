import contextlib
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from cytoserve.data.channels import Marker
from cytoserve.data.io.fcs.writer import write_fcs
from cytoserve.data.io.reading import read_sample
from cytoserve.data.sample import Channel, Spillover
from cytoserve.errors import InputError
from cytoserve.preprocessing.compensation import Compensation, Compensator
from tests.support.commands import run_cli
from tests.support.fcs_files import DATA_START, EVENTS, build_fcs_file, read_values

SPILLOVER_TEXT = "2,FL1,FL2,1,0.2,0,1"
DATA_END = DATA_START + EVENTS.nbytes - 1


def read_compensated(content, **compensation_options):
    markers = [Marker("FL1", "FL1"), Marker("FL2", "FL2")]
    return (
        Compensator(read_sample(content), markers, Compensation(**compensation_options))
        .read_finite_cells(slice(None))
        .T
    )


@given(
    arrays(np.float32, st.tuples(st.integers(1, 20), st.just(3)), elements=st.floats(width=32)),
    st.lists(st.from_regex(r"[A-Z][\w/|, -]{0,8}\w", fullmatch=True), min_size=6, max_size=6),
)
def test_write_and_read_round_trip(events, names):
    channels = [Channel(*names[index : index + 2]) for index in (0, 2, 4)]
    sample = read_sample(write_fcs(events, channels))
    assert sample.channels == channels
    np.testing.assert_array_equal(read_values(sample), events)


@given(st.lists(st.sampled_from([8, 10, 16, 24, 32]), min_size=1, max_size=4), st.booleans(), st.data())
def test_integers_of_any_width_are_masked_and_scaled(bit_counts, is_little_endian, data):
    stored_values = [
        data.draw(st.lists(st.integers(0, 2**bit_count - 1), min_size=3, max_size=3)) for bit_count in bit_counts
    ]
    ranges = [2 ** data.draw(st.integers(4, bit_count)) for bit_count in bit_counts]
    keywords = {"$DATATYPE": "I", "$BYTEORD": "1,2" if is_little_endian else "4,3,2,1"}
    expected = np.transpose(stored_values) % ranges * 1.0
    for index, (bit_count, value_range) in enumerate(zip(bit_counts, ranges, strict=True)):
        keywords |= {f"$P{index + 1}B": bit_count, f"$P{index + 1}R": value_range}
        scale = data.draw(st.sampled_from(["plain", "log", "gain", "time"]))
        if scale == "log":
            keywords[f"$P{index + 1}E"] = "4,0.1"
            expected[:, index] = 0.1 * 10 ** (4 * expected[:, index] / value_range)
        elif scale != "plain":
            keywords |= {f"$P{index + 1}G": 4, f"$P{index + 1}N": scale, "$TIMESTEP": 0.01}
            expected[:, index] *= 0.01 if scale == "time" else 0.25
    stored_bytes = b"".join(
        column[row].to_bytes(-(-bit_count // 8), "little" if is_little_endian else "big")
        for row in range(3)
        for column, bit_count in zip(stored_values, bit_counts, strict=True)
    )
    sample = read_sample(build_fcs_file(stored_bytes, keywords, channel_count=len(bit_counts)))
    np.testing.assert_allclose(read_values(sample), expected, rtol=1e-6)
    assert sample.events.take(np.array([2, 0]), [0])[0] == pytest.approx(expected[[2, 0], 0])


@pytest.mark.parametrize(
    "content",
    [
        build_fcs_file(header_data_offsets=(0, 0)),
        build_fcs_file(header_data_offsets=(DATA_START - 9, DATA_END)),
        build_fcs_file(keywords={"$BEGINDATA": DATA_START - 9, "$ENDDATA": DATA_END - 9}),
        build_fcs_file(keywords={"$ENDDATA": DATA_END + 1}, header_data_offsets=(DATA_START, DATA_END + 1)),
        build_fcs_file(keywords={"$ENDDATA": DATA_END - 1}, header_data_offsets=(DATA_START, DATA_END - 1)),
        build_fcs_file(keywords={"$BEGINDATA": None, "$ENDDATA": None, "$TOT": None}, version="2.0"),
        build_fcs_file(keywords={"$PAR": None, "  $par ": " 002 ", "$P1S": "", "$P2G": " ", "$P1E": "0,0,0,0"}),
        build_fcs_file(keywords={"$NEXTDATA": 99999, "$MODE": None}),
        build_fcs_file(EVENTS.tobytes() + bytes(40)),
        build_fcs_file(EVENTS.astype(">f8").tobytes(), {"$DATATYPE": "D", "$BYTEORD": "4,3,2,1"}),
        build_fcs_file(raw_text="$DATE/01/02/"),
    ],
    ids=range(11),
)
def test_recoverable_format_violations_preserve_values(content):
    sample = read_sample(content)
    assert sample.channels == [Channel("FL1"), Channel("FL2")]
    np.testing.assert_array_equal(read_values(sample), EVENTS)


def test_unescaped_delimiter_does_not_truncate_marker():
    assert read_sample(build_fcs_file(raw_text="$P1S/CD3/CD19/")).channels[0].marker == "CD3/CD19"


@pytest.mark.parametrize(
    ("keywords", "code", "message"),
    [
        ({"$DATATYPE": "A"}, "unsupported_fcs", "ASCII"),
        ({"$MODE": "U"}, "unsupported_fcs", "histograms"),
        ({"$BYTEORD": "3,4,1,2"}, "unsupported_fcs", "byte order"),
        ({"$TOT": 2}, "bad_fcs", "2 events .* has 3"),
        ({"$P1G": "high"}, "bad_fcs", "P1G"),
        ({"$BEGINDATA": DATA_START + 4, "$ENDDATA": DATA_END + 4}, "bad_fcs", "disagree"),
        ({"$TOT": 10**12}, "too_large", "events"),
        ({"$PAR": 10**12}, "too_large", "channels"),
    ],
)
def test_unsupported_or_ambiguous_file_is_rejected(keywords, code, message):
    with pytest.raises(InputError, match=message) as raised:
        read_sample(build_fcs_file(keywords=keywords) + bytes(100))
    assert raised.value.code == code


@pytest.mark.parametrize(
    "keywords",
    [
        {"SPILL": "2,FL1,FL2,100,20,0,100"},
        {"SPILL": SPILLOVER_TEXT, "APPLY COMPENSATION": "TRUE", "transformation": "applied"},
        {"$BEGINSTEXT": DATA_END + 1, "$ENDSTEXT": DATA_END + 8 + len(SPILLOVER_TEXT)},
    ],
)
def test_spillover_matrix_is_parsed_and_applied(keywords):
    supplement = f"/SPILL/{SPILLOVER_TEXT}/".encode()
    assert read_compensated(build_fcs_file(keywords=keywords) + supplement)[0] == pytest.approx([10, 18])


@pytest.mark.parametrize(
    "keywords",
    [
        {"SPILL": "2,FL1,FL2"},
        {"SPILL": "2,FL1,FL2,1,x,0,1"},
        {"SPILL": SPILLOVER_TEXT, "$SPILLOVER": "2,FL1,FL2,1,0,0,1"},
        {"SPILL": SPILLOVER_TEXT, "transformation": "custom"},
        {"$COMP": "2,1,0.2,0,1"},
    ],
)
def test_unusable_matrix_blocks_compensation_but_not_inspection(keywords, tmp_path):
    content = build_fcs_file(keywords=keywords)
    (tmp_path / "tube.fcs").write_bytes(content)
    assert "cannot be compensated" in run_cli("inspect", tmp_path / "tube.fcs").stdout
    with pytest.raises(InputError) as raised:
        read_compensated(content)
    assert raised.value.code == "bad_spillover"
    assert "compensated=True" in raised.value.message
    assert read_compensated(content, matrix=Spillover(["FL1", "FL2"], [[1, 0.2], [0, 1]]))[0] == pytest.approx([10, 18])


def test_data_sets_are_selected_by_number_and_have_distinct_digests(tmp_path):
    content = build_fcs_file(keywords={"$NEXTDATA": DATA_END + 1}) + build_fcs_file((EVENTS * 2).tobytes())
    (tmp_path / "plate.fcs").write_bytes(content)
    first = read_sample(content, data_set=1)
    second = read_sample(tmp_path / "plate.fcs#2")
    np.testing.assert_array_equal(read_values(second), 2 * read_values(first))
    assert first.sha256 != second.sha256 == read_sample(content, data_set=2).sha256
    for data_set, code in [(None, "several_samples"), (0, "no_such_data_set"), (3, "no_such_data_set")]:
        with pytest.raises(InputError) as raised:
            read_sample(content, data_set=data_set)
        assert raised.value.code == code


def test_truncated_file_is_rejected():
    content = build_fcs_file()
    for size in range(len(content)):
        with pytest.raises(InputError):
            read_sample(content[:size])


@given(st.integers(10, 41), st.sampled_from(b"0123456789 -x"))
def test_corrupt_offset_raises_error_or_correct_values(offset, byte):
    content = bytearray(build_fcs_file())
    content[offset] = byte
    with contextlib.suppress(InputError):
        np.testing.assert_array_equal(read_values(read_sample(content)), EVENTS)


@given(st.lists(st.tuples(st.integers(58, 290), st.integers(0, 255)), max_size=4))
def test_corrupt_keywords_raise_error_or_all_events(changes):
    content = bytearray(build_fcs_file(keywords={"SPILL": SPILLOVER_TEXT}))
    for offset, byte in changes:
        content[offset] = byte
    with contextlib.suppress(InputError):
        assert read_values(read_sample(content)).shape == EVENTS.shape


def test_reading_does_not_import_flowio():
    program = "import sys, cytoserve.data.io.reading as r; r.read_sample(sys.stdin.buffer.read()); print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", program], input=build_fcs_file(), capture_output=True, check=True)
    assert b"flowio" not in process.stdout.split()


@pytest.mark.parametrize("padding", [b"", b"00000000", bytes(100)])
@pytest.mark.parametrize("first_version", ["2.0", "3.1"])
def test_appended_file_is_another_data_set(padding, first_version):
    content = build_fcs_file(version=first_version) + padding + build_fcs_file((2 * EVENTS).tobytes())
    with pytest.raises(InputError) as raised:
        read_sample(content)
    assert raised.value.code == "several_samples"
    np.testing.assert_array_equal(read_values(read_sample(content, data_set=2)), 2 * EVENTS)


@pytest.mark.parametrize("is_header_correct", [True, False])
@pytest.mark.parametrize(("dtype", "shift", "name"), [("<u2", 2, "Time"), ("<u2", 1, "FL2"), ("<f4", 3, "FL2")])
def test_events_decide_between_two_data_offsets(is_header_correct, dtype, shift, name):
    events = np.column_stack([np.random.default_rng(0).uniform(5, 1000, 200), np.arange(200)]).astype(dtype)
    spans = [(start, start + events.nbytes - 1) for start in (DATA_START, DATA_START + shift)]
    header_span, keyword_span = spans if is_header_correct else spans[::-1]
    keywords = {"$BEGINDATA": keyword_span[0], "$ENDDATA": keyword_span[1], "$P2N": name}
    if dtype == "<u2":
        keywords |= {"$DATATYPE": "I", "$P1B": 16, "$P2B": 16}
    content = build_fcs_file(events.tobytes(), keywords, event_count=200, header_data_offsets=header_span)
    np.testing.assert_array_equal(read_values(read_sample(content + bytes(shift))), events)


def test_marker_names_that_are_not_utf8_stay_distinct():
    content = build_fcs_file(keywords={"$P1S": "TCR#", "$P2S": "TCR%"})
    sample = read_sample(content.replace(b"TCR#", b"TCR\xe1").replace(b"TCR%", b"TCR\xe3"))
    assert [channel.marker for channel in sample.channels] == ["TCR\u00e1", "TCR\u00e3"]


def test_analyte_names_marker_and_unstained_centres_are_noted():
    keywords = {"$P1ANALYTE": "CD3", "$P2ANALYTE": "CD8", "$P2S": "CD4", "$UNSTAINEDCENTERS": "1,FL1,5"}
    sample = read_sample(build_fcs_file(keywords=keywords, version="3.2"))
    assert [channel.marker for channel in sample.channels] == ["CD3", "CD4"]
    assert "$UNSTAINEDCENTERS" in sample.notes[0]
    np.testing.assert_array_equal(read_values(sample), EVENTS)


def test_matrix_with_decimal_commas_is_read_only_if_pairs_produce_unit_diagonal():
    sample = read_sample(build_fcs_file(keywords={"SPILL": "2,FL1,FL2,1,000,0,220,-0,015,1,000"}))
    assert sample.spillover.matrix == [[1, 0.22], [-0.015, 1]]
    sample = read_sample(build_fcs_file(keywords={"SPILL": "2,FL1,FL2,1,0,0,22,0,15,0,1"}))
    assert "8 numbers" in sample.spillover.cause


@pytest.mark.parametrize("transformation", [None, "custom"])
def test_near_identity_matrix_is_identity(transformation):
    keywords = {"$SPILLOVER": "2,FL1,FL2,1,0,0.000001,1", "TRANSFORMATION": transformation}
    assert read_sample(build_fcs_file(keywords=keywords)).spillover.is_identity


def test_spectra_with_unmixed_channels_are_not_a_spillover_matrix():
    sample = read_sample(build_fcs_file(keywords={"SPILL": "2,FL2,FL3,1,0.5,0,0", "BDSPECTRAL UNMIXED": "FL1"}))
    assert (sample.spillover, sample.compensated, sample.raw_detectors) == (None, True, {"FL2", "FL3"})
