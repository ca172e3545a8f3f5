"""The location of the registry, from `MLFLOW_TRACKING_URI` and `CYTOSERVE_HOME`."""

import os
from pathlib import Path

_SQLITE_PREFIX = "sqlite:///"


def get_home_directory() -> Path:
    """Return the absolute path of `CYTOSERVE_HOME`, by default `.cytoserve` in the working directory."""
    return Path(os.environ.get("CYTOSERVE_HOME") or ".cytoserve").expanduser().resolve()


def get_tracking_uri() -> str:
    """Return the MLflow tracking URI, with an absolute path if it is SQLite."""
    database_path = get_sqlite_path()
    return os.environ["MLFLOW_TRACKING_URI"] if database_path is None else f"{_SQLITE_PREFIX}{database_path}"


def get_artifact_location() -> str | None:
    """Return the URI of `mlruns` beside a SQLite registry, or None for a server, which configures its artifact root.

    MLflow's default for SQLite is the working directory.
    """
    database_path = get_sqlite_path()
    return None if database_path is None else (database_path.parent / "mlruns").as_uri()


def get_sqlite_path() -> Path | None:
    """Return the absolute path of the registry's database, or None if the registry is not SQLite."""
    uri = os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        return get_home_directory() / "mlflow.db"
    return Path(uri.removeprefix(_SQLITE_PREFIX)).resolve() if uri.startswith(_SQLITE_PREFIX) else None
