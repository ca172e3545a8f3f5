"""Launching the service, or another HTTP server, as a subprocess."""

import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from cytoserve.errors import InputError, UnavailableError, format_option
from cytoserve.registry.location import get_home_directory, get_tracking_uri

LOOPBACK = "127.0.0.1"
STARTUP_TIMEOUT_SECONDS = 120
KEY_VARIABLES = ("CYTOSERVE_API_KEYS", "CYTOSERVE_API_KEYS_FILE")
PATH_VARIABLES = ("CYTOSERVE_API_KEYS_FILE", "CYTOSERVE_AUDIT_DIR", "CYTOSERVE_CACHE_DIR")
# Below the ephemeral range, from which the kernel could assign the port to another socket before the server binds it.
_CANDIDATE_PORTS = iter(range(random.SystemRandom().randrange(20_000, 31_000), 32_768))


def build_service_command(host: str, port: int, use_api_keys: bool = False) -> tuple[list[str], dict[str, str]]:
    """Return the arguments and the environment that start the service.

    Args:
        host: The address or host name to listen on.
        port: The port to listen on.
        use_api_keys: Whether the service inherits the API key variables. Without them it starts only on loopback.

    Raises:
        InputError: `host` and `port` cannot be bound.
    """
    is_ipv6 = ":" in host
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET).close()
    except OSError as error:
        raise InputError(
            "bad_address", f"Cannot listen on {host}:{port} ({error}). Choose another {format_option('port')}."
        ) from None

    # Each server needs a separate BENTOML_HOME. BentoML changes its working directory, so paths are made absolute.
    bentoml_home = get_home_directory() / "bentoml" / str(port)
    bentoml_home.mkdir(parents=True, exist_ok=True)
    environment = {
        **os.environ,
        "BENTOML_HOME": str(bentoml_home),
        "CYTOSERVE_HOME": str(get_home_directory()),
        "MLFLOW_TRACKING_URI": get_tracking_uri(),
    }
    for variable in PATH_VARIABLES:
        if path := environment.get(variable):
            environment[variable] = str(Path(path).resolve())
    if not use_api_keys:
        environment |= dict.fromkeys(KEY_VARIABLES, "")

    address = host if is_ipv6 else socket.gethostbyname(host)
    options = ["--host", address, "--port", str(port), "--working-dir", str(bentoml_home)]
    return [sys.executable, "-m", "bentoml", "serve", "cytoserve.serving.service:Cytoserve", *options], environment


def find_free_port() -> int:
    """Return an unused loopback port. No port is returned twice in one process."""
    for port in _CANDIDATE_PORTS:
        with suppress(OSError), socket.create_server((LOOPBACK, port)):
            return port
    raise UnavailableError("service_failed", f"No port is free on {LOOPBACK}.")


@contextmanager
def run_server(
    command: list[str],
    environment: Mapping[str, str],
    port: int,
    ready_path: str = "/readyz",
    working_directory: Path | None = None,
) -> Iterator[httpx.Client]:
    """Run a server on loopback for the duration of the block.

    Args:
        command: The server's arguments.
        environment: The server's complete environment.
        port: The loopback port that `command` listens on.
        ready_path: The path that returns a success status when the server is ready.
        working_directory: The server's working directory, by default the current one.

    Yields:
        An HTTP client for the server, once it is ready.

    Raises:
        UnavailableError: The server exited, or was not ready within `STARTUP_TIMEOUT_SECONDS`.
    """
    with (
        tempfile.TemporaryFile() as log_file,
        subprocess.Popen(command, env=environment, cwd=working_directory, stdout=log_file, stderr=log_file) as process,
        httpx.Client(base_url=f"http://{LOOPBACK}:{port}", timeout=STARTUP_TIMEOUT_SECONDS, trust_env=False) as client,
    ):
        try:
            deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
            while not _is_ready(client, ready_path):
                if process.poll() is not None or time.monotonic() > deadline:
                    log_file.seek(0)
                    output = log_file.read().decode(errors="replace")
                    raise UnavailableError("service_failed", f"The service did not start:\n{output[-4000:]}")
                time.sleep(0.05)
            yield client
        finally:
            process.terminate()


def _is_ready(client: httpx.Client, path: str) -> bool:
    try:
        return client.get(path, timeout=1).is_success
    except httpx.TransportError:
        return False
