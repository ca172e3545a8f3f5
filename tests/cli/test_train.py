import pytest

import cytoserve
from tests.support import cohorts
from tests.support.commands import run_cli


@pytest.mark.parametrize(
    ("options", "code", "expected_text"),
    [
        (["--model", "forest"], "unknown_variant", "csnn-class"),
        (["--name", "a/b"], "bad_reference", "a/b"),
        (["--markers", "CD5,CD199"], "missing_markers", "CD199 [nearest: CD19"),
        (["--transform", "CD7=none"], "missing_markers", "CD7"),
        (["--label", "verdict"], "bad_manifest", "verdict"),
        (["--positive", "aml"], "bad_option", "--positive aml"),
        (["--folds", 1], "bad_option", "--folds"),
        (["--recipe", "missing.yaml"], "bad_recipe", "missing.yaml"),
    ],
)
def test_invalid_option_exits_with_status_2_and_names_cause(cll, options, code, expected_text):
    result = run_cli("train", cll, "--model", "csnn-class", "--name", "never", *options)
    assert result.status == 2
    assert f"({code})" in result.stderr
    assert expected_text in result.stderr


def test_train_reports_all_errors_together(invalid_manifest_path):
    result = run_cli("train", invalid_manifest_path, "--model", "csnn-reg", "--name", "never", "--positive", "aml")
    assert result.status == 2
    expected_texts = ["s1.fcs", "s2.fcs", "same content", "CD45", "burden low", "line 9: label is empty", "--positive"]
    assert [text for text in expected_texts if text not in result.stderr] == []


def test_compensation_matrix_file_is_stored_with_model(tmp_path):
    manifest_path = cohorts.write_binary_cohort(tmp_path, subject_count=4, cell_count=200)
    matrix_path = tmp_path / "matrix.csv"
    matrix_path.write_text("FL1-A;FL2-A\n100;12,5\n0;100\n")
    options = ["--compensation", matrix_path, "--folds", 0, *cohorts.FAST_CSNN_OPTIONS]
    result = run_cli("train", manifest_path, "--model", "csnn-class", "--name", "lab-matrix", *options)
    assert result.status == 0, result.stderr
    assert cytoserve.load("lab-matrix").card.tubes[0].panel.compensation.matrix.matrix == [[1, 0.125], [0, 1]]


def test_robustness_reports_each_level_relative_to_intact_cohort(tmp_path):
    manifest_path = cohorts.write_typed_cohort(tmp_path, [0, 0], subject_count=8, get_cell_count=lambda label: 60)
    result = run_cli("robustness", manifest_path, "--model", "proportions-lasso", "--folds", 2, "--jobs", 1, "--json")
    assert result.status == 0, result.stderr
    expected_studies = ["whole"] + ["cells"] * 3 + ["subjects"] * 3 + ["cell-types"] * 2
    assert [record["study"] for record in result.records] == expected_studies
    baseline_record, *level_records = result.records
    for record in level_records:
        expected = record["metrics"]["brier"] - baseline_record["metrics"]["brier"]
        assert record["differences"]["brier"] == pytest.approx(expected)
