"""Load and fault-injection trials. Each asserts the service's behaviour and returns a summary of its measurements."""

import resource
import time
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np

from cytoserve.client import Client
from cytoserve.registry.references import CHAMPION
from tests.support.processes import wait_until
from tests.support.serving.service_stack import ServiceStack, read_audit_records, read_response


def run_overload_trial(stack: ServiceStack, duration_seconds: float) -> str:
    """Measure the throughput of 8 closed-loop clients, then send Poisson arrivals at twice that rate."""
    calibration_seconds = min(10, duration_seconds / 3)
    with stack.generate_load(stack.mixed_payloads, client_count=8) as calibration_load:
        time.sleep(calibration_seconds)
    request_rate = 2 * len(calibration_load.records) / calibration_seconds

    outcomes = Counter()
    probe_latencies = []
    small_latencies = []
    idle_memory_mb = []
    for _ in range(2):
        with stack.generate_load(
            stack.mixed_payloads, requests_per_second=request_rate, duration_seconds=duration_seconds / 2
        ) as load:
            while load.is_running:
                probe_latencies.append(stack.client.get("/readyz").raise_for_status().elapsed.total_seconds())
                time.sleep(0.1)
        outcomes.update(load.count_outcomes())
        small_latencies += [
            record.latency_seconds
            for record in load.records
            if record.payload_name == "small" and record.outcome == "correct"
        ]
        stack.wait_until_idle()  # Under load, memory varies with the uploads in flight.
        idle_memory_mb.append(stack.find_worker().memory_info().rss / 2**20)

    assert outcomes["correct"] and outcomes.keys() <= {"correct", "busy"}, outcomes
    halfway_mb, final_mb = idle_memory_mb
    if duration_seconds >= 60:  # In a shorter run the allocator's pools are still growing.
        assert final_mb < 1.15 * halfway_mb, idle_memory_mb
    return (
        f"{duration_seconds:g} s at {request_rate:.0f} requests per second: {outcomes['correct']:,} correct, "
        f"{outcomes['busy']:,} got 429, no other outcome. Idle memory {halfway_mb:.0f} MB halfway, {final_mb:.0f} MB "
        f"at the end. Slowest probe {max(probe_latencies) * 1e3:.0f} ms; 99% of small requests within "
        f"{np.percentile(small_latencies, 99) * 1e3:.0f} ms"
    )


def run_alias_change_trial(stack: ServiceStack, change_count: int) -> str:
    """Alternate the champion between versions 1 and 2 under load. The registry must be running."""
    delays = []
    with stack.generate_load([stack.small_payload], client_count=4) as load:

        def is_serving_version(version: int) -> bool:
            return {record.version for record in load.records[-8:]} == {version}

        wait_until(lambda: load.records, "a response")
        version = load.records[-1].version
        for _ in range(change_count):
            version = 2 if version == 1 else 1
            stack.registry.client.set_registered_model_alias(stack.model_name, CHAMPION, str(version))
            delays.append(wait_until(partial(is_serving_version, version), f"version {version}"))
    assert load.count_outcomes().keys() == {"correct"}, load.count_outcomes()
    return (
        f"{change_count} changes, each served within {max(delays):.2f} s; all {len(load.records):,} responses correct"
    )


def run_faulty_client_trial(stack: ServiceStack, client_count: int) -> str:
    """Run `client_count` clients of each kind: disconnecting during the upload, disconnecting after it, and slow."""
    content = stack.small_payload.content
    with stack.generate_load([stack.small_payload], client_count=2) as load, ExitStack() as connections:
        for byte_count in (len(content) // 2, len(content)) * client_count:
            stack.start_upload(content, byte_count).close()
            time.sleep(0.01)
        slow_uploads = [connections.enter_context(stack.start_upload(content, 100)) for _ in range(client_count)]
        start_time = time.monotonic()
        for _ in range(4):
            time.sleep(0.5)
            for upload in slow_uploads:
                with suppress(ConnectionError):
                    upload.send(b"x")
        errors = {(status, body["error"]["code"]) for status, body in map(read_response, slow_uploads)}
        elapsed_seconds = time.monotonic() - start_time
    assert errors == {(422, "slow_upload")}, errors
    assert load.count_outcomes().keys() == {"correct"}, load.count_outcomes()
    stack.wait_until_idle()
    return (
        f"{2 * client_count} disconnected, and {client_count} slow uploads timed out after {elapsed_seconds:.1f} s; "
        f"all {len(load.records):,} other responses correct; no memory left reserved"
    )


def run_full_disk_trial(stack: ServiceStack) -> str:
    """Set the worker's RLIMIT_FSIZE so that writes fail from the middle of its next audit record."""
    worker = stack.find_worker()
    audit_directory = stack.directory / "audit"
    soft_limit, hard_limit = worker.rlimit(resource.RLIMIT_FSIZE)
    worker.rlimit(resource.RLIMIT_FSIZE, (max(audit_directory.iterdir()).stat().st_size + 40, hard_limit))
    try:
        failed_responses = [stack.post_prediction() for _ in range(20)]
        assert stack.client.get("/livez").is_success
    finally:
        worker.rlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    errors = {(response.status_code, response.json()["error"]["code"]) for response in failed_responses}
    assert errors == {(503, "audit_failed")}
    response = stack.post_prediction()
    assert stack.is_correct(response.json())
    assert read_audit_records(audit_directory)[-1]["request_id"] == response.headers["x-request-id"]
    return (
        f"All {len(failed_responses)} requests got 503 and no result; with free space, the next was served and audited"
    )


def run_registry_kill_trial(stack: ServiceStack) -> str:
    """Kill the running registry under load. It is not restarted."""
    with stack.generate_load(stack.mixed_payloads, client_count=2) as load:
        stack.mlflow_server.kill()
        wait_until(lambda: stack.get_metric("registry_up") == 0, "the service to detect the outage")
        initial_count = len(load.records)
        wait_until(lambda: len(load.records) > initial_count + 50, "50 more responses")
    assert load.count_outcomes().keys() == {"correct"}, load.count_outcomes()
    assert stack.client.post("/v1/predict?model=another", content=b"FCS").status_code == 503
    return f"All {len(load.records):,} responses correct; a model that was never loaded got 503"


def run_worker_kill_trial(stack: ServiceStack) -> str:
    """Kill the worker between two requests of a retrying client. The registry must be down."""
    with Client(stack.url, stack.api_key) as client:
        assert stack.is_correct(client.predict(stack.model_name, stack.small_payload.content))
        stack.find_worker().kill()
        start_time = time.monotonic()
        assert stack.is_correct(client.predict(stack.model_name, stack.small_payload.content))
    assert stack.get_metric("model_loads_total", outcome="cache") == 1
    assert stack.get_metric("registry_up") == 0
    return f"A new worker served the client's request after {time.monotonic() - start_time:.0f} s, from the disk cache"


def run_sigterm_trial(stack: ServiceStack, request_count: int) -> str:
    """Send SIGTERM while `request_count` requests are half uploaded. The service is not restarted."""
    content = stack.small_payload.content
    half_size = len(content) // 2
    with ExitStack() as connections:
        uploads = [connections.enter_context(stack.start_upload(content, half_size)) for _ in range(request_count)]
        wait_until(lambda: stack.get_metric("buffered_bytes") == request_count * half_size, "the partial uploads")
        stack.service.process.terminate()
        time.sleep(1)
        for upload in uploads:
            upload.sendall(content[half_size:])
        assert all(stack.is_correct(body) for _, body in map(read_response, uploads))
    assert stack.service.process.wait(60) == 0
    return f"All {request_count} accepted requests got correct responses, and the service exited with status 0"


def run_restart_trial(stack: ServiceStack) -> str:
    """Kill and restart the service. The registry must be down."""
    stack.service.kill()
    stack.service.ensure_running()
    assert stack.get_metric("registry_up") == 0
    assert stack.is_correct(stack.post_prediction().json())
    return "It started from the disk cache and responded correctly"
