"""The limits on size, concurrency, memory and time."""

import gc
import gzip
import io
import json
import socket
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from cytoserve.data.io.h5ad import file as h5ad
from cytoserve.data.io.reading import read_sample
from cytoserve.data.simulation import simulate_specimen
from cytoserve.engine.backends.onnx import OnnxBackend
from cytoserve.engine.predictor import Predictor
from cytoserve.serving.http import admission, responses, uploads
from tests.support.h5ad_files import make_anndata, save_h5ad
from tests.support.processes import wait_until
from tests.support.serving.service_stack import read_response, start_upload

PREDICT_TARGET = "/v1/predict?model=cll"
JSON_HEADERS = {"Content-Type": "application/json"}
TOO_LARGE = (413, "too_large")
BAD_REQUEST = (422, "bad_request")
BUSY = (429, "busy")


@pytest.fixture(scope="module")
def large_content():
    content = simulate_specimen(np.random.default_rng(0), 500_000, 0.05).to_fcs()
    assert len(content) > admission.MAX_SMALL_BODY_BYTES
    return content


def delay_blocks(monkeypatch):
    """Delay each block of cells by 0.2 s, and return a list to which each block's start time is appended."""
    start_times = []
    run_block = OnnxBackend.run_cells

    def run_delayed_block(*arguments):
        start_times.append(time.monotonic())
        time.sleep(0.2)
        return run_block(*arguments)

    monkeypatch.setattr(OnnxBackend, run_block.__name__, run_delayed_block)
    return start_times


def get_status_and_code(response):
    return response.status_code, response.json()["error"]["code"]


def wait_until_memory_released(server, timeout_seconds=120):
    wait_until(lambda: server.get_metric("buffered_bytes") == 0, "the memory to be released", timeout_seconds)


def test_oversized_body_is_rejected_with_or_without_content_length(start_server):
    server = start_server(max_upload_mb=1)
    with start_upload(server.port, PREDICT_TARGET, 1 << 40, b"") as connection:
        assert read_response(connection)[0] == 413
    assert get_status_and_code(server.post_prediction(content=iter([bytes(1 << 19)] * 3))) == TOO_LARGE


def test_events_files_fields_scores_and_depth_are_limited(start_server, fcs_content, large_content, monkeypatch):
    monkeypatch.setattr(responses, "MAX_JSON_SCORES", 10)
    server = start_server(max_events=100_000)
    assert get_status_and_code(server.post_prediction(content=large_content)) == TOO_LARGE
    assert get_status_and_code(server.client.post(PREDICT_TARGET, files=[("files", b"x")] * 257)) == TOO_LARGE
    long_field_response = server.client.post(PREDICT_TARGET, files={"file": fcs_content}, data={"case": "x" * 70_000})
    assert get_status_and_code(long_field_response) == TOO_LARGE
    assert get_status_and_code(server.post_prediction("cll&cells=true")) == TOO_LARGE
    assert get_status_and_code(server.post_prediction(content=b"[" * 1_000_000, headers=JSON_HEADERS)) == BAD_REQUEST
    assert get_status_and_code(server.post_prediction("cll&covariates=" + "[" * 3000)) == BAD_REQUEST


def test_truncated_multipart_body_is_rejected(start_server, fcs_content):
    server = start_server()
    body = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + fcs_content + b"\r\n--b"
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    assert server.post_prediction(content=body + b"--\r\n", headers=headers).status_code == 200
    assert get_status_and_code(server.post_prediction(content=body + b"\r\n", headers=headers)) == BAD_REQUEST


def test_full_large_queue_does_not_block_small_requests(start_server, large_content, monkeypatch):
    server = start_server(max_large_in_flight=3)
    release_event = threading.Event()
    predict_case = Predictor.predict_case

    def block_large_case(predictor, case, **options):
        if len(case.samples[0].sample) > 100_000:
            assert release_event.wait(60)
        return predict_case(predictor, case, **options)

    monkeypatch.setattr(Predictor, "predict_case", block_large_case)
    with ThreadPoolExecutor(3) as executor:
        try:
            futures = [executor.submit(server.post_prediction, content=large_content) for _ in range(3)]
            wait_until(lambda: server.get_metric("in_flight", lane="large") == 3, "a full queue")
            rejected_response = server.post_prediction(content=large_content)
            assert get_status_and_code(rejected_response) == BUSY
            assert rejected_response.headers["retry-after"] == "1"
            assert server.post_prediction().status_code == 200
        finally:
            release_event.set()
    assert [future.result().status_code for future in futures] == [200] * 3


def test_total_size_of_buffered_bodies_is_limited(start_server, large_content):
    limit_mb = (len(large_content) >> 20) + 1
    server = start_server(max_upload_mb=limit_mb, max_buffered_mb=limit_mb)
    with start_upload(server.port, PREDICT_TARGET, len(large_content), large_content[:-1]) as connection:
        wait_until(lambda: server.get_metric("buffered_bytes") == len(large_content), "the upload")
        assert get_status_and_code(server.post_prediction(content=large_content)) == BUSY
        assert get_status_and_code(server.post_prediction(content=iter([large_content]))) == BUSY
        connection.sendall(large_content[-1:])
        assert read_response(connection)[0] == 200
    wait_until_memory_released(server)


def test_decoded_size_counts_toward_memory_limit(start_server, tmp_path):
    server = start_server(max_upload_mb=2, max_buffered_mb=2)
    zeros = np.zeros(600_000, np.float32)
    table = pa.table({"CD3": zeros})
    parquet_buffer = io.BytesIO()
    pyarrow.parquet.write_table(table, parquet_buffer)
    arrow_buffer = io.BytesIO()
    pyarrow.feather.write_feather(table, arrow_buffer, compression="zstd")
    h5ad_path = save_h5ad(make_anndata(zeros.reshape(-1, 60)), tmp_path / "zeros.h5ad", compression="gzip")
    gzipped_csv = gzip.compress(b"CD3\n" + b"0.00\n" * len(zeros))
    for body in (gzipped_csv, parquet_buffer.getvalue(), arrow_buffer.getvalue(), h5ad_path.read_bytes()):
        assert get_status_and_code(server.post_prediction(content=body)) == TOO_LARGE

    json_body = json.dumps({"channels": ["CD3"], "events": [[0]] * 50_000})
    assert get_status_and_code(server.post_prediction(content=json_body, headers=JSON_HEADERS)) == TOO_LARGE
    fcs_body = simulate_specimen(np.random.default_rng(0), 30_000, 0.05).to_fcs()
    assert server.post_prediction(content=fcs_body).status_code == 200
    assert get_status_and_code(server.client.post("/v1/export?model=cll&format=fcs", content=fcs_body)) == TOO_LARGE
    wait_until_memory_released(server)


def test_small_body_with_large_decoded_size_moves_to_large_queue(start_server, fcs_content, large_content, monkeypatch):
    sample = read_sample(fcs_content)
    columns = sample.events.take(slice(None), range(len(sample.channels)))
    parquet_buffer = io.BytesIO()
    pyarrow.parquet.write_table(pa.table(list(columns), [channel.name for channel in sample.channels]), parquet_buffer)
    body = parquet_buffer.getvalue()
    server = start_server(max_large_in_flight=1)
    expected = server.post_prediction("cll&compensated=true", body).json()["prediction"]

    monkeypatch.setattr(admission, "MAX_SMALL_DECODED_BYTES", len(body))
    with start_upload(server.port, PREDICT_TARGET, len(large_content), b""):
        wait_until(lambda: server.get_metric("buffered_bytes", lane="large"), "the upload")
        assert get_status_and_code(server.post_prediction("cll&compensated=true", body)) == BUSY
    wait_until_memory_released(server)
    assert server.post_prediction("cll&compensated=true", body).json()["prediction"] == expected
    wait_until_memory_released(server)
    queues = server.runtime.admission
    wait_until(lambda: queues.small_queue.open_count == queues.large_queue.open_count == 0, "empty queues")


def test_uploaded_matrix_is_never_spilled_to_disk(tmp_path, monkeypatch):
    path = save_h5ad(make_anndata(np.ones((10, 60), np.float32)), tmp_path / "ones.h5ad")
    monkeypatch.setattr(h5ad, "MIN_MAPPED_BYTES", 2000)
    write_mock = mock.Mock(wraps=h5ad.write_mapped_array)
    monkeypatch.setattr(h5ad, h5ad.write_mapped_array.__name__, write_mock)
    assert len(read_sample(path.read_bytes())) == 10
    assert write_mock.call_count == 0
    assert len(read_sample(path)) == 10
    assert write_mock.call_count == 1


def test_large_upload_occupies_queue_from_its_headers(start_server, large_content):
    server = start_server(max_large_in_flight=1)
    with start_upload(server.port, PREDICT_TARGET, len(large_content), b""):
        wait_until(lambda: server.get_metric("buffered_bytes"), "the upload")
        assert get_status_and_code(server.post_prediction(content=large_content)) == BUSY
    wait_until_memory_released(server)
    assert server.post_prediction(content=iter([large_content])).status_code == 200
    assert server.get_metric("buffered_bytes") == server.runtime.admission.small_queue.open_count == 0


def test_body_is_freed_without_garbage_collection(start_server, fcs_content, monkeypatch):
    server = start_server()
    buffer_references = []
    read_body = uploads.UploadReader.read_body

    async def read_and_track_body(*arguments):
        body = await read_body(*arguments)
        buffer_references.append(weakref.ref(body.files[0].content.obj))
        return body

    monkeypatch.setattr(uploads.UploadReader, "read_body", read_and_track_body)
    assert server.post_prediction().status_code == 200
    gc.disable()
    try:
        assert server.post_prediction(content=fcs_content).status_code == 200
        assert server.post_prediction(content=fcs_content[:9000]).status_code == 422
        wait_until(lambda: all(reference() is None for reference in buffer_references[1:]), "the bodies to be freed", 3)
    finally:
        gc.enable()


def test_job_stops_at_deadline(start_server, large_content, monkeypatch):
    server = start_server(deadline_seconds=0.5)
    server.post_prediction()
    block_start_times = delay_blocks(monkeypatch)
    assert get_status_and_code(server.post_prediction(content=large_content)) == (504, "deadline_passed")
    block_count = len(block_start_times)
    time.sleep(0.3)
    assert len(block_start_times) == block_count <= 3 * server.runtime.admission.small_queue.executor._max_workers


def test_job_stops_when_client_disconnects(start_server, large_content, monkeypatch):
    server = start_server()
    server.post_prediction()
    block_start_times = delay_blocks(monkeypatch)
    with start_upload(server.port, PREDICT_TARGET, len(large_content), large_content):
        wait_until(lambda: block_start_times, "the first block")
    wait_until(lambda: len(server.read_audit_records()) == 2, "the audit record")
    assert server.read_audit_records()[-1]["outcome"] == "caller_left"
    assert server.get_metric("stage_seconds_count", stage="encode") == 1


def test_upload_has_total_timeout_regardless_of_rate(start_server, fcs_content):
    server = start_server(upload_seconds=0.3)
    with start_upload(server.port, PREDICT_TARGET, len(fcs_content), fcs_content[:-1]) as connection:
        connection.settimeout(5)
        assert read_response(connection)[1]["error"]["code"] == "slow_upload"


def test_client_that_stops_reading_is_disconnected(start_server, large_content):
    server = start_server(stall_seconds=1)
    with start_upload(server.port, f"{PREDICT_TARGET}&cells=true", len(large_content), large_content) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        wait_until(lambda: [record["status"] for record in server.read_audit_records()] == [200], "the response", 30)
        wait_until_memory_released(server, timeout_seconds=10)
