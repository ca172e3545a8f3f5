import pytest

from cytoserve.data.channel_names import is_compensated_name
from cytoserve.data.channels import Marker, describe_detector_changes, match_markers
from cytoserve.data.sample import Channel
from cytoserve.errors import InputError
from cytoserve.preprocessing.marker_selection import choose_markers, select_default_markers
from tests.support.cohorts import make_sample


@pytest.mark.parametrize(
    ("marker_name", "channel_name"),
    [
        ("HLA-DR", "HLADR"),
        ("HLA-DR", "hla dr "),
        ("CD19", "142Nd_CD19"),
        ("CD19", "Nd142Di_CD19"),
        ("CD19", "CD19(Nd142)Dd"),
        ("CD19", "CD19_142Nd"),
        ("CD19", "CD19 (v)"),
        ("FL1-A", "Comp-FL1-A"),
        ("FL1-A", "FJComp-FL1-A"),
    ],
)
def test_spellings_of_one_name_match(marker_name, channel_name):
    assert match_markers([Marker(marker_name, "elsewhere")], [Channel("X", "CD1"), Channel("Y", channel_name)]) == [1]


@pytest.mark.parametrize(
    ("marker_name", "channel_name"), [("CD4", "CD45"), ("CD45", "CD45RA"), ("CD4", "CD4-"), ("CD3", "CD112_CD3")]
)
def test_different_marker_on_same_detector_is_rejected_with_suggestion(marker_name, channel_name):
    with pytest.raises(InputError, match=f"lacks the markers {marker_name} .nearest: {channel_name}"):
        match_markers([Marker(marker_name, "FL1-A")], [Channel("FL1-A", channel_name)])


def test_file_without_marker_names_matches_by_detector():
    assert match_markers([Marker("CD4", "FL2-A")], [Channel("FL1-A"), Channel("FL2-A")]) == [1]


def test_unnamed_detector_does_not_match_if_file_names_markers():
    with pytest.raises(InputError, match=r"lacks the markers CD4.* or pass alias="):
        match_markers([Marker("CD4", "FL2-A")], [Channel("FL1-A", "CD3"), Channel("FL2-A")])


def test_duplicate_marker_is_resolved_by_training_detector_or_rejected():
    channels = [Channel("FL1-A", "CD45"), Channel("FL2-A", "CD45")]
    assert match_markers([Marker("CD45", "FL2-A")], channels) == [1]
    with pytest.raises(InputError, match=r"channel 1, CD45 \(FL1-A\) and channel 2, CD45 \(FL2-A\)"):
        match_markers([Marker("CD45", "FL3-A")], channels)


def test_two_markers_cannot_match_one_channel():
    markers, _ = choose_markers([Channel("FL1-A", "CD45"), Channel("FL2-A", "CD45")], None, {})
    with pytest.raises(InputError, match="both match"):
        match_markers(markers, [Channel("FL1-A", "CD45")])


def test_compensated_channel_is_preferred():
    assert match_markers([Marker("CD3", "FL1-A")], [Channel("FL1-A", "CD3"), Channel("Comp-FL1-A", "CD3")]) == [1]


def test_alias_is_symmetric():
    markers, _ = choose_markers([Channel("FL1-A", "PD-1")], None, {"CD279": ["PD1"]})
    assert match_markers(markers, [Channel("FL1-A", "CD3"), Channel("FL5-A", "CD279")]) == [1]


def test_default_markers_exclude_non_biological_channels():
    names = [
        "Time",
        "Event_length",
        "BC3",
        "tSNE1",
        "UMAP_2",
        "FlowSOM_cluster",
        "DNA1",
        "FSC-A",
        "CD3",
        "TIM-3",
        "BCL2",
        "PCNA",
    ]
    markers, exclusions = choose_markers([Channel(name) for name in names], None, {})
    assert [marker.name for marker in markers] == ["FSC-A", "CD3", "TIM-3", "BCL2", "PCNA"]
    assert list(exclusions) == names[:7]


def test_tandem_dyes_are_distinguished_from_principal_components():
    assert select_default_markers([Channel(name) for name in ("FITC", "PC5", "PC5.5", "PC7")]) == ([0, 1, 2, 3], {})
    assert select_default_markers([Channel(name) for name in ("FITC", "PC1", "PC5")])[0] == [0]


@pytest.mark.parametrize(
    ("header", "is_compensated"),
    [
        ("CD3 (FITC-A)", False),
        ("CD3..FITC.A.", False),
        ("CD3 FITC", False),
        ("CD3-FITC-A", False),
        ("FITC CD3", False),
        ("CD3 (Comp-FITC-A)", True),
        ("Comp.FITC.A....CD3", True),
        ("<FITC-A> :: CD3", True),
        ("X.FITC.A.....CD3", True),
    ],
)
def test_exported_header_matches_in_both_directions(header, is_compensated):
    channel = Channel.from_header(header)
    assert is_compensated_name(channel.detector) == is_compensated
    assert match_markers([Marker("CD3", "FITC-A")], [Channel("CD33 PE"), channel]) == [1]
    markers, _ = choose_markers([channel], None, {})
    assert match_markers(markers, [Channel("PE-A", "CD33"), Channel("FITC-A", "CD3")]) == [1]


@pytest.mark.parametrize(
    ("marker", "channel"),
    [
        (Marker("CD3", "FL1"), Channel("FL1", "CD3 PerCP-Cy5.5")),
        (Marker("CD3", "NovaRed 700-A"), Channel("NovaRed 700-A", "CD3 NovaRed 700")),
        (Marker("CD3 (FITC-A)", "CD3 (FITC-A)"), Channel("FITC-A", "CD3")),
        (Marker("IFN\ufffd", "FL1"), Channel("FL1", "IFN\u00e3")),
        (Marker("HLA-A", "HLA-A"), Channel("FL1-H", "HLA-A")),
    ],
)
def test_dye_tags_and_names_of_stored_models_match(marker, channel):
    assert match_markers([marker], [Channel("X", "CD1"), channel]) == [1]


@pytest.mark.parametrize(("name", "other_name"), [("CD45", "CD45 RA"), ("CD3 FITC", "CD4 FITC"), ("PE", "PE-Cy7")])
def test_removing_dye_does_not_merge_markers(name, other_name):
    with pytest.raises(InputError) as raised:
        match_markers([Marker(name, name)], [Channel(other_name)])
    assert raised.value.code == "missing_markers"


@pytest.mark.parametrize("channel", [Channel("FITC-H", "CD3"), Channel("fl1 peak", "CD3"), Channel("CD3 FITC-H")])
def test_height_does_not_replace_area(channel):
    with pytest.raises(InputError, match=channel.detector) as raised:
        match_markers([Marker("CD3", "FITC-A")], [channel])
    assert raised.value.code == "wrong_detector"
    assert match_markers([Marker("CD3", "FITC-A")], [channel, Channel("B530-A", "CD3")]) == [1]


@pytest.mark.parametrize(
    ("detector", "is_new"), [("PE-A", True), ("Comp-FITC-A", False), ("B530-A", False), ("CD3", False)]
)
def test_detector_change_is_described(detector, is_new):
    changes = describe_detector_changes([Marker("CD3", "FITC-A", [], ["B530-A"])], [Channel(detector, "CD3")])
    assert changes == (["CD3 from PE-A instead of FITC-A"] if is_new else [])


@pytest.mark.parametrize("aliases", [{"PD-1": ["CD279"]}, {"cd279": ["PD1"]}])
def test_sample_alias_matches_in_both_directions(aliases):
    sample = make_sample([[1, 2]], [Channel("FL1-A", "CD3"), Channel("FL2-A", "CD279")]).add_aliases(aliases)
    assert match_markers([Marker("PD-1", "FL2-A"), Marker("CD3", "FL1-A")], sample.channels) == [1, 0]


@pytest.mark.parametrize(("marker", "detector"), [("CD279 (PD-1)", "PE-A"), ("CD3", "V1 (420)-A")])
def test_header_with_two_pairs_of_parentheses_is_split(marker, detector):
    assert Channel.from_header(f"{marker} ({detector})") == Channel(detector, marker)


def test_default_markers_exclude_bookkeeping_and_viability_names():
    excluded_names = [
        "Original_ID", "remove_from_all", "GoodVsBad", "File_scattered", "OmiqFileIndex", "AF Index", "Sorted", "L/D",
        "LD APC-Cy7", "Zombie NIR-A", "AViD", "7-AAD-A", "Viability Dye", "FVS780", "DAPI", "cytoserve_score",
        "Aqua Live/Dead", "NIR L/D", "Blue LD", "Live&Dead", "FVS575V", "FVS440UV", "Ghost 780", "Fixable Aqua",
    ]  # fmt: skip
    retained_names = ["CD1d", "IgD", "ID2", "BID", "LDHA", "PI3K", "SORT1", "DAPI-A"]
    markers, _ = choose_markers([Channel(name) for name in excluded_names + retained_names], None, {})
    assert [marker.name for marker in markers] == retained_names


def test_raw_spectral_detectors_are_excluded_only_with_unmixed_stains():
    channels = [Channel("FSC-A"), *(Channel(f"V{number} ({400 + number})-A") for number in range(1, 30))]
    assert select_default_markers(channels)[0] == list(range(30))
    assert select_default_markers([*channels, Channel("FITC-A", "CD3")])[0] == [0, 30]
