"""Runs tasks through joblib, on this machine's cores or on a Ray cluster."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice
from typing import Literal

from joblib import Parallel, cpu_count, delayed, effective_n_jobs, parallel_config
from joblib.parallel import get_active_backend

from cytoserve.errors import InputError, Interface, UnavailableError, format_option, get_interface, use_interface


@cache
def get_thread_count() -> int:
    """Return `CYTOSERVE_THREADS`, or the number of cores that this process may use, within a container's quota."""
    setting = os.environ.get("CYTOSERVE_THREADS")
    if setting and not (setting.isdecimal() and int(setting) > 0):
        raise InputError("bad_option", f"CYTOSERVE_THREADS is {setting}, and must be a positive integer.")
    return int(setting or cpu_count())


def run_parallel[T](
    tasks: Iterable[Callable[[], T]], task_count: int, jobs: int | None = None, prefer: Literal["threads"] | None = None
) -> Iterator[T]:
    """Yield the results of `tasks` in order. Tasks are consumed lazily, so only a few are in memory at a time.

    Args:
        tasks: Picklable callables, such as `functools.partial` objects.
        task_count: The number of tasks, which limits the number of workers.
        jobs: The maximum number of concurrent tasks. By default, one for each core.
        prefer: `threads` runs the tasks in this process.
    """
    interface = get_interface()
    calls = (delayed(_run_task)(task, interface) for task in tasks)
    if get_active_backend()[0].supports_return_generator:
        jobs = min(jobs or get_thread_count(), task_count)
        yield from Parallel(jobs, prefer=prefer, return_as="generator", pre_dispatch="n_jobs", batch_size=1)(calls)
        return
    jobs = jobs or effective_n_jobs(-1)
    with Parallel(jobs, batch_size=1) as parallel:
        while batch := list(islice(calls, jobs)):
            yield from parallel(batch)


@contextmanager
def use_ray_cluster(address: str | None) -> Iterator[None]:
    """Send the tasks of `run_parallel` to the Ray cluster at `address`. With None, they run on this machine."""
    if address is None:
        yield
        return
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
        from ray.util.joblib import register_ray
    except ModuleNotFoundError:
        raise UnavailableError(
            "not_installed", f"{format_option('ray')} needs Ray. In the project's directory: pip install '.[ray]'"
        ) from None
    try:
        ray.init(address, include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise UnavailableError("no_cluster", f"Ray cannot be reached at {address} ({error}).") from None
    register_ray()
    try:
        with parallel_config(backend="ray"):
            yield
    finally:
        ray.shutdown()


def _run_task[T](task: Callable[[], T], interface: Interface) -> T:
    with use_interface(interface):
        return task()
