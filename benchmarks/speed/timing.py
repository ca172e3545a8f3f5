"""Interleaved measurement of time and memory, and its output as table rows."""

import contextlib
import ctypes
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.measuring import print_header, print_row

TARGET_ROW_SECONDS = 2.0
MIN_ROUNDS = 3
MAX_ROUNDS = 15
SLOW_ROW_SECONDS = 4.0
"""Without warm-up, a row whose first round exceeds this duration is measured by that round alone."""


@dataclass(frozen=True)
class Workload:
    run: Callable[[], object]
    get_processes: Callable[[], list[psutil.Process]] | None = None
    """Returns the processes to measure, if the work runs outside the current process."""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    megabytes: float
    return_value: object


def compare_workloads(workloads: Sequence[Workload], warm_up: bool = True) -> list[Measurement]:
    """Return each workload's median time and first-round memory. Without `warm_up`, run slow rows once."""
    first_measurements = [measure_once(workload) for workload in workloads]
    elapsed_seconds = sum(first_measurement.seconds for first_measurement in first_measurements)
    if not warm_up and elapsed_seconds > SLOW_ROW_SECONDS:
        return first_measurements
    durations: list[list[float]] = [[] for _ in workloads]
    start_time = time.perf_counter()
    for round_number in range(1, MAX_ROUNDS + 1):
        for workload, workload_durations in zip(workloads, durations, strict=True):
            workload_durations.append(_time_workload(workload)[0])
        elapsed_seconds = time.perf_counter() - start_time
        if elapsed_seconds > (TARGET_ROW_SECONDS if round_number >= MIN_ROUNDS else SLOW_ROW_SECONDS):
            break
    pairs = zip(durations, first_measurements, strict=True)
    return [
        Measurement(statistics.median(workload_durations), first_measurement.megabytes, first_measurement.return_value)
        for workload_durations, first_measurement in pairs
    ]


def print_table_header(title: str, labels: Sequence[str], extra_columns: Sequence[str] = ()) -> None:
    print(f"\n### {title}\n")
    print_header(*labels, "Stock, ms", "cytoserve, ms", "Ratio", "Stock, MB", "cytoserve, MB", *extra_columns)


def print_comparison(
    labels: Sequence[object], reference: Measurement | None, candidate: Measurement, extra_columns: Sequence[str] = ()
) -> None:
    """Print one row of the `reference` measurement, if there is one, and the `candidate` measurement of cytoserve."""
    reference_time = ratio = reference_memory = "-"
    if reference:
        reference_time = _format_milliseconds(reference)
        ratio = f"{reference.seconds / candidate.seconds:,.1f}"
        reference_memory = f"{reference.megabytes:,.0f}"
    print_row(
        *labels,
        reference_time,
        _format_milliseconds(candidate),
        ratio,
        reference_memory,
        f"{candidate.megabytes:,.0f}",
        *extra_columns,
    )


def _format_milliseconds(measurement: Measurement) -> str:
    decimals = 1 if measurement.seconds < 0.1 else 0
    return f"{measurement.seconds * 1e3:,.{decimals}f}"


def _time_workload(workload: Workload) -> tuple[float, object]:
    time.sleep(0.1)  # The BLAS and OpenMP threads of the preceding workload busy-wait briefly.
    start_time = time.perf_counter()
    return_value = workload.run()
    return time.perf_counter() - start_time, return_value


def measure_once(workload: Workload) -> Measurement:
    """Run `workload` once. Memory is its processes' peak RSS, or the increase in this process's, from Linux's /proc."""
    ctypes.CDLL(None).malloc_trim(0)
    get_processes = workload.get_processes or (lambda: [psutil.Process()])
    initial_bytes = 0 if workload.get_processes else psutil.Process().memory_info().rss
    for process in get_processes():
        with contextlib.suppress(OSError):
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets VmHWM.
    peak_samples = [initial_bytes]
    stop_event = threading.Event()

    def sample_memory() -> None:
        while True:
            is_last = stop_event.wait(0.1)
            peak_samples.append(sum(map(_read_peak_bytes, get_processes())))
            if is_last:
                return

    (sampler_thread := threading.Thread(target=sample_memory)).start()
    try:
        seconds, return_value = _time_workload(workload)
    finally:
        stop_event.set()
        sampler_thread.join()
    return Measurement(seconds, (max(peak_samples) - initial_bytes) / 1e6, return_value)


def _read_peak_bytes(process: psutil.Process) -> int:
    with contextlib.suppress(OSError):  # The process can have exited.
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith("VmHWM"):
                return 1024 * int(line.split()[1])
    return 0
