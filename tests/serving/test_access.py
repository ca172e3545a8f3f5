"""API keys, and the startup checks that keep a service without keys on loopback."""

import os
import runpy
import socket
import subprocess
import sys
import uuid
from unittest import mock

import pytest

from cytoserve.serving.http import authentication, middleware
from cytoserve.serving.launcher import LOOPBACK, find_free_port
from tests.support.commands import run_cli
from tests.support.serving.service_stack import read_response, start_upload

API_KEY = "0123456789abcdef"
OTHER_API_KEY = "fedcba9876543210"

# Runs BentoML's command line, and exits with status 99 before any bind to an address other than loopback.
LOOPBACK_ONLY_BENTOML = """
import os, runpy, sys

def block_public_bind(event, arguments):
    if event == "socket.bind" and isinstance(arguments[1], tuple):
        if arguments[1][0] not in ("127.0.0.1", "::1", "localhost"):
            os._exit(99)

sys.addaudithook(block_public_bind)
runpy.run_module("bentoml", run_name="__main__")
"""


def build_bearer_header(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture
def launch_mock():
    """A mock of the two calls by which `cytoserve serve` listens: its trial bind, and running BentoML."""
    launch = mock.Mock()
    launch.run_module.side_effect = SystemExit(0)
    launch.port = find_free_port()
    with (
        mock.patch.object(socket, "create_server", launch.create_server),
        mock.patch.object(runpy, "run_module", launch.run_module),
        mock.patch.dict(os.environ),  # `serve` updates the environment for BentoML.
    ):
        yield launch


def test_only_known_keys_are_accepted_and_caller_is_audited(start_server):
    server = start_server(api_keys=f"lims:{API_KEY}, {OTHER_API_KEY}")
    valid_headers = [build_bearer_header(API_KEY), {"X-API-Key": OTHER_API_KEY}]
    invalid_headers = [
        {},
        build_bearer_header(API_KEY[:-1]),
        build_bearer_header(f"lims:{API_KEY}"),
        {"X-API-Key": b"\xe9"},
    ]
    statuses = [server.post_prediction(headers=headers).status_code for headers in valid_headers + invalid_headers]
    assert statuses == [200, 200, 401, 401, 401, 401]
    callers = [record["caller"] for record in server.read_audit_records()]
    assert callers[0] == "lims"
    assert callers[1].startswith("key-")
    assert callers[2:] == [None] * 4
    assert [server.client.get(path).status_code for path in ("/v1/models", "/metrics", "/docs")] == [401, 401, 200]
    assert server.client.get("/openapi.json").json()["components"]["securitySchemes"]["key"]["scheme"] == "bearer"


def test_key_is_checked_before_body_is_read(start_server):
    with start_upload(start_server(api_keys=API_KEY).port, "/v1/predict?model=cll", 1000, b"") as connection:
        assert read_response(connection)[0] == 401


def test_key_file_is_reloaded_and_invalid_file_rejects_all_keys(start_server, tmp_path, monkeypatch):
    monkeypatch.setattr(authentication, "KEY_FILE_RELOAD_SECONDS", 0)
    key_file = tmp_path / "keys"
    key_file.write_text(f"# The ward's\r\nward:{API_KEY}\r\n")
    server = start_server(api_keys_file=key_file)

    def get_statuses():
        headers_list = [build_bearer_header(API_KEY), build_bearer_header(OTHER_API_KEY), {}]
        return [server.post_prediction(headers=headers).status_code for headers in headers_list]

    assert get_statuses() == [200, 401, 401]
    key_file.write_text(OTHER_API_KEY)
    assert get_statuses() == [401, 200, 401]
    for invalid_text in ("", f"{API_KEY}\nshort"):
        key_file.write_text(invalid_text)
        assert get_statuses() == [401, 401, 401]


def test_service_without_keys_rejects_foreign_host_and_origin(start_server):
    server = start_server()
    assert server.post_prediction(headers={"Origin": f"http://127.0.0.1:{server.port}"}).status_code == 200
    assert server.post_prediction(headers={"Host": "lab.example"}).status_code == 401
    assert server.post_prediction(headers={"Origin": "http://lab.example"}).status_code == 401


def test_serve_with_valid_configuration_reaches_mocked_launch(launch_mock):
    """Verify that `serve` calls the functions that `launch_mock` replaces, as the next test assumes."""
    run_cli("serve", "--host", LOOPBACK, "--port", launch_mock.port)
    assert launch_mock.create_server.call_args.args == ((LOOPBACK, launch_mock.port),)
    assert launch_mock.run_module.call_args.args == ("bentoml",)


@pytest.mark.parametrize(
    ("host", "settings", "expected_text"),
    [
        ("0.0.0.0", {}, "0.0.0.0 needs an API key"),
        ("::", {"API_KEYS": ""}, ":: needs an API key"),
        (LOOPBACK, {"API_KEYS": "hunter2"}, "at least 16"),
        (LOOPBACK, {"API_KEYS_FILE": os.devnull}, f"{os.devnull} contains no key"),
        (LOOPBACK, {"API_KEYS_FILE": "absent"}, "cannot be read"),
        (LOOPBACK, {"MAX_UPLOAD_MB": "lots"}, "CYTOSERVE_MAX_UPLOAD_MB"),
        (LOOPBACK, {"MAX_BUFFERED_MB": "1"}, "CYTOSERVE_MAX_BUFFERED_MB (1)"),
        (LOOPBACK, {"AUDIT_DIR": f"{os.devnull}/audit"}, "CYTOSERVE_AUDIT_DIR"),
        (LOOPBACK, {"DEVICE": "cuda:99"}, "cuda:99"),
    ],
)
def test_serve_with_unsafe_or_invalid_configuration_exits_before_listening(launch_mock, host, settings, expected_text):
    os.environ.update({f"CYTOSERVE_{name}": value for name, value in settings.items()})
    command_result = run_cli("serve", "--host", host, "--port", launch_mock.port)
    assert launch_mock.mock_calls == []
    assert command_result.status != 0
    assert expected_text in " ".join(command_result.stderr.split())
    assert "hunter2" not in command_result.stderr


def test_bentoml_serve_without_key_exits_before_binding_public_address(tmp_path):
    arguments = ["serve", "cytoserve.serving.service:Cytoserve", "--port", str(find_free_port())]
    process = subprocess.run(
        [sys.executable, "-c", LOOPBACK_ONLY_BENTOML, *arguments],
        env={**os.environ, "BENTOML_HOME": str(tmp_path), "BENTOML_HOST": "0.0.0.0"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert process.returncode == 1
    assert "needs an API key" in process.stderr
    assert "Traceback" not in process.stderr


def test_audit_records_of_unauthenticated_requests_are_rate_limited(start_server, monkeypatch):
    monkeypatch.setattr(middleware, "MAX_UNAUTHENTICATED_RECORDS_PER_MINUTE", 3)
    server = start_server(api_keys=API_KEY)
    for _ in range(20):
        server.client.get("/v1/models")
    server.client.headers.update(build_bearer_header(API_KEY))
    assert 3 <= len(server.read_audit_records()) <= 6  # The requests can span two minutes.
    assert server.get_metric("requests_total", outcome="unauthorized") == 20


def test_client_request_id_is_retained_only_if_uuid(start_server):
    server = start_server()
    client_uuid = str(uuid.uuid4())
    response_ids = [
        server.post_prediction(headers={"X-Request-ID": request_id}).headers["x-request-id"]
        for request_id in (client_uuid, "Zebedee")
    ]
    assert response_ids == [client_uuid, str(uuid.UUID(response_ids[1]))]
    assert [record["request_id"] for record in server.read_audit_records()] == response_ids
