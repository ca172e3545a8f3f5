"""A temporary model registry for scripts that run outside pytest."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def use_temporary_registry() -> Iterator[Path]:
    """Set `CYTOSERVE_HOME` to a temporary directory, and yield it. The environment is not restored on exit."""
    with tempfile.TemporaryDirectory() as directory:
        os.environ["CYTOSERVE_HOME"] = directory
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        yield Path(directory)
