"""The routes for programs: prediction, the model list, metrics and the API documentation."""

from http import HTTPMethod
from typing import Annotated

import prometheus_client
from fastapi import FastAPI, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import JSONResponse

from cytoserve.engine.result import ResultRecord
from cytoserve.errors import InputError
from cytoserve.serving.http.openapi import API_KEY_SECURITY, CASE_OPERATION, describe_case_responses, describe_errors
from cytoserve.serving.http.pipeline import PredictedCase, admit_request, handle_case_request
from cytoserve.serving.http.responses import ARROW_STREAM, build_arrow_response, build_json_response
from cytoserve.serving.http.schemas import ModelListResponse, PredictQuery
from cytoserve.serving.runtime import Runtime


def add_core_routes(app: FastAPI) -> None:
    """Add this module's routes to `app`. FastAPI derives the released operationId from each route's `name`."""
    app.add_api_route(
        "/v1/predict",
        predict_case,
        methods=["POST"],
        name="predict",
        response_model=ResultRecord,
        responses=describe_case_responses(ARROW_STREAM),
        openapi_extra=CASE_OPERATION,
    )
    app.add_api_route(
        "/v1/models",
        list_models,
        name="models",
        responses=describe_errors(401, 429, 503),
        openapi_extra=API_KEY_SECURITY,
    )
    app.add_api_route("/metrics", export_metrics, include_in_schema=False)
    app.add_api_route("/docs", render_swagger_page, include_in_schema=False)


def add_fallback_route(app: FastAPI) -> None:
    """Add the route that matches every other path under /v1/. It must be added last.

    Without it, BentoML would respond with no authentication or audit record, and a trailing slash would get a redirect,
    which curl reports as success.
    """
    app.add_api_route("/v1/{rest:path}", reject_unknown_route, methods=list(HTTPMethod), include_in_schema=False)


async def predict_case(request: Request, query: Annotated[PredictQuery, Query()]) -> Response:
    """Predict one case: a file as the raw body, several files as multipart, or a small array as JSON."""
    accepts_arrow = ARROW_STREAM in request.headers.get("accept", "")

    def build_response(predicted: PredictedCase) -> Response:
        if accepts_arrow:
            return build_arrow_response(predicted.result)
        return build_json_response(predicted.result, include_cells=query.cells or query.variance)

    return await handle_case_request(request, query, build_response, variance=query.variance)


async def list_models(request: Request) -> ModelListResponse:
    """List every registered version."""
    runtime: Runtime = request.app.state.runtime
    admit_request(request)
    return ModelListResponse(models=await run_in_threadpool(runtime.model_cache.loader.registry.list_versions))


async def export_metrics(request: Request) -> Response:
    """Return the metrics in the Prometheus text format."""
    runtime: Runtime = request.app.state.runtime
    content = prometheus_client.generate_latest(runtime.metrics.registry)
    return Response(content, media_type=prometheus_client.CONTENT_TYPE_LATEST)


def render_swagger_page() -> Response:
    """Return Swagger UI with BentoML's local assets. FastAPI's default page loads scripts from a CDN."""
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="cytoserve",
        swagger_js_url="static_content/swagger-ui-bundle.js",
        swagger_css_url="static_content/swagger-ui.css",
        swagger_favicon_url="data:,",
        swagger_ui_parameters={"validatorUrl": None},
    )


async def reject_unknown_route(request: Request) -> Response:
    """Return 405 for a known path with another method, and 404 otherwise. The message lists the valid routes."""
    methods_by_path = {path: ", ".join(methods).upper() for path, methods in request.app.openapi()["paths"].items()}
    valid_routes = ", ".join(f"{methods} {path}" for path, methods in methods_by_path.items())
    content = InputError("bad_request", f"Unknown route. Use one of {valid_routes}.").to_dict()
    if allowed_methods := methods_by_path.get(request.scope["path"]):
        return JSONResponse(content, 405, {"Allow": allowed_methods})
    return JSONResponse(content, 404)
