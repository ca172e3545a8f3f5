"""Error messages over HTTP must give remedies for HTTP clients."""

import re

import pytest

from cytoserve.data.io.reading import read_sample
from cytoserve.engine.predictor import Predictor
from cytoserve.errors import InputError, get_interface
from cytoserve.registry.client import Registry
from cytoserve.serving.http import review_routes
from tests.support.fcs_files import build_fcs_file

COMMAND_LINE_SYNTAX = re.compile(
    r"(?<![\w-])--[a-z]|cytoserve (check|compare|explain|inspect|models|predict|promote|report|serve|train|validate)\b"
)


def test_errors_contain_no_command_line_syntax(start_server, fcs_content, two_tubes, monkeypatch):
    monkeypatch.setattr(review_routes, "MAX_EXPORTED_VALUES", 1000)
    server = start_server()
    sample = read_sample(fcs_content)
    name_keywords = {f"$P{number}N": channel.name for number, channel in enumerate(sample.channels, 1)}
    data = sample.events.matrix[:1000].astype("<f4").tobytes()
    without_spillover = build_fcs_file(data, name_keywords, event_count=1000, channel_count=len(name_keywords))
    next_data_keyword = {"$NEXTDATA": len(without_spillover)}
    first_data_set = build_fcs_file(
        data, name_keywords | next_data_keyword, event_count=1000, channel_count=len(name_keywords)
    )
    tubes = {tube: two_tubes.with_name(f"Zebedee1_{tube}.fcs").read_bytes() for tube in "AB"}

    responses = {
        "missing_tube": server.post_prediction('tubes&covariates={"age":61,"sex":"m"}', tubes["A"]),
        "missing_covariate": server.client.post("/v1/predict?model=tubes", files=tubes),
        "missing_spillover": server.post_prediction(content=without_spillover),
        "model_not_found": server.post_prediction("nobody"),
        "missing_markers": server.post_prediction(content=b"CD5\n1\n"),
        "several_samples": server.post_prediction("cll&compensated=true", first_data_set + without_spillover),
        "no_such_data_set": server.post_prediction("cll&data_set=2"),
        "no_variance": server.post_prediction("cll&variance=true"),
        "too_large": server.client.post("/v1/export?model=cll&format=fcs", content=fcs_content),
    }
    errors = {code: response.json()["error"] for code, response in responses.items()}
    assert [error["code"] for error in errors.values()] == list(errors)
    assert [error for error in errors.values() if COMMAND_LINE_SYNTAX.search(error["message"])] == []
    assert "GET /v1/models" in errors["model_not_found"]["message"]
    assert "compensated=true" in errors["missing_spillover"]["message"]
    assert "data_set" in errors["several_samples"]["message"]


@pytest.mark.parametrize(
    ("owner", "method", "path"),
    [
        (Predictor, Predictor.predict_case, "/v1/predict?model=cll"),
        (Registry, Registry.resolve_version, "/v1/predict?model=cll"),
        (Registry, Registry.open_model_directory, "/v1/predict?model=cll"),
        (Registry, Registry.list_versions, "/v1/models"),
    ],
)
def test_worker_threads_use_http_interface(start_server, fcs_content, monkeypatch, owner, method, path):
    def raise_interface_name(*_, **__):
        raise InputError("bad_request", get_interface().name)

    server = start_server()
    monkeypatch.setattr(owner, method.__name__, raise_interface_name)
    response = server.client.get(path) if path == "/v1/models" else server.client.post(path, content=fcs_content)
    assert response.json()["error"]["message"] == "HTTP"
