"""Cold-start time, from process launch to the first response."""

import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.speed import interfaces
from benchmarks.speed.interfaces import Server, ensure_registered, make_command_workload
from benchmarks.speed.models import ModelSpec
from benchmarks.speed.simulation import simulate_file
from benchmarks.speed.timing import Measurement, Workload, compare_workloads, print_comparison, print_table_header


def benchmark_startup(_: Sequence[str]) -> None:
    model_name = ensure_registered(ModelSpec())
    print_table_header("Start-up", ["Until"])
    help_workloads = [make_command_workload("-m", program, "--help") for program in ("bentoml", "cytoserve")]
    print_comparison(["`--help`, beside BentoML's"], *compare_workloads(help_workloads))
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "sample.fcs")).write_bytes(simulate_file(10_000))
        print_comparison(
            ["`predict` on 10,000 cells"], *compare_workloads(interfaces.make_cli_workloads(model_name, [path]))
        )
    content = simulate_file(10_000)
    requests = [
        (interfaces.start_reference_service, interfaces.make_reference_request),
        (interfaces.start_cytoserve_service, interfaces.make_cytoserve_request),
    ]
    reference, candidate = (
        _measure_service_startup(start_service, partial(make_request, model_name=model_name, content=content))
        for start_service, make_request in requests
    )
    for label, *measurements in zip(
        ["The service is ready", "The service has sent its first response"], reference, candidate, strict=True
    ):
        print_comparison([label], *measurements)


def _measure_service_startup(
    start_service: Callable[[], AbstractContextManager[Server]], make_request: Callable[[Server], Workload]
) -> list[Measurement]:
    """Return the medians of 3 launches: the measurement at readiness, and the one after the first response."""
    rounds = []
    for _ in range(3):
        start_time = time.perf_counter()
        with start_service() as server:
            ready_measurement = time.perf_counter() - start_time, server.megabytes
            make_request(server).run()
            rounds.append([ready_measurement, (time.perf_counter() - start_time, server.megabytes)])
    return [Measurement(*medians, None) for medians in np.median(rounds, axis=0)]
