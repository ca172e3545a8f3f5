"""The OpenAPI document: its released names, and the service's conformance to it."""

import subprocess
import sys

from cytoserve.serving.app import create_app

RELEASED_OPERATION_IDS = {
    "predict_v1_predict_post",
    "models_v1_models_get",
    "report_v1_report_post",
    "export_sample_v1_export_post",
}
RELEASED_SCHEMA_NAMES = {
    "Answer",
    "Burden",
    "Detail",
    "Failure",
    "Fault",
    "Flag",
    "FormatName",
    "Listing",
    "ModelIdentity",
    "ModelList",
    "Prediction",
    "Quality",
    "SampleAnswer",
}


def test_document_preserves_released_operation_ids_and_schema_names():
    document = create_app().openapi()
    operation_ids = {operation["operationId"] for path in document["paths"].values() for operation in path.values()}
    schemas = document["components"]["schemas"]
    assert operation_ids >= RELEASED_OPERATION_IDS
    assert schemas.keys() >= RELEASED_SCHEMA_NAMES
    assert schemas["Answer"]["properties"]["quality"] == {"$ref": "#/components/schemas/Quality"}
    assert schemas["SampleAnswer"]["properties"]["sha256"]["type"] == "string"


def test_schemathesis_finds_no_server_error_or_undocumented_response(service, cll, tmp_path):
    # Without a dictionary, schemathesis would never generate a valid model name, and no body would be parsed.
    (tmp_path / "schemathesis.toml").write_text(
        '[dictionaries.models]\nvalues = ["cll"]\n'
        '[parameters]\n"query.model" = {dictionary = "models", probability = 0.8}\n'
    )
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{service.base_url}/openapi.json", "--checks", checks]
    process = subprocess.run(
        [*command, "--seed", "1", "--max-examples", "40"], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert 'outcome="empty_sample"' in service.get("/metrics").text
