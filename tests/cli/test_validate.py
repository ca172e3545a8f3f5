import mlflow
import pytest

from cytoserve.data.io.fcs.writer import write_fcs
from cytoserve.data.io.reading import read_sample
from cytoserve.data.simulation import write_cohort
from cytoserve.registry.client import Registry
from tests.support import cohorts
from tests.support.commands import run_cli


@pytest.fixture(scope="module")
def locked_manifest_path(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("locked"), subject_count=16, cell_count=20_000, seed=9)


def test_validate_reports_rates_and_limits_and_attaches_page_to_version(cll, locked_manifest_path, tmp_path):
    page_path = tmp_path / "report.html"
    result = run_cli("validate", "cll", locked_manifest_path, "--out", page_path, "--json")
    assert result.status == 0, result.stderr
    (report,) = result.records
    specificity, sensitivity = report["rates"]
    assert (specificity["cases"], sensitivity["cases"]) == (8, 8)
    assert sensitivity["share"]["low"] < 0.64  # The Clopper-Pearson lower bound for 8 of 8 subjects is 0.63.
    assert 0 < report["limit_of_blank"] < report["limit_of_detection"]
    assert report["dilutions"][0]["detected"] < 0.2
    assert report["dilutions"][-1]["detected"] == 1
    assert report["agreement"]["slope"]["value"] == pytest.approx(1, abs=0.2)

    html = page_path.read_text()
    assert "Bland-Altman" in html
    assert f"median is {report['blank_cells']:,}." in html
    assert "S001" not in html.split("<img")[0]

    registry = Registry()
    artifact_uri = registry.client.get_model_version("cll", "1").tags["cytoserve.validation"]
    assert registry.resolve_version("cll/1").validated_lod == report["limit_of_detection"]
    mlflow.set_tracking_uri(registry.uri)
    assert mlflow.artifacts.load_text(artifact_uri) == html


def test_training_file_is_rejected_despite_new_name_keywords_and_channel_order(cll, locked_manifest_path, tmp_path):
    sample = read_sample(cll.with_name("S001.fcs"))
    (tmp_path / "renamed.fcs").write_bytes(write_fcs(sample.events.matrix[:, ::-1], sample.channels[::-1]))
    rows = [
        ["file", "subject", "label"],
        [locked_manifest_path.with_name("S002.fcs"), "a", "healthy"],
        ["renamed.fcs", "b", "cll"],
    ]
    page_path = tmp_path / "report.html"
    result = run_cli("validate", "cll", cohorts.write_table(tmp_path / "manifest.csv", rows), "--out", page_path)
    assert result.status == 2
    assert "(training_files)" in result.stderr
    assert "line 3" in result.stderr
    assert not page_path.exists()
