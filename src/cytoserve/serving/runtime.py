"""The long-lived components of a running service."""

from cytoserve.serving.audit import AuditLog
from cytoserve.serving.http.admission import AdmissionControl
from cytoserve.serving.http.authentication import Authenticator
from cytoserve.serving.metrics import Metrics
from cytoserve.serving.models.cache import ModelCache
from cytoserve.serving.models.shadow import ShadowScorer
from cytoserve.serving.settings import Settings


class Runtime:
    """The components that all requests use, available as `request.app.state.runtime`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.authenticator = Authenticator(settings)
        self.metrics = Metrics()
        self.audit_log = AuditLog(settings.audit_dir)
        self.admission = AdmissionControl(settings)
        self.model_cache = ModelCache(settings, self.metrics)
        self.shadow_scorer = ShadowScorer(self.audit_log, self.metrics, settings.deadline_seconds)
        self.metrics.register_queue(self.admission.small_queue)
        self.metrics.register_queue(self.admission.large_queue)
