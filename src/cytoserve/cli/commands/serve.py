"""`cytoserve serve` and `ui`."""

import os
import runpy
import sys
from typing import Annotated

import typer

from cytoserve.cli.output import print_message

PortOption = Annotated[int, typer.Option(min=1, max=65535)]


def serve(
    port: PortOption = 3000,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs an API key.")
    ] = "127.0.0.1",
) -> None:
    """Serve every registered model over HTTP."""
    from cytoserve.serving.launcher import build_service_command
    from cytoserve.serving.startup import check_startup

    check_startup(host)
    command, environment = build_service_command(host, port, use_api_keys=True)
    # BentoML's supervisor runs in this process, which has already imported half of what it needs.
    os.environ.update(environment)
    sys.argv = command[command.index("bentoml") :]
    runpy.run_module("bentoml", run_name="__main__")


def ui(port: PortOption = 5000) -> None:
    """Serve the MLflow UI for this registry, on loopback."""
    from cytoserve.registry.location import get_tracking_uri

    uri = get_tracking_uri()
    if uri.startswith(("http://", "https://")):
        print_message("The registry is an MLflow server already. Open the address in MLFLOW_TRACKING_URI.")
        return
    print_message(f"The MLflow UI is starting at http://127.0.0.1:{port}")
    # MLflow's job execution is not needed, and takes 1.4 GB.
    environment = {**os.environ, "MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    options = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    os.execve(sys.executable, [sys.executable, "-m", "mlflow", "server", *options], environment)
