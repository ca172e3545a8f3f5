import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import cytoserve
from cytoserve.data.simulation import simulate_specimen
from cytoserve.engine.result import Prediction
from cytoserve.postprocessing.burden.estimation import Burden
from cytoserve.postprocessing.quality.checks import Flag
from cytoserve.preprocessing.transforms import Transform
from cytoserve.reports.case.axes import Axis
from cytoserve.reports.case.downsampling import downsample_cells
from cytoserve.reports.case.page import render_case_report
from tests.support import cohorts
from tests.support.commands import run_cli
from tests.support.reports.pages import decode_bytes, extract_plot_data, extract_text, parse_html, score_sample
from tests.support.reports.unsafe_names import LABEL, MARKERS, UNSAFE_HTML


def simulate_seeded_specimen(cell_count, burden):
    return simulate_specimen(np.random.default_rng(5), cell_count, burden)


def test_million_cell_report_is_under_3_mb_and_plots_all_marked_cells(cll_predictor):
    result, samples = score_sample(cll_predictor, simulate_seeded_specimen(1_000_000, 0.001).to_fcs())
    html = render_case_report(cll_predictor.card, result, samples)
    marked_count = int(samples[0].marked_mask.sum())
    assert len(html) < 3_000_000
    assert decode_bytes(extract_plot_data(html)[0]["marked"]).sum() == marked_count > 0
    assert f"{marked_count:,} cells" in extract_text(html)


@pytest.mark.parametrize("is_rare_population_marked", [False, True])
def test_downsampling_retains_rare_population(is_rare_population_marked):
    rng = np.random.default_rng(0)
    regions = np.concatenate([rng.integers(200, size=400_000), np.full(30, 200)])
    marked_mask = np.concatenate([rng.random(400_000) < 0.4, np.full(30, is_rare_population_marked)])
    scored_mask = np.arange(len(regions)) >= 1000
    rows, weights = downsample_cells(regions, marked_mask & scored_mask, scored_mask, 40_000)
    assert (regions[rows] == 200).sum() == 30
    assert rows.min() >= 1000
    assert len(rows) == pytest.approx(40_000, rel=0.02)
    assert weights[marked_mask[rows]].sum() == pytest.approx(marked_mask.sum(), rel=0.02)


def test_cell_positions_match_compensated_values_and_ticks(cll_predictor):
    specimen = simulate_seeded_specimen(5000, 0.2)
    result, samples = score_sample(cll_predictor, specimen.to_fcs())
    (plot_data,) = extract_plot_data(render_case_report(cll_predictor.card, result, samples))
    axis = next(axis for axis in plot_data["axes"] if axis["name"] == "CD19")
    compensated_values = (specimen.events[:, 3:-1] @ np.linalg.inv(specimen.spillover.matrix))[:, 3]
    tick_positions = {label: position for position, label in axis["ticks"]}
    cell_positions = (decode_bytes(axis["bins"]) + 0.5) / 256
    for label, tick_value in {"0": 0, "10³": 1e3, "10⁴": 1e4}.items():
        is_order_mismatch = (cell_positions > tick_positions[label]) != (compensated_values > tick_value)
        assert abs(cell_positions - tick_positions[label])[is_order_mismatch].max(initial=0) < 1 / 256
    assert [plot_data["axes"][axis_index]["name"] for axis_index in plot_data["pairs"][0]] == ["CD45", "SSC-A"]


@pytest.mark.parametrize(
    ("transform_spec", "value_range", "expected_labels"),
    [
        ("arcsinh:150", (-400, 262_143), {"0", "10³", "10⁴", "10⁵"}),
        ("logicle", (-100, 262_143), {"0", "10³", "10⁴", "10⁵"}),
        ("arcsinh:5", (0, 3000), {"0", "10", "10²", "10³"}),
        ("none", (9000, 262_143), {"0", "50K", "100K", "150K", "200K", "250K"}),
        ("none", (0, 0), {"-1", "-0.5", "0", "0.5", "1"}),
    ],
)
def test_axis_labels_follow_cytometer_conventions(transform_spec, value_range, expected_labels):
    transform = Transform.parse(transform_spec)
    values = transform(np.array(value_range, float))
    ticks = Axis.from_values(transform, values, values).compute_ticks()
    assert {label for _, label in ticks if label} == expected_labels


@pytest.mark.parametrize(
    ("status", "fraction", "expected_text", "excluded_text"),
    [
        ("quantified", 0.0123, "Burden 1.23% 95% interval 0.01% to 2%", "Detected"),
        ("detected", 0.0007, "Detected Below the limit of quantification: about 0.07%", "Not detected"),
        ("detected", 0.01, "Detected Too uncertain to quantify: about 1%", "Below the limit"),
        ("not_detected", 0.0003, "Not detected Below the limit of blank", "0.03%"),
        ("inadequate", 0.0003, "Cannot be assessed", "0.03%"),
        ("uncalibrated", 0.0123, "Mean cell score 0.0123", "Burden"),
    ],
)
def test_burden_text_depends_on_status(cll, cll_predictor, status, fraction, expected_text, excluded_text):
    result, samples = score_sample(cll_predictor, cll.with_name("S001.fcs"))
    if status == "uncalibrated":
        burden = Burden(fraction, None, 12, 1000, None, None, status)
    else:
        burden = Burden(fraction, [0.0001, 0.02], 12, 1000, 0.0005, 0.001, status)
    text = extract_text(
        render_case_report(cll_predictor.card, replace(result, burden=burden), samples), "//*[@id='burden']"
    )
    assert expected_text in text
    assert excluded_text not in text
    assert ("Limit of detection 0.05%. Limit of quantification 0.1%" in text) == (status != "uncalibrated")


def test_indeterminate_result_is_not_displayed_as_negative(cll, cll_predictor):
    card = cll_predictor.card
    result, samples = score_sample(cll_predictor, cll.with_name("S002.fcs"))
    prediction = Prediction("indeterminate", {"healthy": 1.0, "cll": 0.0}, False)
    result = replace(result, prediction=prediction, flags=[Flag("few_cells", "Too few.", "M1")])
    text = extract_text(render_case_report(card, result, samples))
    assert "Call indeterminate The most probable class is healthy, but the model makes no call" in text
    assert "Uncalibrated probability: healthy over 99.9%, cll under 0.1%" in text
    assert "Review this case. Tube M1: Too few." in text
    tied_result = replace(result, prediction=Prediction("indeterminate", {"healthy": 0.5, "cll": 0.5}, False))
    assert "The model makes no call" in extract_text(render_case_report(card, tied_result, samples))
    flagged_negative = replace(result, prediction=replace(prediction, label="healthy"))
    assert b'<section class="no-call">' in render_case_report(card, flagged_negative, samples)


def test_report_escapes_names_and_shows_cleanup_counts(unsafe_sample_path):
    predictor = cytoserve.load("unsafe-names")
    result, samples = score_sample(predictor, unsafe_sample_path, id=UNSAFE_HTML + "\udcff")
    html = render_case_report(predictor.card, result, samples)
    text = extract_text(html)
    assert not parse_html(html).xpath("//img | //b[not(@class)] | //i[not(@class)]")
    assert all(name in text for name in (*MARKERS, LABEL, unsafe_sample_path.name))
    assert f"2,000 with finite values → {result.samples[0].scored:,} in CD8<1000" in text
    assert "Burden Not measured" in text


def test_attention_report_lists_cell_types_and_defines_scores_as_contributions(gene_cohort_path, tmp_path):
    command_result = run_cli("report", "report-genes", "--manifest", gene_cohort_path, "--out", tmp_path)
    assert command_result.status == 0, command_result.stderr
    assert len(list(tmp_path.iterdir())) == 8
    html = (tmp_path / "run_1.report.html").read_bytes()
    text = extract_text(html)
    assert "its contribution to the log odds of disease. It is not a probability" in text
    assert "counts per 10,000" in text
    assert "Marked cells by type: blast" in text
    assert parse_html(html).xpath("//table[.//th='Cell type attention']//td")[0].text == "blast"


def test_time_course_orders_visits_and_includes_rejected_visit(cll, tmp_path):
    for day, burden in {1: 0.4, 15: 0.1, 100: 0}.items():
        (tmp_path / f"{day}.fcs").write_bytes(simulate_seeded_specimen(30_000, burden).to_fcs())
    rows = [[f"{day}.fcs", "../../A", f"day {day}"] for day in (100, 1, 33, 15)]
    manifest_path = cohorts.write_table(tmp_path / "visits.csv", [["file", "subject", "visit"], *rows])
    command_result = run_cli("report", "cll/1", "--manifest", manifest_path, "--out", tmp_path / "out")
    assert command_result.status == 2
    assert "33.fcs" in command_result.stderr
    report_paths = list((tmp_path / "out").iterdir())
    assert len(report_paths) == 3
    html = next(path for path in report_paths if "15" in path.name).read_bytes()
    time_course = parse_html(html).get_element_by_id("course")
    table_rows = time_course.xpath(".//tr[td]")
    assert [row[0].text for row in table_rows] == ["day 1", "day 15", "day 33", "day 100"]
    assert table_rows[2][1].text == "rejected"
    assert time_course.xpath(".//tr[@class='current']/td")[0].text == "day 15"
    first_y, second_y = (float(circle.get("cy")) for circle in time_course.xpath(".//circle")[:2])
    assert first_y < second_y


def test_visits_of_unknown_order_produce_pages_without_time_course(cll, tmp_path):
    rows = [[cll.with_name("S001.fcs"), "A", "relapse"], [cll.with_name("S002.fcs"), "A", "remission"]]
    manifest_path = cohorts.write_table(tmp_path / "visits.csv", [["file", "subject", "visit"], *rows])
    command_result = run_cli("report", "cll/1", "--manifest", manifest_path, "--out", tmp_path / "out")
    assert command_result.status == 2
    assert "relapse, remission" in command_result.stderr
    pages = [parse_html(path.read_bytes()) for path in (tmp_path / "out").iterdir()]
    assert [page.xpath("//*[@id='course']") for page in pages] == [[], []]


def test_duplicate_stems_get_unique_paths_and_invalid_options_are_rejected(cll, tmp_path):
    input_paths = [tmp_path / "a" / "S.fcs", tmp_path / "b" / "s.fcs"]
    for input_path in input_paths:
        input_path.parent.mkdir()
        input_path.write_bytes(cll.with_name("S001.fcs").read_bytes())
    assert run_cli("report", "cll/1", *input_paths, "--out", tmp_path / "out").status == 0
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"S.report.html", "s_2.report.html"}
    assert run_cli("report", "cll/1", input_paths[0], "--out", tmp_path / "one.html").status == 0
    assert "S.fcs" in extract_text((tmp_path / "one.html").read_bytes())
    for option, value, expected_text in [
        ("--out", "one.html", "2 cases"),
        ("--export", "pdf", "pdf"),
        ("--out", cll, "cannot be written"),
    ]:
        command_result = run_cli("report", "cll/1", *input_paths, option, value)
        assert command_result.status == 2
        assert expected_text in command_result.stderr


def test_review_routes_do_not_import_training_libraries():
    script = (
        "import sys, cytoserve.serving.http.review_routes; print({'torch', 'sklearn', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_report_of_other_files_with_same_name_is_not_overwritten(cll, tmp_path):
    sample_path, report_path = tmp_path / "Tube_001.fcs", tmp_path / "out" / "Tube_001.report.html"
    command = "report", "cll/1", sample_path, "--out", tmp_path / "out"
    sample_path.write_bytes(cll.with_name("S001.fcs").read_bytes())
    assert [run_cli(*command).status for _ in range(2)] == [0, 0]
    first_report = report_path.read_bytes()

    sample_path.write_bytes(cll.with_name("S002.fcs").read_bytes())
    assert "(output_exists)" in run_cli(*command).stderr
    assert report_path.read_bytes() == first_report
    assert run_cli(*command, "--overwrite").status == 0
    assert report_path.read_bytes() != first_report
