"""Loading, caching, refreshing and shadow scoring of served models."""

import hashlib
import json
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from prometheus_client import generate_latest

import cytoserve
from cytoserve.errors import CytoserveError, UnavailableError
from cytoserve.registry.client import Registry
from cytoserve.serving.metrics import Metrics
from cytoserve.serving.models import disk_cache, loader
from tests.support.processes import wait_until
from tests.support.serving.service_stack import register_versions, sum_metric


def set_alias_unchecked(name, version_number, alias="champion"):
    """Assign `alias` as the MLflow UI does, without loading the version first."""
    Registry().client.set_registered_model_alias(name, alias, str(version_number))


def get_artifact_directory(version):
    uri = Registry().client.get_model_version_download_uri(version.name, str(version.version))
    return Path(uri.removeprefix("file://"), "artifacts", "model")


def replace_file_and_checksum(directory, filename, content):
    """Replace a model's file and its checksum, so that only loading or the reference outputs can detect the change."""
    (directory / filename).write_bytes(content)
    checksums = json.loads((directory / "checksums.json").read_text())
    checksums[filename] = hashlib.sha256(content).hexdigest()
    (directory / "checksums.json").write_text(json.dumps(checksums))


def perturb_scaling(directory):
    card = json.loads((directory / "model.json").read_text())
    panel = card["tubes"][0]["panel"]
    panel["means"][0] += 0.1 * panel["deviations"][0]
    replace_file_and_checksum(directory, "model.json", json.dumps(card).encode())


def perturb_weights(directory):
    import onnx

    model = onnx.load(directory / "tube1.cells.onnx")
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * 0.9, tensor.name))
    replace_file_and_checksum(directory, "tube1.cells.onnx", model.SerializeToString())


CORRUPTIONS = {
    "truncated-file": lambda directory: (directory / "tube1.head.onnx").write_bytes(b"cut"),
    "invalid-graph": lambda directory: replace_file_and_checksum(directory, "tube1.cells.onnx", b"not a graph"),
    "perturbed-scaling": perturb_scaling,
    "perturbed-weights": perturb_weights,
    "deleted-directory": shutil.rmtree,
}


@pytest.fixture(scope="module")
def three_versions(cll):
    return register_versions("cll", "three", 3)


@pytest.mark.parametrize(("name", "corrupt_model"), CORRUPTIONS.items(), ids=CORRUPTIONS)
def test_corrupt_version_never_replaces_working_version(start_server, name, corrupt_model):
    _, second_version = register_versions("cll", name)
    corrupt_model(get_artifact_directory(second_version))
    with pytest.raises(CytoserveError):
        Registry().set_alias(second_version)
    server = start_server()
    assert server.get_served_version(name) == 1

    set_alias_unchecked(name, 2)
    server.runtime.model_cache.refresh_models()
    assert server.get_served_version(name) == 1
    assert server.get_metric("stale_references") == 1
    assert server.post_prediction(f"{name}/2").status_code == 503
    # A load error is cached, except `registry_unavailable`, which missing artifacts cause.
    assert server.get_metric("model_loads_total", outcome="failed") == (2 if name == "deleted-directory" else 1)
    assert start_server().get_served_version(name) == 1

    set_alias_unchecked(name, 1)
    server.runtime.model_cache.refresh_models()
    assert server.get_metric("stale_references") == 0


def test_least_recently_used_version_is_evicted_at_max_models(start_server, three_versions):
    server = start_server(max_models=2)
    version_numbers = [1, 2, 1, 3, 1, 2]
    assert [server.get_served_version(f"three/{number}") for number in version_numbers] == version_numbers
    assert server.get_metric("models_loaded") == 2
    assert [server.get_metric("model_loads_total", outcome=origin) for origin in ("registry", "cache")] == [3, 1]


def test_model_memory_is_limited(start_server, three_versions, monkeypatch):
    stored_bytes = sum(path.stat().st_size for path in get_artifact_directory(three_versions[0]).iterdir())
    monkeypatch.setattr(loader, "MEMORY_PER_STORED_BYTE", (1 << 20) / stored_bytes * 2 / 3)
    server = start_server(max_models_mb=1)
    assert [server.get_served_version(f"three/{number}") for number in (1, 2)] == [1, 2]
    assert server.get_metric("models_loaded") == 1
    monkeypatch.setattr(loader, "MEMORY_PER_STORED_BYTE", 1 << 20)
    assert server.post_prediction("three/3").json()["error"]["code"] == "model_too_large"


def test_deleted_alias_returns_404(start_server, three_versions):
    set_alias_unchecked("three", 2, "trial")
    server = start_server()
    assert server.get_served_version("three@trial") == 2
    Registry().client.delete_registered_model_alias("three", "trial")
    server.runtime.model_cache.refresh_models()
    assert server.post_prediction("three@trial").status_code == 404
    assert server.runtime.model_cache.loader.disk_cache.list_references() == []


def test_unresponsive_registry_blocks_neither_requests_nor_restart(start_server, monkeypatch):
    assert start_server().get_served_version("cll") == 1
    release_event = threading.Event()
    monkeypatch.setattr(loader, "REGISTRY_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(Registry, Registry.resolve_version.__name__, lambda *_: release_event.wait(60))
    try:
        restarted_server = start_server()
        restarted_server.runtime.model_cache.refresh_models()
        assert restarted_server.get_served_version("cll") == 1
        assert restarted_server.get_metric("registry_up") == 0
    finally:
        release_event.set()


def test_corrupt_disk_cache_is_never_served(start_server, tmp_path, monkeypatch):
    expected = start_server().post_prediction().json()
    (cached_directory,) = tmp_path.glob("cache/*/*.model")
    perturb_weights(cached_directory)
    assert start_server().post_prediction().json() == expected

    def raise_unavailable(*_):
        raise UnavailableError("registry_unavailable", "down")

    monkeypatch.setattr(Registry, Registry.resolve_version.__name__, raise_unavailable)
    assert start_server().post_prediction().json() == expected
    perturb_weights(cached_directory)
    assert start_server().post_prediction().status_code == 503


def test_disk_cache_preserves_only_referenced_versions(start_server, three_versions, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "GRACE_PERIOD_SECONDS", -1)
    server = start_server()
    for version_number in (1, 2, 3):
        set_alias_unchecked("three", version_number, "rolling")
        server.runtime.model_cache.refresh_models()
        assert server.get_served_version("three@rolling") == version_number
    assert len(list(tmp_path.glob("cache/*/*.model"))) == server.get_metric("models_loaded") == 1
    assert list(map(str, server.runtime.model_cache.loader.disk_cache.list_references())) == ["three@rolling"]


def test_unwritable_disk_cache_does_not_prevent_serving(start_server, three_versions):
    assert start_server(cache_dir=Path(__file__, "not a directory")).get_served_version("three") == 1


def test_challenger_is_scored_without_changing_response(start_server, two_tubes, fcs_content):
    register_versions("cll", "shadowed")
    set_alias_unchecked("shadowed", 2, "challenger")
    server = start_server()
    expected = server.post_prediction("shadowed").json()
    server.runtime.model_cache.refresh_models()
    response = server.post_prediction("shadowed")
    assert response.json() == expected
    wait_until(lambda: server.get_metric("shadows_total", version="2", outcome="agreed") == 1, "the shadow result")
    shadow_record = server.read_audit_records()[-1]
    assert shadow_record["request_id"] == response.headers["x-request-id"]
    assert shadow_record["model"]["version"] == 2
    challenger_result = cytoserve.load("shadowed/2").predict(fcs_content)
    assert shadow_record["result"]["probabilities"] == challenger_result.prediction.probabilities
    assert server.get_metric("predictions_total", version="2") == 0

    (incompatible_version,) = register_versions("tubes", "shadowed", 1)
    set_alias_unchecked("shadowed", incompatible_version.version, "challenger")
    server.runtime.model_cache.refresh_models()
    assert server.post_prediction("shadowed").json() == expected
    wait_until(lambda: server.get_metric("shadows_total", version="3", outcome="failed") == 1, "the shadow failure")


def test_metric_series_are_bounded_and_report_largest_drifts(fcs_content):
    result = cytoserve.load("cll").predict(fcs_content)
    metrics = Metrics()
    sample = replace(result.samples[0], shifts={f"gene{index}": -index / 100 for index in range(201)})
    for version_number in [*range(100), *[99] * 500]:
        metrics.record_result(replace(result, model=replace(result.model, version=version_number), samples=[sample]))
    exposition = generate_latest(metrics.registry).decode()
    assert exposition.count("\ncytoserve_cells_total{") == 32
    assert exposition.count("\ncytoserve_marker_drift{") == 32 * 8
    drift = sum_metric(exposition, "cytoserve_marker_drift", version="99", marker="gene200")
    assert drift == pytest.approx(-2, abs=0.01)
