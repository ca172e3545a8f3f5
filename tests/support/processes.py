"""External programs, and server processes that can be started, killed and restarted."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, Self

import httpx
import psutil

from cytoserve.serving.launcher import LOOPBACK

PROJECT_ROOT = Path(__file__).parents[2]
PROGRAM_DIRECTORIES = [PROJECT_ROOT / ".venv" / "programs" / path for path in ("conda/bin", "debian/usr/bin")]
"""Where `make programs` installs the external programs."""


def skip_or_fail_test(requirement: str) -> NoReturn:
    """Skip the test because `requirement` is missing, or fail it if `CYTOSERVE_REQUIRE_PROGRAMS` is set."""
    import pytest  # Benchmarks import this module without pytest.

    stop_test = pytest.fail if os.environ.get("CYTOSERVE_REQUIRE_PROGRAMS") else pytest.skip
    stop_test(f"This test requires {requirement}")


def find_program(name: str) -> str:
    """Return the path of the executable `name`, or skip the test if it is not installed."""
    search_path = os.pathsep.join([*map(str, PROGRAM_DIRECTORIES), os.environ["PATH"]])
    return shutil.which(name, path=search_path) or skip_or_fail_test(
        f"{name}: run `make programs` on Linux, with micromamba and apt"
    )


def run_program(*command: object, **options: object) -> str:
    """Run `command` with the `subprocess.run` `options`, assert that it succeeds, and return its stdout."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def wait_until(condition: Callable[[], object], description: str, timeout_seconds: float = 120) -> float:
    """Poll until `condition` is truthy and return the elapsed seconds, or raise `TimeoutError` with `description`."""
    start_time = time.monotonic()
    while not condition():
        if time.monotonic() - start_time > timeout_seconds:
            raise TimeoutError(f"Timed out after {timeout_seconds} s waiting for {description}")
        time.sleep(0.02)
    return time.monotonic() - start_time


def is_responding(url: str, headers: dict[str, str] | None = None) -> bool:
    """Return True if GET `url` succeeds. The certificate is not verified, because it is self-signed."""
    try:
        return httpx.get(url, headers=headers, timeout=2, trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False


class ServerProcess:
    """A server subprocess. As a context manager, it starts on entry and is killed on exit.

    Args:
        command: The arguments, which are converted to strings.
        log_path: The file to which stdout and stderr are appended.
        is_ready: The readiness check that `wait_until_ready` polls.
        **popen_options: Passed to `subprocess.Popen`.
    """

    def __init__(
        self, command: list[object], log_path: Path, is_ready: Callable[[], object], **popen_options: object
    ) -> None:
        self.command = list(map(str, command))
        self.log_path = log_path
        self._is_ready = is_ready
        self._popen_options = popen_options

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def start(self) -> Self:
        with self.log_path.open("ab") as log_file:
            self.process = subprocess.Popen(self.command, stdout=log_file, stderr=log_file, **self._popen_options)
        return self

    def wait_until_ready(self) -> None:
        """Wait for the readiness check, or raise `RuntimeError` with the end of the log if the process exits."""
        wait_until(lambda: not self.is_running or self._is_ready(), self.command[0])
        if not self.is_running:
            raise RuntimeError(f"{self.command[0]} exited:\n{self.log_path.read_text(errors='replace')[-4000:]}")

    def ensure_running(self) -> None:
        """Restart the server if it has exited, and wait until it is ready."""
        if not self.is_running:
            self.start()
        self.wait_until_ready()

    def list_descendants(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children(recursive=True)

    def kill(self) -> None:
        """Send SIGKILL to the process and its descendants."""
        if self.is_running:
            descendants = self.list_descendants()
            self.process.kill()
            for descendant in descendants:
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
            self.process.wait()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()


def build_mlflow_command(store_uri: str, port: int) -> list[object]:
    """Return the arguments of a single-worker MLflow server on loopback."""
    options = ["--backend-store-uri", store_uri, "--host", LOOPBACK, "--port", port, "--workers", 1]
    return [sys.executable, "-m", "mlflow", "server", *options]
