"""The FastAPI application: its lifespan, middleware and routes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError

from cytoserve.serving.http.middleware import AuthAuditMiddleware
from cytoserve.serving.http.openapi import finalize_openapi
from cytoserve.serving.http.review_routes import add_review_routes
from cytoserve.serving.http.routes import add_core_routes, add_fallback_route
from cytoserve.serving.runtime import Runtime
from cytoserve.serving.settings import read_settings

TELEMETRY_DISABLED: Any = dict.fromkeys(["tracing", "metrics", "logs", "auto_configure"], False)
"""If OTEL_ variables are set, FastAPI would otherwise export query strings and exception messages."""


@asynccontextmanager
async def _manage_runtime(app: FastAPI) -> AsyncIterator[None]:
    runtime = app.state.runtime = Runtime(read_settings())
    await run_in_threadpool(runtime.model_cache.restore_models)
    runtime.model_cache.start_refresh_thread()
    yield
    runtime.model_cache.stop_refresh_thread()
    runtime.shadow_scorer.shutdown()


def create_app() -> FastAPI:
    """Create the application. Its `Runtime` is built at startup and stored as `app.state.runtime`.

    Every route under /v1/ is authenticated and audited, and its exceptions are converted to error responses.
    """
    app = FastAPI(
        title="cytoserve",
        version="1",
        docs_url=None,
        redoc_url=None,
        lifespan=_manage_runtime,
        telemetry=TELEMETRY_DISABLED,
    )
    app.add_middleware(AuthAuditMiddleware)
    del app.exception_handlers[RequestValidationError]  # The middleware converts it, like any other exception.
    add_core_routes(app)
    add_review_routes(app)
    add_fallback_route(app)
    finalize_openapi(app.openapi())
    return app
