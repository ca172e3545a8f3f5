"""Lookup, loading and aliasing of registered versions. MLflow is imported only when the index cannot be used."""

import importlib
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from cytoserve.data.manifest.values import parse_number
from cytoserve.engine.predictor import Predictor
from cytoserve.errors import NotFoundError, UnavailableError, prefix_errors, select_remedy
from cytoserve.models.card import TrainedModel
from cytoserve.registry.index import IndexEntry, RegistryIndex
from cytoserve.registry.location import get_sqlite_path, get_tracking_uri
from cytoserve.registry.references import CHAMPION, ModelReference, ModelVersion
from cytoserve.registry.serialization import load_model, load_predictor

MODEL_ARTIFACT_NAME = "model"
"""The name of the artifact that contains the serialized model."""
VARIANT_TAG = "cytoserve.variant"
AUC_TAG = "cytoserve.auc"
VALIDATED_LOD_TAG = "cytoserve.validated_lod"
LATEST_ALIAS = "latest"
"""A reserved alias that MLflow computes, so it is not in the index."""


@dataclass(frozen=True)
class VersionSummary:
    """A registered version, with its aliases and its cross-validated AUC if it has one."""

    name: str
    version: int
    variant: str
    aliases: list[str]
    auc: float | None


@contextmanager
def convert_registry_errors(*extra_types: type[Exception]) -> Iterator[None]:
    """Convert MLflow, database and OS errors in the block, and any of `extra_types`, to `registry_unavailable`."""
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    try:
        yield
    except (MlflowException, SQLAlchemyError, OSError, *extra_types) as error:
        # MLflow's message can contain the registry's URI with its password, so it appears only in `__cause__`.
        raise UnavailableError(
            "registry_unavailable",
            f"The model registry is unavailable ({getattr(error, 'error_code', type(error).__name__)}). "
            "Check MLFLOW_TRACKING_URI or CYTOSERVE_HOME, and that the server is running.",
        ) from error


class Registry:
    """A thread-safe client of the registry that `MLFLOW_TRACKING_URI` or `CYTOSERVE_HOME` selects.

    Methods raise `UnavailableError` if the registry is unavailable.

    Attributes:
        uri: The MLflow tracking URI.
    """

    def __init__(self) -> None:
        self.uri = get_tracking_uri()
        self._database_path = get_sqlite_path()
        self._index = RegistryIndex(self._database_path)
        self._client: Any = None
        self._client_lock = threading.Lock()

    @property
    def client(self) -> Any:
        """The `mlflow.MlflowClient`, created on first use."""
        import mlflow

        with self._client_lock, convert_registry_errors():
            self._client = self._client or mlflow.MlflowClient(self.uri, self.uri)
            return self._client

    def preload_imports(self) -> None:
        """Perform the slow imports that `resolve_version` would need, without contacting a server."""
        if self._database_path is None:
            importlib.import_module("mlflow")
        elif self._client is None and self._index.read_entries() is None:
            with suppress(UnavailableError):
                self._query_versions()

    def rebuild_index(self) -> None:
        """Rebuild the index after a change, so that the next process need not import MLflow. Errors are ignored."""
        with suppress(UnavailableError), convert_registry_errors():
            self._index.write_entries(self._query_index_entries)

    def resolve_version(self, text: str) -> ModelVersion:
        """Return the version that the reference `text` currently denotes.

        Raises:
            InputError: `text` is not `NAME`, `NAME@ALIAS` or `NAME/VERSION`.
            NotFoundError: The registry has no such cytoserve model.
        """
        reference = ModelReference.parse(text)
        entries = None if str(reference.alias).lower() == LATEST_ALIAS else self._index.read_entries()
        if entries is None:
            version = self._query_reference(reference)
            self.rebuild_index()
        else:
            version = next((entry.version for entry in entries if entry.matches_reference(reference)), None)
        if version is None:
            remedy = select_remedy(
                python="Check the name, alias and version.",
                cli="`cytoserve models` lists the registered models.",
                http="GET /v1/models lists the registered models.",
            )
            raise NotFoundError("model_not_found", f"The registry has no model {reference}. {remedy}")
        return version

    @contextmanager
    def open_model_directory(self, version: ModelVersion) -> Iterator[Path]:
        """Yield a directory with the data files of `version`, which must not be modified.

        The Python code that is logged with the model for MLflow is never executed.
        """
        with prefix_errors(str(version)), ExitStack() as cleanup:
            yield self._find_local_directory(version) or self._download_artifacts(version, cleanup)

    def fetch_model(self, version: ModelVersion) -> TrainedModel:
        """Return the model card and weights of `version`, verified against their checksums."""
        with self.open_model_directory(version) as directory:
            return load_model(directory)

    def load_predictor(self, version: ModelVersion, device: str | None = None) -> Predictor:
        """Return a predictor for `version` on `device`, verified against its checksums and reference outputs."""
        with self.open_model_directory(version) as directory:
            predictor = load_predictor(directory, device, version.name, version.version)
        predictor.validated_lod = version.validated_lod
        return predictor

    def set_alias(self, version: ModelVersion, alias: str = CHAMPION) -> None:
        """Assign `alias` to `version`. It is loaded first, so that a broken version cannot replace a working one."""
        self.load_predictor(version, "cpu")
        with convert_registry_errors():
            self.client.set_registered_model_alias(version.name, alias, str(version.version))

    def list_versions(self) -> list[VersionSummary]:
        """Return every cytoserve version, sorted by name and version number."""
        summaries = [
            VersionSummary(
                name=mlflow_version.name,
                version=int(mlflow_version.version),
                variant=mlflow_version.tags[VARIANT_TAG],
                aliases=aliases,
                auc=float(mlflow_version.tags[AUC_TAG]) if AUC_TAG in mlflow_version.tags else None,
            )
            for mlflow_version, aliases in self._query_versions()
        ]
        return sorted(summaries, key=lambda summary: (summary.name, summary.version))

    def _query_reference(self, reference: ModelReference) -> ModelVersion | None:
        from mlflow.exceptions import MlflowException

        with convert_registry_errors():
            try:
                if reference.version is None:
                    mlflow_version = self.client.get_model_version_by_alias(reference.name, reference.alias)
                else:
                    mlflow_version = self.client.get_model_version(reference.name, str(reference.version))
            except MlflowException as error:
                # MLflow reports an unknown alias as an invalid parameter.
                if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                    raise
                return None
        return convert_mlflow_version(mlflow_version) if VARIANT_TAG in mlflow_version.tags else None

    def _query_versions(self) -> list[tuple[Any, list[str]]]:
        """Return the MLflow `ModelVersion` and the sorted aliases of every cytoserve version."""
        with convert_registry_errors():
            mlflow_versions = [
                version for version in self.client.search_model_versions() if VARIANT_TAG in version.tags
            ]
            model_names = {version.name for version in mlflow_versions}
            aliases_by_model = {name: self.client.get_registered_model(name).aliases for name in model_names}
        versions_with_aliases = []
        for version in mlflow_versions:
            alias_targets = aliases_by_model[version.name]
            aliases = sorted(alias for alias, target in alias_targets.items() if int(target) == int(version.version))
            versions_with_aliases.append((version, aliases))
        return versions_with_aliases

    def _query_index_entries(self) -> list[IndexEntry]:
        entries = []
        for mlflow_version, aliases in self._query_versions():
            version = convert_mlflow_version(mlflow_version)
            entries.append(IndexEntry(version, aliases, self._get_artifact_uri(version)))
        return entries

    def _get_artifact_uri(self, version: ModelVersion) -> str:
        model_uri = self.client.get_model_version_download_uri(version.name, str(version.version))
        return f"{model_uri}/artifacts/{MODEL_ARTIFACT_NAME}"

    def _find_local_directory(self, version: ModelVersion) -> Path | None:
        for entry in self._index.read_entries() or []:
            if entry.version == version:
                uri = urlparse(entry.source)
                directory = Path(url2pathname(uri.path))
                if uri.scheme in ("", "file") and not uri.netloc and directory.is_dir():
                    return directory
        return None

    def _download_artifacts(self, version: ModelVersion, cleanup: ExitStack) -> Path:
        import mlflow

        with convert_registry_errors(Exception):  # Each artifact store has different exception types.
            temporary_directory = cleanup.enter_context(tempfile.TemporaryDirectory())
            artifact_uri = self._get_artifact_uri(version)
            return Path(
                mlflow.artifacts.download_artifacts(artifact_uri, dst_path=temporary_directory, tracking_uri=self.uri)
            )


def convert_mlflow_version(mlflow_version: Any) -> ModelVersion:
    """Convert MLflow's version entity, whose number is an int on SQLite and a string over REST."""
    validated_lod = parse_number(mlflow_version.tags.get(VALIDATED_LOD_TAG, ""))
    return ModelVersion(
        mlflow_version.name, int(mlflow_version.version), mlflow_version.creation_timestamp, validated_lod
    )
