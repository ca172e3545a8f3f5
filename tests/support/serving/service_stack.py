"""`cytoserve serve` with an MLflow server, and functions that inspect a running service."""

import http.client
import json
import os
import secrets
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Self

import httpx
import mlflow
import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

from cytoserve.data.simulation import simulate_specimen
from cytoserve.engine.predictor import Predictor
from cytoserve.registry.client import Registry
from cytoserve.registry.publishing import publish_model
from cytoserve.registry.references import ModelVersion
from cytoserve.serving.launcher import LOOPBACK, find_free_port
from cytoserve.workflows.tracking import open_experiment
from tests.support.processes import ServerProcess, build_mlflow_command, is_responding, wait_until
from tests.support.serving.load_generator import LoadGenerator, Payload


def register_versions(source_reference: str, name: str, version_count: int = 2) -> list[ModelVersion]:
    """Register copies of `source_reference` under `name`. Their calibrations differ, and so do their results."""
    registry = Registry()
    model = registry.fetch_model(registry.resolve_version(source_reference))
    mlflow.set_tracking_uri(registry.uri)
    versions = []
    with mlflow.start_run(experiment_id=open_experiment(registry)):
        for version_index in range(version_count):
            calibration = replace(model.card.calibration, biases=[0.0, version_index / 10])
            card = replace(model.card, calibration=calibration)
            versions.append(publish_model(registry, replace(model, card=card), name, {}))
    return versions


def sum_metric(exposition: str, name: str, **labels: str) -> float:
    """Sum the series in the Prometheus text `exposition` that have `name` and `labels`."""
    samples = [sample for family in text_string_to_metric_families(exposition) for sample in family.samples]
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


def read_audit_records(directory: Path) -> list[dict]:
    """Return the audit records in `directory`, skipping truncated lines."""
    lines = [line for path in sorted(directory.glob("*.jsonl")) for line in path.read_text().splitlines()]
    return [json.loads(line) for line in lines if line.endswith("}") and line.count("{") == line.count("}")]


def start_upload(port: int, target: str, content_length: int, body_prefix: bytes, api_key: str = "") -> socket.socket:
    """Send a POST on loopback that declares `content_length` bytes and stops after `body_prefix`."""
    connection = socket.create_connection((LOOPBACK, port), timeout=60)
    headers = f"Host: localhost\r\nX-API-Key: {api_key}\r\nContent-Length: {content_length}\r\n"
    connection.sendall(f"POST {target} HTTP/1.1\r\n{headers}\r\n".encode() + body_prefix)
    return connection


def read_response(connection: socket.socket) -> tuple[int, dict]:
    """Return the status and the JSON body of the response on `connection`."""
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())


class ServiceStack:
    """An MLflow server with versions 1 and 2 of a model, and a service that uses it, both on loopback.

    Args:
        source_reference: The registered model to copy.
        directory: The service's home, which also receives both logs.
        max_cell_count: The number of cells in the largest payload.
    """

    def __init__(self, source_reference: str, directory: Path, max_cell_count: int) -> None:
        self.registry = Registry()
        self.directory = directory
        self.api_key = secrets.token_hex(16)
        self.model_name = f"trial-{secrets.token_hex(4)}"  # Several stacks can use one registry.
        self.port = find_free_port()
        self.url = f"http://{LOOPBACK}:{self.port}"
        self.predict_target = f"/v1/predict?model={self.model_name}"

        mlflow_port = find_free_port()
        mlflow_url = f"http://{LOOPBACK}:{mlflow_port}"
        self.mlflow_server = ServerProcess(
            build_mlflow_command(self.registry.uri, mlflow_port),
            directory / "mlflow.log",
            lambda: is_responding(f"{mlflow_url}/health"),
            env={**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
            cwd=directory,
        )
        self.service = ServerProcess(
            [sys.executable, "-m", "cytoserve", "serve", "--port", self.port],
            directory / "service.log",
            lambda: is_responding(f"{self.url}/readyz"),
            env={
                **os.environ,
                "CYTOSERVE_HOME": str(directory),
                "CYTOSERVE_API_KEYS": self.api_key,
                "CYTOSERVE_REFRESH_SECONDS": "0.25",
                "CYTOSERVE_STALL_SECONDS": "3",
                "MLFLOW_TRACKING_URI": mlflow_url,
            },
        )
        self.client = httpx.Client(base_url=self.url, headers={"X-API-Key": self.api_key}, timeout=60, trust_env=False)

        predictors = [
            self.registry.load_predictor(version) for version in register_versions(source_reference, self.model_name)
        ]
        self.small_payload = _simulate_payload(predictors, "small", 10_000, weight=0.8)
        self.mixed_payloads = [
            self.small_payload,
            _simulate_payload(predictors, "medium", 50_000, weight=0.12),
            _simulate_payload(predictors, "large", max_cell_count, weight=0.03),
            Payload("truncated", self.small_payload.content[:50_000], weight=0.05, expected_results=None),
        ]

    @contextmanager
    def run_servers(self) -> Iterator[Self]:
        """Run both servers for the duration of the block, with the model loaded."""
        with self.mlflow_server, self.service, self.client:
            self.mlflow_server.wait_until_ready()
            self.service.wait_until_ready()
            self.post_prediction().raise_for_status()
            yield self

    def ensure_registry_running(self) -> None:
        """Restart the MLflow server if it has exited, and wait until the service reaches it."""
        self.mlflow_server.ensure_running()
        wait_until(lambda: self.get_metric("registry_up") == 1, "the service to reach the registry")

    def post_prediction(self) -> httpx.Response:
        """Post the small payload."""
        return self.client.post(self.predict_target, content=self.small_payload.content)

    def is_correct(self, result: dict) -> bool:
        """Return True if `result` is the small payload's expected result for the version that it names."""
        return "model" in result and result == self.small_payload.expected_results[result["model"]["version"]]

    def generate_load(self, payloads: list[Payload], **options: float) -> LoadGenerator:
        """Return a `LoadGenerator` for this service, with its keyword `options`."""
        return LoadGenerator(self.url + self.predict_target, self.api_key, payloads, **options)

    def start_upload(self, content: bytes, byte_count: int) -> socket.socket:
        """Start a prediction request for `content`, and send only its first `byte_count` bytes."""
        return start_upload(self.port, self.predict_target, len(content), content[:byte_count], self.api_key)

    def get_metric(self, name: str, **labels: str) -> float:
        return sum_metric(self.client.get("/metrics").text, f"cytoserve_{name}", **labels)

    def wait_until_idle(self) -> None:
        wait_until(lambda: self.get_metric("buffered_bytes") == self.get_metric("in_flight") == 0, "empty queues")

    def find_worker(self) -> psutil.Process:
        """Return the BentoML worker process."""
        return next(process for process in self.service.list_descendants() if "--worker-id" in process.cmdline())


def _simulate_payload(predictors: list[Predictor], name: str, cell_count: int, weight: float) -> Payload:
    content = simulate_specimen(np.random.default_rng(cell_count), cell_count, 0.05).to_fcs()
    expected_results = {
        predictor.identity.version: predictor.predict(content, sha256=True).to_dict() for predictor in predictors
    }
    return Payload(name, content, weight, expected_results)
