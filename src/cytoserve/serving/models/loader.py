"""Resolution of references in the registry, and loading of versions from the registry or the disk cache."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from cachetools import TTLCache

from cytoserve.engine.backends.devices import choose_device
from cytoserve.engine.predictor import Predictor
from cytoserve.errors import CytoserveError, NotFoundError, UnavailableError
from cytoserve.registry.client import Registry
from cytoserve.registry.references import ModelReference, ModelVersion
from cytoserve.registry.serialization import load_predictor
from cytoserve.serving.metrics import Metrics
from cytoserve.serving.models.disk_cache import DiskCache
from cytoserve.serving.settings import Settings

logger = logging.getLogger(__name__)

REGISTRY_TIMEOUT_SECONDS = 3
"""The timeout of a registry lookup when a working version is available locally."""
LOAD_ERROR_TTL_SECONDS = 30
"""How long the error of a version that failed to load is returned before the load is retried."""
MAX_CACHED_LOAD_ERRORS = 1024
MEMORY_PER_STORED_BYTE = 2
"""The weights are stored once per backend, and the backend in use may keep them in two layouts."""


@dataclass
class LoadedModel:
    """A verified version in memory.

    Attributes:
        memory_bytes: The estimated memory use.
        last_used_time: The `time.monotonic()` of its last request, for LRU eviction.
    """

    version: ModelVersion
    predictor: Predictor
    memory_bytes: int
    last_used_time: float = 0.0

    def update_validation(self, version: ModelVersion) -> None:
        """Take the validated limit from `version`, a later lookup of the same version."""
        self.version = version
        self.predictor.validated_lod = version.validated_lod


class ModelLoader:
    """Loads, verifies and warms up model versions.

    Attributes:
        registry_up: Whether the registry responded to the last lookup.
    """

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.disk_cache = DiskCache(settings.cache_dir)
        self.registry = Registry()
        self.registry_up = True
        self._max_memory_bytes = settings.max_models_mb << 20
        self._metrics = metrics
        self._device = choose_device()
        self._lookup_executor = ThreadPoolExecutor(4, "cytoserve-registry")
        self._load_errors: TTLCache[ModelVersion, tuple[str, str]] = TTLCache(
            MAX_CACHED_LOAD_ERRORS, LOAD_ERROR_TTL_SECONDS
        )
        """The error code and message of each version that recently failed to load."""
        self._load_errors_lock = threading.Lock()
        metrics.registry_up.set_function(lambda: self.registry_up)

    def resolve_version(self, reference: ModelReference, *, use_timeout: bool) -> ModelVersion:
        """Look up `reference` in the registry, and update `registry_up`.

        Raises:
            NotFoundError: The registry has no such model.
            UnavailableError: The registry failed, or `use_timeout` is set and `REGISTRY_TIMEOUT_SECONDS` elapsed.
        """
        self.registry.preload_imports()  # Otherwise a slow import would count toward the timeout.
        lookup = self._lookup_executor.submit(copy_context().run, lambda: self.registry.resolve_version(str(reference)))
        try:
            version = lookup.result(REGISTRY_TIMEOUT_SECONDS if use_timeout else None)
        except NotFoundError:
            self.registry_up = True
            raise
        except (UnavailableError, TimeoutError) as error:
            lookup.cancel()
            if self.registry_up:
                logger.warning("The registry is unavailable. Loaded and cached models remain in use.")
            self.registry_up = False
            if isinstance(error, TimeoutError):
                raise UnavailableError(
                    "registry_unavailable", f"The model registry did not respond within {REGISTRY_TIMEOUT_SECONDS} s."
                ) from None
            raise
        self.registry_up = True
        return version

    def load_cached_model(self, version: ModelVersion) -> LoadedModel | None:
        """Load `version` from the disk cache, or return None if its copy is missing or fails verification."""
        with suppress(CytoserveError):
            return self._load_directory(version, self.disk_cache.get_model_directory(version), "cache")
        return None

    def download_model(self, version: ModelVersion) -> LoadedModel:
        """Load `version` from the registry, and copy it to the disk cache.

        Raises:
            CytoserveError: The load failed. Unless the registry was unavailable, the same error is raised without a
                new attempt for `LOAD_ERROR_TTL_SECONDS`.
        """
        with self._load_errors_lock:
            cached_error = self._load_errors.get(version)
        if cached_error:
            raise UnavailableError(*cached_error)
        try:
            with self.registry.open_model_directory(version) as directory:
                model = self._load_directory(version, directory, "registry")
                self.disk_cache.store_model(version, directory)
                return model
        except CytoserveError as error:
            self._metrics.model_loads.labels("failed").inc()
            logger.error("%s failed to load. %s", version, error)
            if error.code != "registry_unavailable":
                with self._load_errors_lock:
                    self._load_errors[version] = (error.code, error.message)
            raise

    def _load_directory(self, version: ModelVersion, directory: Path, origin: str) -> LoadedModel:
        memory_bytes = MEMORY_PER_STORED_BYTE * sum(path.stat().st_size for path in directory.glob("*"))
        if memory_bytes > self._max_memory_bytes:
            raise UnavailableError(
                "model_too_large",
                f"the model needs {memory_bytes >> 20} MiB, above the limit of {self._max_memory_bytes >> 20} MiB. "
                "Increase CYTOSERVE_MAX_MODELS_MB.",
            )
        predictor = load_predictor(directory, self._device, version.name, version.version)
        predictor.validated_lod = version.validated_lod
        for scorer in predictor.tube_scorers:
            # Warm-up: the first full block makes the backend plan and allocate, which no request should wait for.
            block = np.zeros((scorer.tube.shape.inputs, scorer.block_cells), np.float32)
            scorer.backend.run_cells(scorer.backend.arrays.to_device(block))
        self._metrics.model_loads.labels(origin).inc()
        return LoadedModel(version, predictor, memory_bytes)
