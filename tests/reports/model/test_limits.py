"""The limits in the output of `explain` and `validate`."""

import numpy as np
import pytest

import cytoserve
from cytoserve.data.io.reading import read_sample
from cytoserve.data.simulation import simulate_specimen
from cytoserve.postprocessing.burden.estimation import estimate_burden
from tests.support import cohorts
from tests.support.commands import run_cli
from tests.support.reports.pages import extract_text


def test_explain_shows_limits_of_blank_with_median_cell_count(cll, cll_predictor, tmp_path):
    [limits] = run_cli("explain", "cll/1", "--json").records[0]["limits"]
    assert limits["cells"] == pytest.approx(
        np.median([len(read_sample(path)) for path in cll.parent.glob("S0??.fcs")]), abs=1
    )
    blank = estimate_burden(cll_predictor.card.tubes[0].limits, np.zeros(limits["cells"]), 0, limits["cells"])
    assert (limits["lob"], limits["lod"], limits["lloq"]) == (blank.lob, blank.lod, blank.lloq)
    assert limits["healthy_subjects"] == 6
    text = run_cli("explain", "cll/1", "--html", tmp_path / "model.html").stdout
    for output in (text, extract_text((tmp_path / "model.html").read_bytes(), "//*[@id='limits']")):
        assert f"{100 * blank.lod:.3g}%" in output


def test_validation_lists_missed_rows_and_measures_limits_without_diagnostic_file(
    cll, cll_predictor, follow_up, tmp_path
):
    missed_path = tmp_path / "Zebedee.fcs"
    missed_path.write_bytes(simulate_specimen(np.random.default_rng(7), 6000, 0).to_fcs())
    rows = [
        ["file", "subject", "label", "burden", "diagnostic_file"],
        [follow_up.negative, "Zebedee1", "healthy", 0, follow_up.diagnostic],
        [follow_up.positive, "Zebedee2", "cll", follow_up.burden, follow_up.diagnostic],
        [missed_path, "Zebedee3", "cll", 0.0001, cll.with_name("S001.fcs")],  # A training file.
    ]
    manifest_path = cohorts.write_table(tmp_path / "cases.csv", rows)
    result = cytoserve.validate(cll_predictor, manifest_path)
    assert [(case.row, case.true_burden) for case in result.report.missed_cases] == [(4, 0.0001)]
    assert " 4 cll " in extract_text(result.html, "//*[@id='missed']")
    assert "Zebedee" not in result.html
    cohort_report = cytoserve.validate(cll_predictor, manifest_path, column={"diagnostic_file": "none"}).report
    assert cohort_report.dilutions == result.report.dilutions != []
    assert cohort_report.limit_of_blank == result.report.limit_of_blank
    assert cohort_report.missed_cases[0].lod != result.report.missed_cases[0].lod
