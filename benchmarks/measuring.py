"""Timing, memory measurement and Markdown output for the benchmarks."""

import contextlib
import json
import os
import platform
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from cytoserve.parallel import get_thread_count


def measure_median_seconds(functions: Sequence[Callable[[], object]], round_count: int = 9) -> list[float]:
    """Return each function's median time after one warm-up round. Calls alternate, so that load affects all equally."""
    durations: list[list[float]] = [[] for _ in functions]
    for _ in range(round_count + 1):
        for function, function_durations in zip(functions, durations, strict=True):
            time.sleep(0.1)  # The BLAS and OpenMP threads of the preceding call busy-wait briefly.
            start_time = time.perf_counter()
            function()
            function_durations.append(time.perf_counter() - start_time)
    return [statistics.median(function_durations[1:]) for function_durations in durations]


def print_machine() -> None:
    """Print the architecture, the core count and the Python version."""
    print(f"{platform.machine()}, {get_thread_count()} cores, Python {platform.python_version()}\n")


def print_row(*values: object) -> None:
    """Print one row of a Markdown table."""
    print("| " + " | ".join(map(str, values)) + " |", flush=True)


def print_header(*headings: str) -> None:
    """Print the header and the separator row of a Markdown table."""
    print_row(*headings)
    print_row(*["---"] * len(headings))


def get_data_directory() -> Path:
    """Return the directory in `CYTOSERVE_DATA`, or exit if the variable is not set."""
    if not os.environ.get("CYTOSERVE_DATA"):
        raise SystemExit("This benchmark requires the public cohorts: set CYTOSERVE_DATA to their directory.")
    return Path(os.environ["CYTOSERVE_DATA"]).resolve()


def time_training(variant_name: str, title: str, manifest_path: Path, *options: object) -> None:
    """Run `cytoserve train`, and print its time, AUC and peak PSS, summed over its processes and sampled at 5 Hz."""
    arguments = ["train", manifest_path, "--model", variant_name, "--name", "timed", "--json", *options]
    start_time = time.perf_counter()
    start_cpu_seconds = _get_child_cpu_seconds()
    peak_bytes = 0
    with psutil.Popen([sys.executable, "-m", "cytoserve", *map(str, arguments)], stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):  # A worker can exit between being listed and being read.
                process_tree = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_full_info().pss for member in process_tree))
            time.sleep(0.2)
        record = json.load(process.stdout)
    if process.returncode:
        raise SystemExit(f"Training failed: {record}")
    wall_seconds = time.perf_counter() - start_time
    cpu_seconds = _get_child_cpu_seconds() - start_cpu_seconds
    print_header("Training", "Time", "CPU time", "Peak memory", "AUC")
    print_row(
        title,
        f"{wall_seconds:.0f} s",
        f"{cpu_seconds:.0f} s",
        f"{peak_bytes / 1e9:.2f} GB",
        f"{record['metrics']['auc']:.2f}",
    )


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
