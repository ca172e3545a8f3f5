"""Requests to a real `cytoserve serve` process."""

import hashlib
import json

import anndata
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pydantic
import pytest

import cytoserve
from cytoserve.data.io.reading import read_sample
from cytoserve.engine.result import ResultRecord
from cytoserve.serving.http.responses import ARROW_STREAM
from tests.support.commands import run_cli
from tests.support.fcs_files import build_fcs_file
from tests.support.serving.service_stack import sum_metric

PREDICT_PATH = "/v1/predict"


@pytest.fixture(scope="module")
def expected(fcs_content):
    return cytoserve.load("cll").predict(fcs_content, sha256=True)


def test_raw_body_returns_complete_result(service, fcs_content, expected):
    result = service.post(PREDICT_PATH, params={"model": "cll", "cells": True}, content=fcs_content).json()
    assert result == expected.to_dict(cells=True)
    adapter = pydantic.TypeAdapter(ResultRecord)
    assert adapter.dump_python(adapter.validate_python(result)) == result
    assert result["prediction"]["label"] == "cll"
    assert result["burden"]["fraction"] == pytest.approx(np.mean(result["samples"][0]["cell_scores"]), rel=0.1)
    assert result["samples"][0]["sha256"] == hashlib.sha256(fcs_content).hexdigest()


def test_chunked_upload_returns_same_result(service, fcs_content, expected):
    chunks = (fcs_content[offset : offset + 5000] for offset in range(0, len(fcs_content), 5000))
    assert service.post(PREDICT_PATH, params={"model": "cll"}, content=chunks).json() == expected.to_dict()


def test_arrow_response_has_scores_and_result_metadata(service, fcs_content, expected):
    response = service.post(
        PREDICT_PATH, params={"model": "cll"}, content=fcs_content, headers={"Accept": ARROW_STREAM}
    )
    table = pa.ipc.open_stream(response.content).read_all()
    assert json.loads(table.schema.metadata[b"result"]) == expected.to_dict()
    np.testing.assert_array_equal(table["score"], expected.cell_scores)


def test_multipart_and_json_accept_several_tubes(service, two_tubes):
    contents = {tube: two_tubes.with_name(f"Zebedee1_{tube}.fcs").read_bytes() for tube in "AB"}
    covariates = {"age": 61, "sex": "m"}
    query = {"model": "tubes"}
    expected = cytoserve.load("tubes").predict(contents, case="c1", covariates=covariates, sha256=True).to_dict()
    text_fields = {"case": "c1", "covariates": json.dumps(covariates)}
    for files in (contents, [("files", contents["B"]), ("files", contents["A"])]):
        assert service.post(PREDICT_PATH, params=query, files=files, data=text_fields).json() == expected

    samples = [
        {"channels": [channel.name for channel in sample.channels], "events": sample.events.matrix.tolist()}
        for sample in map(read_sample, contents.values())
    ]
    result = service.post(PREDICT_PATH, params=query, json={"samples": samples, "covariates": covariates}).json()
    assert result["prediction"] == expected["prediction"]
    assert result["marker_importances"] == expected["marker_importances"]


def test_compensated_option_applies_to_json_samples(service, fcs_content):
    sample = read_sample(fcs_content)
    body = {"channels": [channel.name for channel in sample.channels], "events": sample.events.matrix.tolist()}
    result = service.post(PREDICT_PATH, params={"model": "cll", "compensated": True}, json=body).json()
    expected = cytoserve.load("cll").predict(fcs_content, compensated=True)
    assert result["prediction"]["probabilities"] == pytest.approx(expected.prediction.probabilities)


@pytest.mark.parametrize(
    ("query", "request_options", "status", "code"),
    [
        ("model=nobody", {"content": b"FCS"}, 404, "model_not_found"),
        ("model=/etc/passwd", {"content": b"FCS"}, 422, "bad_reference"),
        ("", {"content": b"FCS"}, 422, "bad_request"),
        ("model=cll&cels=true", {"content": b"FCS"}, 422, "bad_request"),
        ("model=cll", {"content": b""}, 422, "empty_sample"),
        ("model=cll", {"content": b"FCS3.1 and then nothing"}, 422, "bad_fcs"),
        ("model=cll", {"content": b"\x89PNG\0\0\0\1"}, 422, "unknown_format"),
        ("model=cll", {"content": bytes(17 << 20)}, 413, "too_large"),
        ("model=cll", {"json": {"channels": ["CD5"], "events": [[1.0]]}}, 422, "missing_markers"),
        ("model=cll", {"json": {"channels": ["CD5"], "events": [[1.0, 2.0]]}}, 422, "bad_request"),
        ("model=cll", {"json": {"channels": ["CD5"], "events": []}}, 422, "empty_sample"),
        ("model=cll", {"json": [1, 2]}, 422, "bad_request"),
        ("model=cll", {"files": {"file": (None, "sample.fcs")}}, 422, "bad_request"),
        ("model=cll", {"content": b"x", "headers": {"Content-Type": "multipart/form-data"}}, 422, "bad_request"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_returns_status_and_error_code(service, cll, query, request_options, status, code):
    response = service.post(f"{PREDICT_PATH}?{query}", **request_options)
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)


def test_metrics_count_cells_and_contain_no_request_values(service, fcs_content):
    initial_cell_count = sum_metric(service.get("/metrics").text, "cytoserve_cells_total")
    service.post(PREDICT_PATH, params={"model": "cll", "case": "Zebedee"}, content=fcs_content)
    service.post(PREDICT_PATH, params={"model": "Zebedee"}, content=fcs_content)
    service.get("/Zebedee")
    exposition = service.get("/metrics").text
    assert sum_metric(exposition, "cytoserve_cells_total") - initial_cell_count == len(read_sample(fcs_content))
    assert "Zebedee" not in exposition


def test_probes_and_docs_respond_without_external_scripts(service):
    paths = ("/livez", "/readyz", "/openapi.json", "/static_content/swagger-ui-bundle.js")
    assert [service.get(path).status_code for path in paths] == [200] * 4
    html = service.get("/docs").text
    assert "swagger-ui" in html
    assert "https://" not in html


def test_service_listens_only_on_loopback(service):
    addresses = {
        connection.laddr.ip
        for connection in psutil.net_connections("tcp")
        if connection.laddr.port == service.base_url.port and connection.status == "LISTEN"
    }
    assert addresses == {"127.0.0.1"}


def test_port_in_use_is_reported_as_input_error(service):
    command_result = run_cli("serve", "--port", service.base_url.port)
    assert command_result.status == 2
    assert f"127.0.0.1:{service.base_url.port}" in command_result.stderr
    assert "--port" in command_result.stderr


def test_data_set_parameter_selects_sample_in_fcs_file(service, fcs_content):
    sample = read_sample(fcs_content)
    name_keywords = {f"$P{number}N": channel.name for number, channel in enumerate(sample.channels, 1)}

    def build_data_set(event_count, extra_keywords):
        data = sample.events.matrix[:event_count].astype("<f4").tobytes()
        return build_fcs_file(
            data, name_keywords | extra_keywords, event_count=event_count, channel_count=len(name_keywords)
        )

    content = build_data_set(1000, {"$NEXTDATA": len(build_data_set(1000, {}))}) + build_data_set(2000, {})
    query = {"model": "cll", "compensated": True}
    responses = [
        service.post(PREDICT_PATH, params=query | {"data_set": number}, content=content) for number in (1, 2, 3)
    ]
    assert [response.json()["samples"][0]["events"] for response in responses[:2]] == [1000, 2000]
    assert responses[2].status_code == 422


def test_table_and_h5ad_uploads_match_local_prediction(service, fcs_content, tmp_path):
    sample = read_sample(fcs_content)
    frame = pd.DataFrame(sample.events.matrix, columns=[channel.name for channel in sample.channels])
    frame.to_feather(tmp_path / "arrow")
    frame.to_parquet(tmp_path / "parquet")
    frame.to_csv(tmp_path / "csv", index=False)
    anndata.AnnData(frame.rename(index=str)).write_h5ad(tmp_path / "h5ad")
    for path in tmp_path.iterdir():
        response = service.post(PREDICT_PATH, params={"model": "cll", "compensated": True}, content=path.read_bytes())
        assert response.json() == cytoserve.load("cll").predict(path, compensated=True, sha256=True).to_dict()
