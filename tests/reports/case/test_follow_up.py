"""Reports of follow-up specimens: the label, the log change and the diagnostic phenotype."""

import math
from dataclasses import replace

import numpy as np
import pytest

from cytoserve.data.case import CaseSample
from cytoserve.data.io.reading import read_sample
from cytoserve.engine.result import Prediction
from cytoserve.postprocessing.burden.estimation import Burden
from cytoserve.reports.case.page import render_case_report
from cytoserve.reports.case.time_course import Visit, format_log_changes
from tests.support import cohorts
from tests.support.commands import run_cli
from tests.support.reports.pages import decode_bytes, extract_plot_data, extract_text, parse_html, score_sample


def make_burden(status, fraction, reference="cohort"):
    return Burden(fraction, [0, 2 * fraction], 0, 1000, 0.001, 0.002, status, lob=0.0005, reference=reference)


def test_log_change_is_bound_for_negative_visit_and_skips_visit_without_burden():
    burdens = [
        make_burden("quantified", 0.1),
        None,
        make_burden("quantified", 0.01),
        make_burden("inadequate", 0.0001),
        make_burden("not_detected", 0.0001),
        make_burden("not_detected", 0.0002, "diagnostic"),
        make_burden("detected", 0.0001),  # In another tube only.
        make_burden("detected", 0.01),
    ]
    visits = [Visit("", "", burden, False) for burden in burdens]
    empty_changes = ("", "")
    expected = [
        empty_changes,
        empty_changes,
        ("-1.00", "-1.00"),
        empty_changes,
        ("≤ -1.00", "≤ -2.00"),
        ("", "≤ -2.00"),
        empty_changes,
    ]
    assert format_log_changes(visits, None) == [*expected, ("≥ +1.00", "≈ -1.00")]
    assert format_log_changes(visits, 0.05)[4:6] == [("", "≤ -0.30"), ("", "≤ -2.00")]


def test_negative_label_reads_not_detected_and_validated_limit_is_not_excluded(follow_up, cll_predictor):
    result, samples = score_sample(cll_predictor, follow_up.negative)
    prediction = Prediction("healthy", {"healthy": 0.9, "cll": 0.1}, True)
    result = replace(result, prediction=prediction, burden=make_burden("not_detected", 0.0001), flags=[])
    html = render_case_report(cll_predictor.card, result, samples, validated_lod=0.03)
    assert extract_text(html, "//*[@id='call']") == "not detected"
    assert "up to 3% cannot be excluded" in extract_text(html, "//*[@id='burden']")


def test_diagnostic_cells_are_plotted_on_axes_of_specimen(follow_up, cll_predictor):
    diagnostic = [CaseSample(read_sample(follow_up.diagnostic))]
    result, samples = score_sample(cll_predictor, follow_up.positive, diagnostic=diagnostic)
    phenotype = result.samples[0].diagnostic_phenotype.copy()
    html = render_case_report(cll_predictor.card, result, samples)
    [plot_data] = extract_plot_data(html)
    is_marked = decode_bytes(plot_data["marked"]).astype(bool)
    marked_medians = [np.median(decode_bytes(axis["bins"])[is_marked]) for axis in plot_data["axes"][:-1]]
    diagnostic_medians = [np.median(decode_bytes(bins)) for bins in plot_data["diagnostic"]["bins"]]
    assert diagnostic_medians == pytest.approx(marked_medians, abs=8)
    assert "Diagnostic sample diagnostic.fcs" in extract_text(html)
    np.testing.assert_array_equal(result.samples[0].diagnostic_phenotype, phenotype)  # It is cached.


def test_report_of_several_visits_has_log_change_and_diagnostic_phenotype(follow_up, tmp_path):
    rows = [["file", "subject", "visit"], [follow_up.positive, "p", "day 1"], [follow_up.lower, "p", "day 2"]]
    options = ["--manifest", cohorts.write_table(tmp_path / "visits.csv", rows), "--out", tmp_path]
    assert run_cli("report", "cll/1", *options, "--diagnostic", follow_up.diagnostic).status == 0
    html = (tmp_path / "lower.report.html").read_bytes()
    log_change = parse_html(html).xpath("//*[@id='course']//tr[td]")[1][3].text
    assert float(log_change.split()[-1]) == pytest.approx(math.log10(0.3), abs=0.1)
    assert "diagnostic" in extract_plot_data(html)[0]
