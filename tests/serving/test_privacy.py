"""Request content must not reach logs, metrics or files, or be interpreted as a path, a URL or a pickle."""

import json
import logging
import os
import pickle
import sys
import uuid

import pytest

from cytoserve.data.io.reading import read_sample
from tests.support.serving.patient_names import PATIENT_NAME, build_identifiable_fcs, contains_patient_name

MONITORED_EVENTS = (
    "open",
    "os.mkdir",
    "os.rename",
    "tempfile.mkstemp",
    "socket.connect",
    "pickle.find_class",
    "subprocess.Popen",
)


@pytest.fixture
def system_events():
    """The (name, arguments) of each of this process's `MONITORED_EVENTS` during the test."""
    events = []
    is_enabled = True

    def record_event(name, arguments):
        if is_enabled and name in MONITORED_EVENTS:
            events.append((name, repr(arguments)))

    sys.addaudithook(record_event)
    yield events
    is_enabled = False  # An audit hook cannot be removed.


def test_patient_name_is_absent_from_logs_metrics_paths_and_audit_records(
    start_server, fcs_content, tmp_path, caplog, system_events
):
    caplog.set_level(logging.DEBUG)
    sample = read_sample(fcs_content)
    server = start_server()
    content = build_identifiable_fcs(sample.events.matrix.repeat(20, axis=0), sample.channels)
    base_query = {"model": "cll", "compensated": True}
    query = base_query | {
        "case": PATIENT_NAME,
        "visit": PATIENT_NAME,
        "covariates": json.dumps({PATIENT_NAME: PATIENT_NAME}),
    }
    requests = [
        {"params": query, "content": content, "headers": {"X-Request-ID": PATIENT_NAME, "User-Agent": PATIENT_NAME}},
        {
            "params": base_query,
            "files": {f"{PATIENT_NAME}@{PATIENT_NAME}": (f"{PATIENT_NAME}.fcs", content)},
            "data": {"case": PATIENT_NAME},
        },
        {"params": query, "files": {"file": (f"{PATIENT_NAME}.fcs", content[:-9000])}},
        {"params": query, "content": f"{PATIENT_NAME},CD5\n{PATIENT_NAME},1\n"},
        {"params": query, "json": {"channels": [PATIENT_NAME], "events": [[PATIENT_NAME]]}},
        {
            "params": query,
            "content": PATIENT_NAME,
            "headers": {"Content-Type": f"multipart/form-data; boundary={PATIENT_NAME}"},
        },
        {"params": {"model": "cll", PATIENT_NAME: PATIENT_NAME}, "content": content},
        {"params": {"model": PATIENT_NAME}, "content": content},
    ]
    responses = [server.client.post("/v1/predict", **request) for request in requests]
    assert [response.status_code for response in responses] == [200, 200, 422, 422, 422, 422, 422, 404]
    assert responses[0].json()["case"] == PATIENT_NAME
    server.client.get(f"/v1/{PATIENT_NAME}")

    server_logs = [record for record in caplog.records if not record.name.startswith(("httpx", "httpcore"))]
    outputs = {
        "log": repr([record.getMessage() for record in server_logs]).encode(),
        "metrics": server.client.get("/metrics").content,
        "paths": repr(system_events).encode(),
        **{path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()},
    }
    assert server_logs
    assert b".jsonl" in outputs["paths"]
    assert len(server.read_audit_records()) == len(requests) + 1
    assert [location for location, output in outputs.items() if contains_patient_name(output)] == []
    assert "tempfile.mkstemp" not in dict(system_events)


def test_request_is_never_interpreted_as_path_url_or_pickle(start_server, fcs_content, tmp_path, system_events):
    server = start_server()
    path = tmp_path / f"{uuid.uuid4()}.fcs"
    path.write_bytes(fcs_content)
    server.post_prediction().raise_for_status()
    system_events.clear()
    for location in (str(path), path.as_uri(), f"{server.client.base_url}/livez"):
        requests = [
            {"content": location},
            {"json": location},
            {"json": {"file": location}},
            {"files": {"file": (None, location)}},
            {"files": {"file": (location, b"")}},
            {"content": pickle.dumps(os.getcwd)},
        ]
        assert {server.client.post("/v1/predict?model=cll", **request).status_code for request in requests} == {422}
        assert server.post_prediction(location).json()["error"]["code"] == "bad_reference"
    assert {name for name, _ in system_events} <= {"open", "os.mkdir"}
    assert path.name not in repr(system_events)
