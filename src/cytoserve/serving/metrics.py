"""Prometheus metrics. Label values come from the code or the registry, never from a request."""

import heapq
import math
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, values
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from cytoserve.engine.result import ModelIdentity, Result
from cytoserve.serving.http.admission import RequestQueue

LATENCY_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
MAX_TRACKED_VERSIONS = 32
MAX_DRIFT_MARKERS = 8
DRIFT_WINDOW_SAMPLES = 50
"""Drift is an exponential moving average: `drift += (shift - drift) / DRIFT_WINDOW_SAMPLES`."""
ALERTED_OUTCOMES = ("ok", "busy", "audit_failed", "internal_error", "deadline_passed", "registry_unavailable")

# BentoML stores values in memory-mapped files, where a full disk kills the process and series cannot be removed.
values.ValueClass = values.MutexValue


class Metrics(Collector):
    """The service's metrics. Only the `MAX_TRACKED_VERSIONS` most recently used model versions have series.

    Attributes:
        registry: The Prometheus registry that GET /metrics exports.
    """

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.requests = self._create_counter("requests", "API requests, by `ok` or error code.", "outcome")
        self.model_loads = self._create_counter(
            "model_loads", "Loads from the `registry` or `cache`, or `failed`.", "outcome"
        )
        self.stage_seconds = Histogram(
            "cytoserve_stage_seconds",
            "Time in each stage.",
            ["stage"],
            buckets=LATENCY_BUCKETS_SECONDS,
            registry=self.registry,
        )
        self.registry_up = self._create_gauge("registry_up", "Whether the last registry lookup got a response.")
        self.stale_references = self._create_gauge("stale_references", "Aliases whose new version failed to load.")
        self.models_loaded = self._create_gauge("models_loaded", "Versions in memory.")
        self.model_bytes = self._create_gauge("model_bytes", "Estimated memory of the loaded versions.")
        self._in_flight = self._create_gauge("in_flight", "Requests queued or running.", "lane")
        self._buffered_bytes = self._create_gauge("buffered_bytes", "Bodies in memory and their decoded data.", "lane")

        model_labels = ("model", "version")
        self._predictions = self._create_counter("predictions", "Cases predicted.", *model_labels, "label")
        self._reviews = self._create_counter("reviews", "Cases marked for review.", *model_labels)
        self._cells = self._create_counter("cells", "Cells scored.", *model_labels)
        self._flags = self._create_counter("flags", "Quality flags raised.", *model_labels, "flag")
        self._shadows = self._create_counter("shadows", "Cases submitted to a challenger.", *model_labels, "outcome")
        self._lock = threading.Lock()
        self._drifts_by_model: OrderedDict[tuple[str, str], dict[tuple[str, str], float]] = OrderedDict()
        """(model, version) to (tube, marker) to drift, with the least recently used version first."""

        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        # Alerted series start at 0, because Prometheus computes no increase for a series that first appears at 1.
        for outcome in ALERTED_OUTCOMES:
            self.requests.labels(outcome)
        self.model_loads.labels("failed")

    def register_queue(self, queue: RequestQueue) -> None:
        """Export the job count and reserved bytes of `queue`, with its name as the `lane` label."""
        self._in_flight.labels(queue.name).set_function(lambda: queue.job_count)
        self._buffered_bytes.labels(queue.name).set_function(lambda: queue.reserved_bytes)

    def time_stage(self, stage: str) -> AbstractContextManager[object]:
        """Return a context manager that records the block's duration under `stage`."""
        return self.stage_seconds.labels(stage).time()

    def record_result(self, result: Result) -> None:
        """Update the counters and the marker drift of the version that produced `result`."""
        with self._lock:
            model_labels = self._track_version(result.model)
            self._predictions.labels(*model_labels, result.prediction.label).inc()
            self._reviews.labels(*model_labels).inc(result.review)
            self._cells.labels(*model_labels).inc(sum(sample.scored for sample in result.samples))
            for flag in result.flags:
                self._flags.labels(*model_labels, flag.code).inc()
            drifts = self._drifts_by_model[model_labels]
            for sample in result.samples:
                for marker, shift in sample.shifts.items():
                    if math.isfinite(shift):
                        marker_labels = (sample.tube or "", marker)
                        drift = drifts.get(marker_labels, 0.0)
                        drifts[marker_labels] = drift + (shift - drift) / DRIFT_WINDOW_SAMPLES

    def record_shadow_outcome(self, challenger: ModelIdentity, outcome: str) -> None:
        """Count one shadow prediction, whose `outcome` is `agreed`, `disagreed`, `failed` or `skipped`."""
        with self._lock:
            self._shadows.labels(*self._track_version(challenger), outcome).inc()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield each version's `MAX_DRIFT_MARKERS` largest absolute drifts."""
        family = GaugeMetricFamily(
            "cytoserve_marker_drift",
            "Moving average of a marker's shift in training standard deviations, for the largest shifts.",
            labels=["model", "version", "tube", "marker"],
        )
        with self._lock:
            for model_labels, drifts in self._drifts_by_model.items():
                largest_drifts = heapq.nlargest(MAX_DRIFT_MARKERS, drifts.items(), key=lambda item: abs(item[1]))
                for marker_labels, drift in largest_drifts:
                    family.add_metric([*model_labels, *marker_labels], drift)
        yield family

    def _track_version(self, identity: ModelIdentity) -> tuple[str, str]:
        """Mark a version as most recently used, evict the series of any excess version, and return the labels."""
        model_labels = (str(identity.name), str(identity.version))
        self._drifts_by_model.setdefault(model_labels, {})
        self._drifts_by_model.move_to_end(model_labels)
        if len(self._drifts_by_model) > MAX_TRACKED_VERSIONS:
            (evicted_name, evicted_version), _ = self._drifts_by_model.popitem(last=False)
            for counter in (self._predictions, self._reviews, self._cells, self._flags, self._shadows):
                counter.remove_by_labels({"model": evicted_name, "version": evicted_version})
        return model_labels

    def _create_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"cytoserve_{name}", description, labels, registry=self.registry)

    def _create_gauge(self, name: str, description: str, *labels: str) -> Gauge:
        return Gauge(f"cytoserve_{name}", description, labels, registry=self.registry)
