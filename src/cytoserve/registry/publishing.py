"""Logging a trained model to the active MLflow run, and registering it."""

import json
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from typing import Any

import mlflow
from mlflow.exceptions import MlflowException

from cytoserve.models.card import TrainedModel
from cytoserve.registry.client import AUC_TAG, MODEL_ARTIFACT_NAME, VARIANT_TAG, Registry, convert_mlflow_version
from cytoserve.registry.pyfunc import IDENTITY_FILE, build_signature
from cytoserve.registry.references import CHAMPION, ModelVersion
from cytoserve.registry.serialization import save_model

# cytoserve is not listed: it is on no package index, where anyone could claim its name. Its source is logged instead.
INFERENCE_REQUIREMENTS = (
    "anndata",
    "annotated-types",
    "flowutils",
    "h5py",
    "joblib",
    "mlflow",
    "numpy",
    "onnxruntime",
    "pandas",
    "pyarrow",
    "pydantic",
    "scipy",
    "threadpoolctl",
)


def publish_model(registry: Registry, model: TrainedModel, name: str, metrics: Mapping[str, float]) -> ModelVersion:
    """Log `model` to the active run, and register it as a new version of `name`.

    The version is created only after all files are stored, and is deleted if a later step fails. The first version of a
    name becomes its champion.

    Args:
        registry: The registry of the active run.
        model: The model to store.
        name: The registered model's name.
        metrics: The cross-validation metrics, including `auc`, or an empty mapping.
    """
    model_info = _log_model(model)
    mlflow.log_metrics(dict(metrics), model_id=model_info.model_id)

    tags = {VARIANT_TAG: model.card.variant}
    description = model.card.variant
    if metrics:
        tags[AUC_TAG] = f"{metrics['auc']:.4f}"
        description += f", AUC {metrics['auc']:.3f}"

    client = registry.client
    with ExitStack() as rollback:
        try:
            client.create_registered_model(name)
            rollback.callback(_delete_model_if_empty, registry, name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        mlflow_version = client.create_model_version(
            name, model_info.model_uri, model_info.run_id, tags, description=description, model_id=model_info.model_id
        )
        rollback.callback(client.delete_model_version, name, mlflow_version.version)
        version = convert_mlflow_version(mlflow_version)
        _record_identity(registry, model_info.model_id, version)
        if min(_list_version_numbers(registry, name)) == version.version:
            client.set_registered_model_alias(name, CHAMPION, mlflow_version.version)
        rollback.pop_all()
    return version


def _log_model(model: TrainedModel) -> Any:
    """Log `model` as a pyfunc model, and return MLflow's `ModelInfo`."""
    with tempfile.TemporaryDirectory() as temporary_directory, warnings.catch_warnings():
        # An input example would store a sample's events in the registry, and the signature is explicit.
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        model_directory = Path(temporary_directory, MODEL_ARTIFACT_NAME)
        save_model(model, model_directory)
        (model_directory / IDENTITY_FILE).write_text("{}")
        return mlflow.pyfunc.log_model(
            name=model.card.variant,
            python_model=str(Path(__file__).with_name("model_code.py")),
            artifacts={MODEL_ARTIFACT_NAME: str(model_directory)},
            code_paths=[str(Path(__file__).parents[1])],
            pip_requirements=[f"{package}=={metadata.version(package)}" for package in INFERENCE_REQUIREMENTS],
            signature=build_signature(model.card),
            params={"variant": model.card.variant},
        )


def _list_version_numbers(registry: Registry, name: str) -> list[int]:
    return [int(version.version) for version in registry.client.search_model_versions(f"name = '{name}'")]


def _delete_model_if_empty(registry: Registry, name: str) -> None:
    if not _list_version_numbers(registry, name):
        registry.client.delete_registered_model(name)


def _record_identity(registry: Registry, model_id: str, version: ModelVersion) -> None:
    """Store the name and number, which exist only after registration and which MLflow does not pass to pyfunc."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_directory = Path(temporary_directory, "artifacts", MODEL_ARTIFACT_NAME)
        model_directory.mkdir(parents=True)
        (model_directory / IDENTITY_FILE).write_text(json.dumps({"name": version.name, "version": version.version}))
        registry.client.log_model_artifacts(model_id, temporary_directory)
