"""Interpretable sample-level models for cytometry and single-cell cohorts."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from cytoserve.errors import CytoserveError

__all__ = ["CytoserveError", "compare", "load", "promote", "rollback", "train", "validate"]

# These libraries read their variables at import, so they are set before any of them is loaded.
os.environ["BENTOML_DO_NOT_TRACK"] = "true"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# By default MLflow echoes patient data in schema errors, and waits four minutes for a server that is down.
os.environ.setdefault("MLFLOW_DISABLE_SCHEMA_DETAILS", "true")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")

_WORKFLOW_MODULES = {
    "load": "loading",
    "train": "training",
    "compare": "training",
    "validate": "validation",
    "promote": "promotion",
    "rollback": "promotion",
}

if TYPE_CHECKING:
    from cytoserve.workflows.loading import load
    from cytoserve.workflows.promotion import promote, rollback
    from cytoserve.workflows.training import compare, train
    from cytoserve.workflows.validation import validate
else:

    def __getattr__(name: str) -> Any:
        """Import a workflow on first use, so that `import cytoserve` loads no numerical library."""
        if name not in _WORKFLOW_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"cytoserve.workflows.{_WORKFLOW_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
