"""The BentoML service. Its routes are a mounted app, because `@bentoml.api` fetches URLs that a request contains."""

import gc
import logging
import os
import sys

import bentoml
import click
from starlette.applications import Starlette

from cytoserve.errors import CytoserveError
from cytoserve.serving.launcher import LOOPBACK
from cytoserve.serving.startup import check_startup

DEFAULT_HOST = "0.0.0.0" if "BENTOML_CONTAINERIZED" in os.environ else LOOPBACK

logging.getLogger("cytoserve").setLevel(logging.INFO)
logging.getLogger("urllib3").setLevel(logging.ERROR)  # It warns on every poll of an unavailable registry.


class _ServiceWithoutMiddleware(bentoml.Service):  # type: ignore[misc]
    def to_asgi(self, is_main: bool = True) -> Starlette:
        """Return the ASGI app without BentoML's middleware, whose functions the mounted app implements.

        BentoML's timeout responds without an audit record, and holds each request's timer until it expires. Its access
        log and traces contain query strings, and therefore case ids.
        """
        gc.disable()
        from cytoserve.serving.app import create_app  # Only a worker needs the routes, which are slow to import.

        self.mount_asgi_app(create_app())
        app: Starlette = super().to_asgi(is_main)
        app.user_middleware.clear()
        gc.freeze()  # Otherwise a full collection would delay a request while it scans every library's objects.
        gc.enable()
        return app


# BentoML's metrics are labelled by raw path, so their cardinality is unbounded.
@bentoml.service(
    name="cytoserve", service_class=_ServiceWithoutMiddleware, http={"host": DEFAULT_HOST}, metrics={"enabled": False}
)
class Cytoserve:
    @bentoml.on_deployment  # type: ignore[untyped-decorator]
    def check_configuration() -> None:
        """Exit the supervisor before it listens if the configuration is invalid. A failing worker restarts forever."""
        from bentoml._internal.configuration.containers import BentoMLContainer

        click_context = click.get_current_context(silent=True)
        try:
            check_startup((click_context and click_context.params.get("host")) or BentoMLContainer.http.host.get())
        except CytoserveError as error:
            sys.exit(f"Error: {error}")
