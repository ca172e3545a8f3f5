"""The audit record of each request."""

import hashlib
import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from cytoserve.engine.predictor import Predictor
from cytoserve.serving.http import uploads


def test_unknown_route_is_audited_without_its_path(start_server):
    server = start_server()
    responses = [server.client.post(path) for path in ("/v1/predict/", "/v1/Jane", "/v1/models")]
    assert [response.status_code for response in responses] == [404, 404, 405]
    assert all("POST /v1/predict" in response.json()["error"]["message"] for response in responses)
    assert responses[2].headers["allow"] == "GET"
    records = server.read_audit_records()
    assert [record["outcome"] for record in records] == ["bad_request"] * 3
    assert "Jane" not in json.dumps(records)


def test_each_request_writes_one_record(start_server, fcs_content):
    server = start_server()
    start_time = datetime.now(UTC).replace(microsecond=0)
    json_body = json.dumps({"channels": ["CD5"], "events": [[1]]}).encode()
    result = server.post_prediction().json()
    server.post_prediction(content=fcs_content[:9000])
    server.post_prediction(content=json_body, headers={"Content-Type": "application/json"})
    server.post_prediction("nobody")
    server.client.get("/v1/models")

    records = server.read_audit_records()
    assert [record["outcome"] for record in records] == ["ok", "bad_fcs", "missing_markers", "model_not_found", "ok"]
    assert [record["sha256"] for record in records[:3]] == [
        [hashlib.sha256(body).hexdigest()] for body in (fcs_content, fcs_content[:9000], json_body)
    ]
    record = records[0]
    assert start_time <= datetime.fromisoformat(record["time"]) <= datetime.now(UTC)
    assert (record["caller"], record["route"], record["model"]) == ("local", "/v1/predict", result["model"])
    assert record["result"]["probabilities"] == result["prediction"]["probabilities"]
    assert record["result"]["burden"]["fraction"] == result["burden"]["fraction"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="requires /dev/full")
def test_result_is_neither_returned_nor_counted_if_audit_write_fails(start_server, tmp_path):
    server = start_server()
    server.post_prediction()
    (audit_path,) = (tmp_path / "audit").iterdir()
    audit_path.unlink()
    audit_path.symlink_to("/dev/full")
    response = server.post_prediction()
    assert (response.status_code, list(response.json())) == (503, ["error"])
    assert "No space left" in response.text
    assert server.get_metric("predictions_total") == 1
    assert server.get_metric("requests_total", outcome="audit_failed") == 1


def test_unexpected_exception_is_audited_and_logged_without_its_message(start_server, monkeypatch, caplog):
    server = start_server()
    patient_name = "Zebedee"

    def raise_key_error(*_, **__):
        raise KeyError(patient_name)

    monkeypatch.setattr(Predictor, "predict_case", raise_key_error)
    response = server.post_prediction()
    assert (response.status_code, server.read_audit_records()[0]["outcome"]) == (500, "internal_error")
    assert f"{response.headers['x-request-id']} failed with KeyError" in caplog.text
    assert patient_name not in caplog.text + response.text


@pytest.mark.parametrize("model_query", ["cll", "cll&compensated=true"])
def test_incremental_digest_equals_sha256_of_file(start_server, fcs_content, monkeypatch, model_query):
    monkeypatch.setattr(uploads, "HASH_CHUNK_BYTES", 1000)
    server = start_server()
    chunks = (fcs_content[offset : offset + 7001] for offset in range(0, len(fcs_content), 7001))
    result = server.post_prediction(model_query, chunks, headers={"Content-Length": str(len(fcs_content))}).json()
    expected = hashlib.sha256(fcs_content).hexdigest()
    assert [result["samples"][0]["sha256"]] == server.read_audit_records()[0]["sha256"] == [expected]
