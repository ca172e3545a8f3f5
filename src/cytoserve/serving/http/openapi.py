"""The parts of the OpenAPI document that FastAPI does not derive from the routes' signatures."""

from typing import Any

from cytoserve.engine.result import Detail, ModelIdentity, Prediction, QualityRecord, ResultRecord, SampleRecord
from cytoserve.postprocessing.burden.estimation import Burden
from cytoserve.postprocessing.quality.checks import Flag
from cytoserve.registry.client import VersionSummary
from cytoserve.reports.exports import FormatName
from cytoserve.serving.http.schemas import ErrorDetail, ErrorResponse, JsonSample, ModelListResponse

PUBLISHED_SCHEMA_NAMES: dict[Any, str] = {
    ResultRecord: "Answer",
    SampleRecord: "SampleAnswer",
    QualityRecord: "Quality",
    Burden: "Burden",
    Detail: "Detail",
    Flag: "Flag",
    ModelIdentity: "ModelIdentity",
    Prediction: "Prediction",
    ModelListResponse: "ModelList",
    VersionSummary: "Listing",
    ErrorResponse: "Failure",
    ErrorDetail: "Fault",
    FormatName: "FormatName",
}
"""The released component name of each type. Generated clients use these names, so they must not change."""

_FILE_SCHEMA = {"type": "string", "format": "binary"}
_FORM_PROPERTIES = {
    "files": {"type": "array", "items": _FILE_SCHEMA},
    "diagnostic": {
        "type": "array",
        "items": _FILE_SCHEMA,
        "description": "The patient's own samples from diagnosis, at most one for each tube. If the markers do not "
        "identify the tube, name the field `diagnostic:TUBE`.",
    },
}
API_KEY_SECURITY: dict[str, Any] = {"security": [{"key": []}]}
CASE_OPERATION: dict[str, Any] = {
    "requestBody": {
        "required": True,
        "content": {
            "application/octet-stream": {"schema": _FILE_SCHEMA},
            "multipart/form-data": {"schema": {"type": "object", "properties": _FORM_PROPERTIES}},
            "application/json": {"schema": JsonSample.model_json_schema()},
        },
    },
    **API_KEY_SECURITY,
}
"""The `openapi_extra` of a route that takes a case."""


def describe_errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Return a route's `responses` entries for the error `statuses`."""
    return {status: {"model": ErrorResponse} for status in statuses}


def describe_case_responses(*media_types: str) -> dict[int | str, dict[str, Any]]:
    """Return the `responses` of a route that takes a case and returns one of `media_types`."""
    content: dict[str, Any] = {media_type: {} for media_type in media_types}
    return {200: {"content": content}, **describe_errors(401, 404, 413, 422, 429, 503, 504)}


def finalize_openapi(document: dict[str, Any]) -> None:
    """Apply `PUBLISHED_SCHEMA_NAMES` to `document` in place, and add the security scheme."""
    components = document["components"]
    # The service always computes the digest, which is optional in the Python API.
    components["schemas"][SampleRecord.__name__]["properties"]["sha256"] = {"type": "string", "title": "Sha256"}

    published_names = {type_name: type_name for type_name in components["schemas"]}
    published_names |= {schema_type.__name__: name for schema_type, name in PUBLISHED_SCHEMA_NAMES.items()}
    _rename_references(document, published_names)
    components["schemas"] = {published_names[type_name]: schema for type_name, schema in components["schemas"].items()}
    for name, schema in components["schemas"].items():
        if "title" in schema:
            schema["title"] = name
    # This only describes the key. The middleware checks it, because a FastAPI dependency would run too late.
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}


def _rename_references(node: object, published_names: dict[str, str]) -> None:
    if isinstance(node, dict):
        if "$ref" in node:
            prefix, _, type_name = node["$ref"].rpartition("/")
            node["$ref"] = f"{prefix}/{published_names[type_name]}"
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            _rename_references(child, published_names)
