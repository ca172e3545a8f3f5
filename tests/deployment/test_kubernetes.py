"""The Kubernetes manifests, validated by a real API server and against the service's settings."""

import copy
import json
import os
import secrets
import subprocess

import pytest

from cytoserve.serving.launcher import LOOPBACK, find_free_port
from cytoserve.serving.settings import Settings
from tests.support.processes import ServerProcess, find_program, is_responding, run_program
from tests.support.serving.kubernetes import KUBERNETES_DIRECTORY, get_pod_spec, render_manifests

APPLY_ARGUMENTS = ["apply", "--server-side", "--validate=strict", "--warnings-as-errors"]
JOB_BY_OVERLAY = {"overlays/cpu": "training", "overlays/gpu": "overlays/gpu-training"}


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """The kubectl arguments that connect to a real API server, which has no nodes."""
    directory = tmp_path_factory.mktemp("cluster")
    token = secrets.token_hex(16)
    etcd_url = f"http://{LOOPBACK}:{find_free_port()}"
    api_port = find_free_port()
    api_url = f"https://{LOOPBACK}:{api_port}"
    (directory / "tokens").write_text(f"{token},test,test,system:masters\n")
    run_program(find_program("openssl"), "genrsa", "-out", directory / "key", 2048)
    etcd_command = [
        find_program("etcd"),
        f"--listen-client-urls={etcd_url}",
        f"--advertise-client-urls={etcd_url}",
        f"--listen-peer-urls=http://{LOOPBACK}:{find_free_port()}",
    ]
    api_command = [
        find_program("kube-apiserver"),
        f"--etcd-servers={etcd_url}",
        f"--bind-address={LOOPBACK}",
        f"--secure-port={api_port}",
        f"--advertise-address={LOOPBACK}",
        "--endpoint-reconciler-type=none",
        "--cert-dir=.",
        "--service-account-key-file=key",
        "--service-account-signing-key-file=key",
        "--service-account-issuer=test",
        "--token-auth-file=tokens",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]

    def is_api_ready():
        return is_responding(f"{api_url}/readyz", headers={"Authorization": f"Bearer {token}"})

    with (
        ServerProcess(etcd_command, directory / "etcd.log", lambda: True, cwd=directory),
        ServerProcess(api_command, directory / "api.log", is_api_ready, cwd=directory) as api_server,
    ):
        api_server.wait_until_ready()
        yield [
            find_program("kubectl"),
            f"--kubeconfig={os.devnull}",
            f"--cache-dir={directory / 'cache'}",
            f"--server={api_url}",
            f"--token={token}",
            f"--certificate-authority={directory / 'apiserver.crt'}",
        ]


@pytest.fixture
def cpu_documents():
    return list((render_manifests("overlays/cpu") | render_manifests("training")).values())


@pytest.mark.parametrize(("overlay", "job"), JOB_BY_OVERLAY.items())
def test_api_server_accepts_manifests_under_restricted_pod_security(kubectl, overlay, job):
    for kustomization in (overlay, job):
        run_program(*kubectl, *APPLY_ARGUMENTS, "-k", KUBERNETES_DIRECTORY / kustomization)
    for workload in ("deployment/cytoserve", "job/training"):
        pod = get_pod_spec(json.loads(run_program(*kubectl, "get", "-n", "cytoserve", workload, "-o", "json")))
        assert ("nvidia.com/gpu" in pod["containers"][0]["resources"]["limits"]) == ("gpu" in overlay)
    run_program(*kubectl, "delete", "-n", "cytoserve", "job/training", "--wait=false")


def test_api_server_rejects_pod_that_may_run_as_root(kubectl):
    run_program(*kubectl, *APPLY_ARGUMENTS, "-f", KUBERNETES_DIRECTORY / "base/namespace.yaml")
    deployment = copy.deepcopy(render_manifests("overlays/cpu")["Deployment", "cytoserve"])
    get_pod_spec(deployment)["securityContext"]["runAsNonRoot"] = False
    process = subprocess.run(
        [*kubectl, *APPLY_ARGUMENTS, "-f", "-"], input=json.dumps(deployment), capture_output=True, text=True
    )
    assert process.returncode != 0
    assert "runAsNonRoot" in process.stderr


def test_every_pod_has_size_limit_on_tmp(cpu_documents):
    pods = [get_pod_spec(document) for document in cpu_documents if "template" in document.get("spec", {})]
    assert len(pods) == 4
    for pod in pods:
        mounts = pod["containers"][0]["volumeMounts"]
        (volume_name,) = (mount["name"] for mount in mounts if mount["mountPath"] == "/tmp")
        assert next(volume for volume in pod["volumes"] if volume["name"] == volume_name)["emptyDir"]["sizeLimit"]


def test_every_selector_matches_a_pod(cpu_documents):
    """The API server does not validate selectors against pods."""
    specs = [(document["kind"], document.get("spec", {})) for document in cpu_documents]
    pod_labels = [spec["template"]["metadata"]["labels"] for _, spec in specs if "template" in spec]
    selectors = [spec["selector"] for kind, spec in specs if kind == "Service"]
    selectors += [spec["selector"]["matchLabels"] for kind, spec in specs if kind == "PodDisruptionBudget"]
    selectors += [spec["podSelector"].get("matchLabels", {}) for kind, spec in specs if kind == "NetworkPolicy"]
    assert len(selectors) == 10
    for selector in selectors:
        assert any(selector.items() <= labels.items() for labels in pod_labels), selector


@pytest.mark.parametrize("overlay", JOB_BY_OVERLAY)
def test_service_limits_fit_pod_grace_period_and_memory(overlay, monkeypatch):
    manifests = render_manifests(overlay)
    pod = get_pod_spec(manifests["Deployment", "cytoserve"])
    (container,) = pod["containers"]
    variables = manifests["ConfigMap", container["envFrom"][0]["configMapRef"]["name"]]["data"]
    setting_names = {name.removeprefix("CYTOSERVE_").lower() for name in variables if name.startswith("CYTOSERVE_")}
    assert setting_names <= {*Settings.model_fields, "device"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings = Settings()
    max_request_seconds = 2 * settings.upload_seconds + 2 * settings.deadline_seconds
    pre_stop_seconds = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pre_stop_seconds + max_request_seconds < pod["terminationGracePeriodSeconds"]
    memory_limit_mb = int(container["resources"]["limits"]["memory"].removesuffix("Gi")) << 10
    assert settings.max_buffered_mb + settings.max_models_mb <= memory_limit_mb / 2
