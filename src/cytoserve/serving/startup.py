"""Validation of the configuration before a worker starts, without the slow import of the routes."""

from cytoserve.engine.backends.devices import choose_device
from cytoserve.parallel import get_thread_count
from cytoserve.serving.audit import AuditLog
from cytoserve.serving.http.authentication import Authenticator
from cytoserve.serving.settings import read_settings


def check_startup(host: str) -> None:
    """Check that a service can start on `host` with the current environment.

    Raises:
        CytoserveError: A setting, the device or the thread count is invalid, `host` is not loopback and no API key is
            set, or the audit log is not writable.
    """
    settings = read_settings()
    Authenticator(settings).check_listen_address(host)
    choose_device()
    get_thread_count()
    AuditLog(settings.audit_dir).check_writable()
