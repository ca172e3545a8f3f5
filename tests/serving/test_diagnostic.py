"""A patient's diagnostic sample over HTTP, on the review page and through MLflow, and the validated limit."""

import base64
import json

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.pyfunc.scoring_server import infer_and_parse_data
from playwright.sync_api import expect

import cytoserve
from cytoserve.client import Client
from cytoserve.data.io.reading import read_sample
from cytoserve.registry.client import Registry
from cytoserve.registry.promotion import attach_validation_report
from tests.support import cohorts
from tests.support.commands import run_cli
from tests.support.reports.pages import extract_text
from tests.support.results import assert_json_close


@pytest.fixture(scope="module")
def expected(follow_up):
    return cytoserve.load("cll/1").predict(follow_up.positive, diagnostic=follow_up.diagnostic, sha256=True)


def post_case(server, target, follow_up, field_name="diagnostic"):
    files = [(field_name, follow_up.diagnostic.read_bytes()), ("file", follow_up.positive.read_bytes())]
    return server.client.post(target, files=files)


def test_routes_and_client_produce_result_of_python_api(start_server, follow_up, expected):
    server = start_server()
    for field_name in ("diagnostic", "Diagnostic:M1"):
        assert post_case(server, "/v1/predict?model=cll/1", follow_up, field_name).json() == expected.to_dict()
    with Client(str(server.client.base_url)) as client:
        for diagnostic in (follow_up.diagnostic, {"M1": follow_up.diagnostic}):
            assert client.predict("cll/1", follow_up.positive, diagnostic=diagnostic) == expected.to_dict()
    assert expected.samples[0].diagnostic_sha256 in post_case(server, "/v1/report?model=cll/1", follow_up).text
    exported_sample = read_sample(post_case(server, "/v1/export?model=cll/1&format=fcs", follow_up).content)
    score_index = [channel.name for channel in exported_sample.channels].index("cytoserve_score")
    np.testing.assert_allclose(exported_sample.read_channel(score_index), np.nan_to_num(expected.cell_scores))
    for record in server.read_audit_records():
        assert record["sha256"] == [expected.samples[0].sha256]
        assert record["diagnostic_sha256"] == [expected.samples[0].diagnostic_sha256]
        burden = record["result"]["burden"]
        assert (burden["lob"], burden["reference"]) == (expected.burden.lob, "diagnostic")
    form = server.client.get("/openapi.json").json()["paths"]["/v1/report"]["post"]["requestBody"]["content"]
    assert "diagnostic" in form["multipart/form-data"]["schema"]["properties"]


def test_diagnostic_sample_counts_toward_event_limit_and_is_never_ignored(start_server, follow_up, two_tubes):
    server = start_server(max_events=10_000)
    assert server.post_prediction("cll/1", follow_up.positive.read_bytes()).status_code == 200
    assert post_case(server, "/v1/predict?model=cll/1", follow_up).status_code == 413
    assert server.post_prediction("cll/1&diagnostic=a.fcs").status_code == 422
    files = [(name, two_tubes.with_name("Zebedee1_A.fcs").read_bytes()) for name in ("A", "diagnostic:A")]
    response = server.client.post("/v1/predict?model=tubes/1", files=files)
    assert response.json()["error"]["code"] == "no_diagnostic_support"
    sample = {"channels": ["CD3"], "events": [[1]]}
    response = server.client.post("/v1/predict?model=tubes/1", json=sample | {"diagnostic": [sample]})
    assert response.json()["error"]["code"] == "no_diagnostic_support"


def test_mlflow_column_is_optional_for_each_row(follow_up, expected):
    mlflow.set_tracking_uri(Registry().uri)
    model = mlflow.pyfunc.load_model("models:/cll/1")
    sample, diagnostic = follow_up.positive.read_bytes(), follow_up.diagnostic.read_bytes()
    records = [
        {"sample": base64.b64encode(sample).decode(), "diagnostic": base64.b64encode(content).decode()}
        for content in (diagnostic, b"")
    ]
    served_frame = infer_and_parse_data({"dataframe_records": records}, model.metadata.get_input_schema())
    for frame in (pd.DataFrame({"sample": [sample] * 2, "diagnostic": [diagnostic, None]}), served_frame):
        first, second = model.predict(frame)
        assert_json_close(first, expected.to_dict())
        assert second["burden"]["reference"] == "cohort"


def test_reports_show_validated_limit_only_if_it_is_worse(start_server, cll, follow_up, tmp_path):
    options = ["--model", "csnn-reg", "--name", "validated", "--folds", 2, *cohorts.FAST_CSNN_OPTIONS]
    [training] = run_cli("train", cll, *options, "--json").records
    assert training["limits"] == run_cli("explain", "validated", "--json").records[0]["limits"] != []
    server, registry = start_server(), Registry()

    def render_reports():
        server.runtime.model_cache.refresh_models()
        response = server.client.post("/v1/report?model=validated", content=follow_up.negative.read_bytes())
        assert run_cli("report", "validated", follow_up.negative, "--out", tmp_path / "case.html").status == 0
        return [
            extract_text(html, "//*[@id='burden']") for html in (response.text, (tmp_path / "case.html").read_bytes())
        ]

    assert not any("In validation" in text for text in render_reports())
    for limit, expected_text in [(1e-6, None), (1.0, "was not reached"), (0.45, "was 45%"), (None, "was 45%")]:
        attach_validation_report(registry, registry.resolve_version("validated"), "", limit)
        for text in render_reports():
            assert expected_text in text if expected_text else "In validation" not in text
    [pointer_path] = (tmp_path / "cache").glob("*/*.json")
    assert json.loads(pointer_path.read_text())["validated_lod"] == 0.45


def test_review_page_does_not_reuse_diagnostic_file_for_next_case(start_server, follow_up, page):
    expect.set_options(timeout=60_000)
    page.goto(str(start_server().client.base_url))
    page.get_by_label("Model").select_option("cll/1")
    submit_button, report = page.get_by_role("button", name="Make the report"), page.frame_locator("#report")
    expect(page.locator("#diagnostic")).to_be_disabled()
    page.set_input_files("#files", follow_up.positive)
    page.set_input_files("#diagnostic", follow_up.diagnostic)
    submit_button.click()
    expect(report.locator("#burden")).to_contain_text("against the patient's diagnostic sample")
    expect(report.locator(".diagnostic-pairs canvas")).to_have_count(3)

    page.set_input_files("#files", follow_up.lower)
    expect(page.get_by_role("status")).to_contain_text("cleared")
    expect(page.locator("#diagnostic")).to_have_value("")
    submit_button.click()
    expect(report.locator("#burden")).to_contain_text("against the training cohort")
