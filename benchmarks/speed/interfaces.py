"""Workloads that call the reference implementation and cytoserve through each prediction interface."""

import base64
import io
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

import httpx
import mlflow
import pandas as pd
import psutil
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

import cytoserve
from benchmarks.speed.models import ModelSpec
from benchmarks.speed.reference.script import get_reference_directory, load_reference_model
from benchmarks.speed.timing import Workload
from cytoserve.registry.client import Registry
from cytoserve.registry.serialization import save_model
from cytoserve.serving.launcher import LOOPBACK, build_service_command, find_free_port, run_server

ARROW_MEDIA_TYPE = "application/vnd.apache.arrow.stream"
WorkloadPair = tuple[Workload, Workload]
"""The workloads of the reference implementation and of cytoserve, in that order."""


def ensure_registered(model: ModelSpec) -> str:
    """Train and register `model` unless an earlier run cached it, and return its name."""
    if not get_reference_directory(model.name).exists():
        training_result = model.train()
        save_model(training_result.model, get_reference_directory(model.name))
    return model.name


def make_python_workloads(
    model_name: str, contents: Sequence[bytes], include_scores: bool = False, compensated: bool = False
) -> WorkloadPair:
    predictor = cytoserve.load(model_name)
    tube_names = [tube.name for tube in predictor.card.tubes]
    source = contents[0] if len(tube_names) == 1 else dict(zip(tube_names, contents, strict=True))
    return (
        Workload(partial(load_reference_model(model_name).predict, contents, include_scores)),
        Workload(lambda: predictor.predict(source, compensated=compensated).to_dict()),
    )


def make_command_workload(*arguments: object) -> Workload:
    processes: list[psutil.Process] = []

    def run_command() -> None:
        with psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
            processes[:] = [process]
        if process.returncode:
            raise SystemExit(f"{arguments[:4]} failed.")

    return Workload(run_command, lambda: processes)


def make_cli_workloads(model_name: str, paths: Sequence[Path]) -> WorkloadPair:
    return (
        make_command_workload("-m", "benchmarks.speed.reference.script", model_name, *paths),
        make_command_workload("-m", "cytoserve", "predict", model_name, *paths, "--json"),
    )


def make_pyfunc_workloads(model_name: str, content: bytes, include_scores: bool = False) -> WorkloadPair:
    rows = pd.DataFrame({"sample": [content]})
    reference_model, cytoserve_model = map(mlflow.pyfunc.load_model, _get_model_uris(model_name))
    return (
        Workload(partial(reference_model.predict, rows, {"model": model_name, "cells": include_scores})),
        Workload(partial(cytoserve_model.predict, rows, {"cells": include_scores})),
    )


class Server:
    def __init__(self, client: httpx.Client, processes: list[psutil.Process]) -> None:
        self._client = client
        self._processes = processes

    @property
    def megabytes(self) -> float:
        return sum(process.memory_info().rss for process in self._processes) / 1e6

    def make_workload(self, path: str, content: bytes, form_field: str | None = None, **request: object) -> Workload:
        """Return a POST of `content`, as the body or as a form file. It is streamed, since httpx copies bytes."""

        def send_request() -> bytes:
            body = {"files": {form_field: io.BytesIO(content)}} if form_field else {"content": io.BytesIO(content)}
            return self._client.post(path, timeout=600, **body, **request).raise_for_status().content

        return Workload(send_request, lambda: self._processes)


@contextmanager
def _start_server(
    arguments: list[str], environment: dict[str, str], port: int, readiness_path: str = "/readyz"
) -> Iterator[Server]:
    existing_processes = psutil.Process().children(recursive=True)
    with run_server(arguments, environment, port, readiness_path) as client:
        yield Server(
            client,
            [process for process in psutil.Process().children(recursive=True) if process not in existing_processes],
        )


def start_cytoserve_service() -> AbstractContextManager[Server]:
    port = find_free_port()
    return _start_server(*build_service_command(LOOPBACK, port), port)


def start_reference_service(**settings: str) -> AbstractContextManager[Server]:
    port = find_free_port()
    arguments = [
        "bentoml",
        "serve",
        "benchmarks.speed.reference.service:ReferenceService",
        "--host",
        LOOPBACK,
        "--port",
        str(port),
    ]
    settings |= {"BENTOML_HOME": str(get_reference_directory("bentoml"))}
    return _start_server([sys.executable, "-m", *arguments], {**os.environ, **settings}, port)


def make_reference_request(server: Server, model_name: str, content: bytes, include_scores: bool = False) -> Workload:
    return server.make_workload(
        "/predict", content, "file", data={"model": model_name, "cells": json.dumps(include_scores)}
    )


def make_cytoserve_request(server: Server, model_name: str, content: bytes, include_scores: bool = False) -> Workload:
    return server.make_workload(
        "/v1/predict",
        content,
        params={"model": model_name},
        headers={"Accept": ARROW_MEDIA_TYPE} if include_scores else {},
    )


def make_http_workloads(
    reference_server: Server, cytoserve_server: Server, model_name: str, content: bytes, include_scores: bool = False
) -> WorkloadPair:
    return make_reference_request(reference_server, model_name, content, include_scores), make_cytoserve_request(
        cytoserve_server, model_name, content, include_scores
    )


def start_mlflow_server(model_name: str | None) -> AbstractContextManager[Server]:
    """Run `mlflow models serve` for `model_name`, or for the reference implementation of all models if it is None."""
    port = find_free_port()
    reference_uri, cytoserve_uri = _get_model_uris(model_name)
    uri = reference_uri if model_name is None else cytoserve_uri
    arguments = ["mlflow", "models", "serve", "-m", uri, "--env-manager", "local", "-h", LOOPBACK, "-p", str(port)]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # MLflow looks up `uvicorn` in PATH.
    settings = {"MLFLOW_TRACKING_URI": Registry().uri, "PATH": path}
    return _start_server([sys.executable, "-m", *arguments], {**os.environ, **settings}, port, "/ping")


def make_invocation_workloads(
    reference_server: Server, cytoserve_server: Server, model_name: str, content: bytes, include_scores: bool = False
) -> WorkloadPair:
    def make_workload(server: Server, **params: object) -> Workload:
        body = {"dataframe_records": [{"sample": base64.b64encode(content).decode()}], "params": params}
        return server.make_workload(
            "/invocations", json.dumps(body).encode(), headers={"Content-Type": "application/json"}
        )

    return make_workload(reference_server, model=model_name, cells=include_scores), make_workload(
        cytoserve_server, cells=include_scores
    )


def _get_model_uris(model_name: str | None) -> tuple[str, str]:
    mlflow.set_tracking_uri(Registry().uri)
    if not (directory := get_reference_directory("pyfunc")).exists():
        parameter_schema = ParamSchema([ParamSpec("model", "string", ""), ParamSpec("cells", "boolean", False)])
        signature = mlflow.models.ModelSignature(Schema([ColSpec("binary", "sample")]), params=parameter_schema)
        source = str(Path(__file__).parent / "reference" / "pyfunc.py")
        mlflow.pyfunc.save_model(directory, python_model=source, signature=signature, pip_requirements=[])
    return str(directory), f"models:/{model_name}@champion"
