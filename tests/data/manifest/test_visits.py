import pandas as pd
import pytest

from cytoserve.data.manifest.visits import order_cohort_visits, order_visits
from cytoserve.errors import InputError
from cytoserve.models.variants import VisitMode
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions
from tests.support import cohorts


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([], []),
        (["Day 10", "day 2", "day -6"], [2, 1, 0]),
        (["d-7", "d-3"], [1, 0]),
        (["D0", "D+14", "D-7", "D-14"], [3, 2, 0, 1]),
        (["Day 14", "Day-7"], [1, 0]),
        (["02022024", "15012024"], [1, 0]),
        (["20120115", "20111201"], [1, 0]),
        (["1h pre-dose", "2h pre-dose"], [1, 0]),
        (["12m", "3m", "2w"], [2, 1, 0]),
        (["2 marrow", "1 blood"], [1, 0]),
        (["week 2", "week 1.5"], [1, 0]),
        (["C2D1", "C1D15", "C1D8"], [2, 1, 0]),
        (["2024-02-01", "2023-12-31 08:00"], [1, 0]),
        (["2024/1/2", "2023/12/31"], [1, 0]),
        (["post", "pre"], [1, 0]),
        (["follow-up", "post-treatment", "baseline", "on treatment"], [2, 3, 1, 0]),
        (["Day 29", "Diagnosis", "Day 15"], [1, 2, 0]),
        (["relapse", "diagnosis"], [1, 0]),
        (["Month 3", "Week 2", "D+100", "24h", "Baseline", "Screening"], [5, 4, 3, 1, 0, 2]),
        (["1 week before surgery", "2 days after surgery", "2 weeks before surgery"], [2, 0, 1]),
        (["1/2/2024", "31/12/2023"], [1, 0]),
        (["02/15/2024", "01/20/2024"], [1, 0]),
        (["03.04.2024", "01.02.2024"], [1, 0]),
        (["5 Mar 2024", "20 Jan 2024"], [1, 0]),
        (["1/2024", "12/2023"], [1, 0]),
        (["10 maintenance", "1 induction", "2 consolidation"], [1, 2, 0]),
    ],
)
def test_names_determine_order(names, expected):
    assert order_visits(names) == expected
    cohort_order = order_cohort_visits(("subject", name) for name in names)
    assert cohort_order == [names[index] for index in expected]


@pytest.mark.parametrize(
    "names",
    [
        ["01/02/2024", "02/01/2024"],
        ["remission", "relapse"],
        ["Day 1 pre-dose", "Day 8 pre-dose"],
        ["D-7", "D1", "D14"],
        ["30m", "2h"],
        ["28-Jan", "3-Feb"],
        ["150124", "020224"],
        ["post-induction", "pre-transplant"],
        ["baseline", "day -7"],
        ["day 7", "week 1"],
        ["day 15", "post"],
        ["day 30 post induction", "day 7 post transplant"],
    ],
)
def test_undetermined_order_is_rejected(names):
    with pytest.raises(InputError, match=names[0]) as raised:
        order_visits(names)
    assert raised.value.code == "ambiguous_visits"


@pytest.mark.parametrize("rows", ["a:x a:y b:y b:x", "a:x a:z b:y b:z", "a:01/02/2024 a:02/01/2024"])
def test_contradictory_or_incomplete_cohort_order_is_rejected(rows):
    with pytest.raises(InputError) as raised:
        order_cohort_visits(tuple(row.split(":")) for row in rows.split())
    assert raised.value.code == "ambiguous_visits"


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("a:post b:pre b:post", ["pre", "post"]),
        ("a:pre a:post b:mid b:post c:pre c:mid", ["pre", "mid", "post"]),
        ("a:pre a:post a:pre a:post", ["pre", "post"]),
        ("a:pre a:post b:post b:pre", ["pre", "post"]),
        ("a:relapse b:remission b:relapse", ["remission", "relapse"]),
        ("a:v10 a:v2", ["v2", "v10"]),
    ],
)
def test_cohort_order_merges_sequences_of_subjects(rows, expected):
    assert order_cohort_visits(tuple(row.split(":")) for row in rows.split()) == expected


@pytest.mark.parametrize(
    ("visits", "expected_visits", "leaks_label"),
    [(["pre", "post", "pre", "post"], ["pre", "post"], False), (["v1", "v2", "v3", "v4"], [], True)],
)
def test_cohort_records_visit_order_and_label_leak(tmp_path, visits, expected_visits, leaks_label):
    frame = pd.read_csv(cohorts.write_binary_cohort(tmp_path, subject_count=4, cell_count=50))[["file"]]
    frame = frame.assign(subject=list("aabb"), label=[0, 0, 1, 1], visit=visits)
    cohort = load_cohort(frame, None, CohortOptions(files=tmp_path), VisitMode.LONGITUDINAL)
    assert (cohort.visits, cohort.visits_leak_label) == (expected_visits, leaks_label)
