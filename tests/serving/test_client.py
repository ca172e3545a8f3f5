"""The Python client, and the manual's curl example."""

import os
import re
import subprocess
import time

import httpx
import pytest

import cytoserve
from cytoserve.client import Client, ServiceError
from cytoserve.errors import CytoserveError
from cytoserve.serving.launcher import find_free_port
from tests.support.processes import PROJECT_ROOT

API_KEY = "0123456789abcdef"


def test_client_sends_case_with_api_key(start_server, two_tubes):
    paths = {tube: two_tubes.with_name(f"Zebedee1_{tube}.fcs") for tube in "AB"}
    case_fields = {"case": "Zoë & 1", "covariates": {"age": 61, "sex": "m"}}
    expected = cytoserve.load("tubes").predict(paths, **case_fields, sha256=True).to_dict(cells=True)
    with Client(str(start_server(api_keys=API_KEY).client.base_url), API_KEY) as client:
        assert client.predict("tubes", paths, **case_fields, cells=True) == expected
        contents = [path.read_bytes() for path in paths.values()]
        assert client.predict("tubes", contents, **case_fields, cells=True) == expected
        assert "tubes" in [model["name"] for model in client.models()]


def test_client_retries_429_but_not_404(start_server, cll, monkeypatch):
    server = start_server()
    queue = server.runtime.admission.small_queue
    delays = []

    def record_delay(seconds):
        delays.append(seconds)
        if len(delays) == 2:
            queue.max_jobs = 1

    with Client(str(server.client.base_url)) as client, monkeypatch.context() as patch:
        queue.max_jobs = 0
        patch.setattr(time, "sleep", record_delay)
        assert client.predict("cll", cll.with_name("S001.fcs"))["prediction"]["label"] == "cll"
        with pytest.raises(ServiceError) as raised:
            client.predict("nobody", b"FCS")
    records = server.read_audit_records()
    assert [record["status"] for record in records] == [429, 429, 200, 404]
    assert len({record["request_id"] for record in records}) == 2
    assert raised.value.code == "model_not_found"
    assert min(delays) >= 1


def test_client_streams_bytes_in_chunks(monkeypatch):
    chunk_sizes = []

    def handle_request(_, request):
        chunk_sizes.extend(map(len, request.stream))
        return httpx.Response(200, json={})

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", handle_request)
    with Client(f"http://127.0.0.1:{find_free_port()}") as client:
        client.predict("cll", bytes(4 << 20))
    assert max(chunk_sizes) <= 1 << 20
    assert sum(chunk_sizes) > 4 << 20


def test_client_raises_unreachable_after_retry_timeout():
    with (
        Client(f"http://127.0.0.1:{find_free_port()}", retry_seconds=0.3) as client,
        pytest.raises(CytoserveError) as raised,
    ):
        client.models()
    assert raised.value.code == "unreachable"


def test_documented_curl_example_runs(start_server, fcs_content, tmp_path):
    manual = (PROJECT_ROOT / "docs" / "service.md").read_text()
    example = re.search(r"```sh\n(curl --fail-with-body.*?)```", manual, re.DOTALL)[1]
    server = start_server(api_keys=API_KEY)
    (tmp_path / "sample.fcs").write_bytes(fcs_content)
    script = example.replace(":3000", f":{server.port}").replace("model=aml", "model=cll")
    environment = {"PATH": os.environ["PATH"], "CYTOSERVE_API_KEY": API_KEY}
    output = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=environment)
    assert output == server.post_prediction(headers={"X-API-Key": API_KEY}).content
