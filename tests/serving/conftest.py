import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import httpx
import pytest
import uvicorn

from cytoserve.serving.app import create_app
from cytoserve.serving.launcher import LOOPBACK, find_free_port
from cytoserve.serving.runtime import Runtime
from tests.support.processes import wait_until
from tests.support.serving.service_stack import read_audit_records, sum_metric


@pytest.fixture(scope="session")
def fcs_content(cll):
    """The bytes of a positive sample for the model `cll`."""
    return cll.with_name("S001.fcs").read_bytes()


@dataclass
class InProcessServer:
    """The application running in a thread of the test process, with a client for it."""

    client: httpx.Client
    runtime: Runtime
    port: int
    default_content: bytes

    def post_prediction(self, model="cll", content=None, **options):
        return self.client.post(f"/v1/predict?model={model}", content=content or self.default_content, **options)

    def get_served_version(self, model):
        return self.post_prediction(model).json()["model"]["version"]

    def get_metric(self, name, **labels):
        return sum_metric(self.client.get("/metrics").text, f"cytoserve_{name}", **labels)

    def read_audit_records(self):
        return read_audit_records(self.runtime.settings.audit_dir)


@contextmanager
def _run_server_in_thread(default_content):
    app = create_app()
    port = find_free_port()
    server = uvicorn.Server(uvicorn.Config(app, LOOPBACK, port, log_config=None, timeout_graceful_shutdown=5))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_until(lambda: server.started or not thread.is_alive(), "the server to start")
        with httpx.Client(base_url=f"http://{LOOPBACK}:{port}", timeout=60, trust_env=False) as client:
            yield InProcessServer(client, app.state.runtime, port, default_content)
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture
def start_server(fcs_content, tmp_path, monkeypatch):
    """A function that starts an `InProcessServer` with keyword settings. Tests call `refresh_models` explicitly."""

    def start_with_settings(**settings):
        defaults = {"audit_dir": tmp_path / "audit", "cache_dir": tmp_path / "cache", "refresh_seconds": 3600}
        for name, value in (defaults | settings).items():
            monkeypatch.setenv(f"CYTOSERVE_{name.upper()}", str(value))
        return servers.enter_context(_run_server_in_thread(fcs_content))

    with ExitStack() as servers:
        yield start_with_settings
