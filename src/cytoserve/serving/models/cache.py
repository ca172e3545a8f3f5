"""The in-memory cache from model references to loaded versions."""

import asyncio
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from cytoserve.engine.predictor import Predictor
from cytoserve.errors import CytoserveError, Interface, NotFoundError, UnavailableError, use_interface
from cytoserve.registry.references import CHAMPION, ModelReference, ModelVersion
from cytoserve.serving.metrics import Metrics
from cytoserve.serving.models.loader import LoadedModel, ModelLoader
from cytoserve.serving.settings import Settings

logger = logging.getLogger(__name__)

LOAD_LOCK_COUNT = 16


class ModelCache:
    """An LRU cache of model versions, bounded by `max_models` and `max_models_mb`.

    A cache hit takes no lock and never waits for the registry, because a background thread polls the aliases. Several
    references can map to one version, which counts once toward the limits, and entries never expire while the registry
    is unavailable. A library cache has neither property.
    """

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.loader = ModelLoader(settings, metrics)
        self._disk_cache = self.loader.disk_cache
        self._settings = settings
        self._metrics = metrics
        self._models: dict[ModelReference, LoadedModel] = {}
        """Copy-on-write, so any thread can read it without a lock."""
        self._update_lock = threading.Lock()
        self._load_locks = [threading.Lock() for _ in range(LOAD_LOCK_COUNT)]
        self._registry_executor = ThreadPoolExecutor(4, "cytoserve-load")
        self._disk_executor = ThreadPoolExecutor(4, "cytoserve-restore")
        self._stop_event = threading.Event()

    async def get_predictor(self, reference: ModelReference) -> Predictor:
        """Return the predictor for `reference`, loading it on a cache miss.

        Raises:
            NotFoundError: The registry has no such model.
            UnavailableError: Neither the registry nor the disk cache provides a working version.
        """
        model = self._models.get(reference)
        if model is None:
            # Loads that need the registry can all be blocked on it, and must not delay those that have a local copy.
            executor = self._disk_executor if self._disk_cache.get_version(reference) else self._registry_executor
            model = await asyncio.wrap_future(executor.submit(self._load_reference, reference))
        model.last_used_time = time.monotonic()
        return model.predictor

    def get_challenger(self, reference: ModelReference) -> Predictor | None:
        """Return the loaded version with the shadow alias, if `reference` is a champion and there is one."""
        model = self._models.get(self._get_shadow_reference(reference)) if reference.alias == CHAMPION else None
        return model.predictor if model else None

    def restore_models(self) -> None:
        """Load the references in the disk cache, newest first, without evicting any."""
        for reference in self._disk_cache.list_references()[: self._settings.max_models]:
            with suppress(CytoserveError):
                self._load_reference(reference, allow_eviction=False)

    def start_refresh_thread(self) -> None:
        """Call `refresh_models` every `refresh_seconds` in a daemon thread."""
        threading.Thread(target=self._run_refresh_loop, name="cytoserve-refresh", daemon=True).start()

    def stop_refresh_thread(self) -> None:
        """Signal the refresh thread to exit."""
        self._stop_event.set()

    @use_interface(Interface.HTTP)  # The loader caches load errors and returns them to later requests.
    def refresh_models(self) -> None:
        """Resolve every cached reference again, and load challengers if there is capacity.

        A reference switches to a new version only after that version is loaded, verified and warmed up.
        """
        cached_references = list(self._models)
        shadow_references = [
            self._get_shadow_reference(reference) for reference in cached_references if reference.alias == CHAMPION
        ]
        stale_count = 0
        for reference in dict.fromkeys(cached_references + shadow_references):
            try:
                version = self.loader.resolve_version(reference, use_timeout=True)
                if current_model := self._models.get(reference):
                    if current_model.version == version:
                        current_model.update_validation(version)
                        self._save_validation(reference, version)
                    else:
                        self._set_model(
                            reference, self._load_version(version), last_used_time=current_model.last_used_time
                        )
                elif reference not in cached_references and self._is_within_limits(self._models, extra_count=1):
                    self._set_model(reference, self._load_version(version), allow_eviction=False)
            except NotFoundError:
                self._delete_reference(reference)
            except UnavailableError:
                if not self.loader.registry_up:
                    return
                stale_count += 1
        self._metrics.stale_references.set(stale_count)

    def _run_refresh_loop(self) -> None:
        while not self._stop_event.wait(self._settings.refresh_seconds):
            try:
                self.refresh_models()
            except Exception:
                logger.exception("The model refresh failed.")

    def _get_shadow_reference(self, reference: ModelReference) -> ModelReference:
        return ModelReference(reference.name, self._settings.shadow_alias, None)

    @use_interface(Interface.HTTP)  # Executor threads do not inherit context variables.
    def _load_reference(self, reference: ModelReference, allow_eviction: bool = True) -> LoadedModel:
        """Load the version of `reference`, falling back to its last working version in the disk cache."""
        if model := self._models.get(reference):
            return model
        fallback_version = self._disk_cache.get_version(reference)
        if fallback_version and not self.loader.registry_up and (model := self._load_local_version(fallback_version)):
            return self._set_model(reference, model, allow_eviction=allow_eviction)
        try:
            model = self._load_version(self.loader.resolve_version(reference, use_timeout=fallback_version is not None))
        except NotFoundError:
            self._delete_reference(reference)
            raise
        except UnavailableError:
            if fallback_version is None or not (model := self._load_local_version(fallback_version)):
                raise
        # Another thread may have cached a later version in the meantime.
        return self._models.get(reference) or self._set_model(
            reference, model, allow_eviction=allow_eviction, last_used_time=time.monotonic()
        )

    def _load_version(self, version: ModelVersion) -> LoadedModel:
        # Single flight: concurrent loads of one version wait for one download.
        with self._load_locks[hash(version) % LOAD_LOCK_COUNT]:
            model = self._load_local_version(version) or self.loader.download_model(version)
        model.update_validation(version)
        return model

    def _load_local_version(self, version: ModelVersion) -> LoadedModel | None:
        return self._find_loaded_model(version) or self.loader.load_cached_model(version)

    def _find_loaded_model(self, version: ModelVersion) -> LoadedModel | None:
        return next((model for model in self._models.values() if model.version == version), None)

    def _set_model(
        self, reference: ModelReference, model: LoadedModel, *, allow_eviction: bool = True, last_used_time: float = 0
    ) -> LoadedModel:
        """Map `reference` to `model`, and return the instance in use for its version.

        If that exceeds the limits, evict the least recently used versions, or cache nothing without `allow_eviction`.
        """
        with self._update_lock:
            model = self._find_loaded_model(model.version) or model
            model.last_used_time = max(model.last_used_time, last_used_time)
            models = self._models | {reference: model}
            while not self._is_within_limits(models):
                if not allow_eviction:
                    return model
                candidates = (candidate for candidate in models.values() if candidate is not model)
                evicted_model = min(candidates, key=lambda candidate: candidate.last_used_time)
                models = {key: value for key, value in models.items() if value is not evicted_model}
            self._replace_models(models)
        if self._disk_cache.get_version(reference) != model.version:
            self._disk_cache.set_version(reference, model.version)
        self._save_validation(reference, model.version)
        logger.info("%s is version %d", reference, model.version.version)
        return model

    def _save_validation(self, reference: ModelReference, version: ModelVersion) -> None:
        """Update the validated limit in the disk cache, so that it survives a restart without the registry."""
        cached_version = self._disk_cache.get_version(reference)
        if cached_version == version and cached_version.validated_lod != version.validated_lod:
            self._disk_cache.set_version(reference, version)

    def _delete_reference(self, reference: ModelReference) -> None:
        with self._update_lock:
            self._replace_models({key: value for key, value in self._models.items() if key != reference})
        self._disk_cache.delete_version(reference)

    def _is_within_limits(self, models: dict[ModelReference, LoadedModel], extra_count: int = 0) -> bool:
        sizes = _get_version_sizes(models)
        return (
            len(sizes) + extra_count <= self._settings.max_models and sum(sizes) <= self._settings.max_models_mb << 20
        )

    def _replace_models(self, models: dict[ModelReference, LoadedModel]) -> None:
        self._models = models
        sizes = _get_version_sizes(models)
        self._metrics.models_loaded.set(len(sizes))
        self._metrics.model_bytes.set(sum(sizes))


def _get_version_sizes(models: dict[ModelReference, LoadedModel]) -> list[int]:
    """Return the estimated bytes of each distinct version in `models`."""
    return list({model.version: model.memory_bytes for model in models.values()}.values())
