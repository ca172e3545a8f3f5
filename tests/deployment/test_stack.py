"""The manifests' containers, run against PostgreSQL and an S3 server. Only addresses and ports are changed."""

import json
import secrets
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import boto3
import botocore.config
import botocore.exceptions
import httpx
import pytest

from cytoserve.serving.launcher import LOOPBACK, find_free_port
from tests.support import cohorts
from tests.support.processes import ServerProcess, find_program, is_responding, run_program
from tests.support.serving.kubernetes import BentoImage, build_sandbox_command, get_pod_spec, render_manifests
from tests.support.serving.patient_names import PATIENT_NAME, contains_patient_name, write_identifiable_cohort
from tests.support.serving.service_stack import read_audit_records

API_KEY = secrets.token_hex(16)
POSTGRES_PASSWORD = secrets.token_hex(8)
POSTGRES_UID = 65534  # PostgreSQL does not run as root.
S3_BUCKET = "models"
S3_CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": secrets.token_hex(8)}
BENTOFILE_BY_IMAGE = {"cytoserve": "bentofile.yaml", "cytoserve-cuda": "bentofile.cuda.yaml"}


@dataclass
class Deployment:
    """The running containers, their clients, and the cohort that the training Job used."""

    directory: Path
    ports: dict[str, int]
    images: dict[str, BentoImage]
    s3_client: Any
    mlflow_server: ServerProcess
    service: ServerProcess
    client: httpx.Client
    sample_paths: list[Path]

    def post_sample(self, sample_index, route="predict", **query):
        path = self.sample_paths[sample_index]
        params = {"model": "mine", "case": PATIENT_NAME, **query}
        return self.client.post(f"/v1/{route}", params=params, files={"file": (path.name, path.read_bytes())})


def create_postgres_server(directory, port):
    """Initialize a cluster with the database `mlflow`, and return its unstarted server."""
    password_path = directory / "password"
    password_path.write_text(POSTGRES_PASSWORD)
    data_directory = directory / "postgres"
    sandbox = [*build_sandbox_command(POSTGRES_UID), "--dev-bind", "/", "/"]
    initdb_options = ["-U", "mlflow", "--pwfile", password_path, "-A", "scram-sha-256", "--no-sync"]
    run_program(*sandbox, find_program("initdb"), "-D", data_directory, *initdb_options)
    postgres = [*sandbox, find_program("postgres")]
    run_program(*postgres, "--single", "-D", data_directory, "postgres", input="CREATE DATABASE mlflow")
    probe_command = [find_program("pg_isready"), "-q", "-h", LOOPBACK, "-p", str(port)]
    return ServerProcess(
        [*postgres, "-D", data_directory, "-h", LOOPBACK, "-p", port, "-k", "", "-F"],
        directory / "postgres.log",
        lambda: subprocess.run(probe_command).returncode == 0,
    )


def create_s3_server(directory, port):
    """Return an unstarted SeaweedFS server, whose readiness check creates the bucket, and an S3 client for it."""
    access_key, secret_key = S3_CREDENTIALS.values()
    credentials = [{"accessKey": access_key, "secretKey": secret_key}]
    identity = {"name": "mlflow", "credentials": credentials, "actions": ["Admin"]}
    data_directory = directory / "s3"
    data_directory.mkdir()
    (data_directory / "keys.json").write_text(json.dumps({"identities": [identity]}))
    command = [
        find_program("weed"),
        "server",
        "-dir=.",
        f"-ip={LOOPBACK}",
        f"-ip.bind={LOOPBACK}",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=64",
        "-master.electionTimeout=1s",
        "-volume.max=32",
        "-volume.minFreeSpace=0",
        "-filer.localSocket=filer.sock",
        "-s3",
        "-s3.config=keys.json",
        f"-s3.port={port}",
        f"-s3.port.grpc={find_free_port()}",
        "-s3.port.iceberg=0",
        "-s3.localSocket=s3.sock",
    ]
    for component in ("master", "volume", "filer"):
        command += [f"-{component}.port={find_free_port()}", f"-{component}.port.grpc={find_free_port()}"]
    client = boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://{LOOPBACK}:{port}",
        aws_access_key_id=access_key,
        aws_secret_access_key=secret_key,
        config=botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}),
    )

    def try_create_bucket():
        with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return client.create_bucket(Bucket=S3_BUCKET)

    return ServerProcess(command, directory / "s3.log", try_create_bucket, cwd=data_directory), client


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """MLflow, the training Job and the service, each run from the bento that its manifest names."""
    directory = tmp_path_factory.mktemp("stack")
    manifests = render_manifests("overlays/cpu") | render_manifests("training")
    ports = {name: find_free_port() for name in ("postgres", "s3", "mlflow", "cytoserve")}
    s3_settings = {
        "MLFLOW_S3_ENDPOINT_URL": f"http://{LOOPBACK}:{ports['s3']}",
        "MLFLOW_ARTIFACTS_DESTINATION": f"s3://{S3_BUCKET}",
    }
    cluster_secrets = {"postgres": {"password": POSTGRES_PASSWORD}, "mlflow-s3": S3_CREDENTIALS | s3_settings}
    local_addresses = {
        f"{name}:{manifests['Service', name]['spec']['ports'][0]['port']}": f"{LOOPBACK}:{ports[name]}"
        for name in ("postgres", "mlflow")
    }

    def create_container(kind, name, *extra_arguments):
        pod = get_pod_spec(manifests[kind, name])
        image = images[pod["containers"][0]["image"].partition(":")[0]]
        environment = image.build_environment(pod, manifests, cluster_secrets) | {"AWS_EC2_METADATA_DISABLED": "true"}
        for cluster_address, local_address in local_addresses.items():
            environment = {key: value.replace(cluster_address, local_address) for key, value in environment.items()}
        if name in ports:
            extra_arguments = ("--host", LOOPBACK, "--port", ports[name])
        probe_path = pod["containers"][0].get("readinessProbe", {}).get("httpGet", {}).get("path")
        return ServerProcess(
            image.build_command(pod, directory / name, extra_arguments),
            directory / f"{name}.log",
            lambda: is_responding(f"http://{LOOPBACK}:{ports[name]}{probe_path}"),
            env=environment,
        )

    def build_image(name):
        return BentoImage(BENTOFILE_BY_IMAGE[name], directory / f"{name}-image")

    with ExitStack() as servers, pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as executor:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        s3_server, s3_client = create_s3_server(directory, ports["s3"])
        postgres_server = servers.enter_context(create_postgres_server(directory, ports["postgres"]))
        servers.enter_context(s3_server)
        images = dict(zip(BENTOFILE_BY_IMAGE, executor.map(build_image, BENTOFILE_BY_IMAGE), strict=True))
        postgres_server.wait_until_ready()
        mlflow_server = servers.enter_context(create_container("Deployment", "mlflow"))

        service = create_container("Deployment", "cytoserve")
        (directory / "cytoserve/keys/keys").write_text(f"lims:{API_KEY}\n")
        servers.enter_context(service)

        job = create_container("Job", "training", "--folds", 2, *cohorts.FAST_CSNN_OPTIONS)
        sample_paths = write_identifiable_cohort(directory / "training/cohort")
        s3_server.wait_until_ready()
        mlflow_server.wait_until_ready()
        assert servers.enter_context(job).process.wait(300) == 0, job.log_path.read_text()
        service.wait_until_ready()
        client = httpx.Client(
            base_url=f"http://{LOOPBACK}:{ports['cytoserve']}",
            headers={"Authorization": f"Bearer {API_KEY}"},
            timeout=60,
            trust_env=False,
        )
        yield Deployment(
            directory=directory,
            ports=ports,
            images=images,
            s3_client=s3_client,
            mlflow_server=mlflow_server,
            service=service,
            client=servers.enter_context(client),
            sample_paths=sample_paths,
        )


def test_service_serves_model_registered_by_training_job(deployment):
    healthy_result, diseased_result = (deployment.post_sample(index).raise_for_status().json() for index in (0, 1))
    assert healthy_result["model"]["version"] == diseased_result["model"]["version"] == 1
    assert (
        healthy_result["prediction"]["probabilities"]["disease"]
        < diseased_result["prediction"]["probabilities"]["disease"]
    )
    records = read_audit_records(deployment.directory / "cytoserve/audit")
    assert [record["caller"] for record in records] == ["lims", "lims"]
    assert deployment.client.get("/v1/models", headers={"Authorization": ""}).status_code == 401


def test_bento_includes_report_and_export_dependencies(deployment):
    assert "Review a case" in deployment.client.get("/").text
    assert 'id="call"' in deployment.post_sample(1, "report").text
    assert deployment.post_sample(1, "export", format="fcs").content.startswith(b"FCS3.1")
    assert deployment.post_sample(1, "export", format="h5ad").content.startswith(b"\x89HDF")


def test_only_cuda_bento_includes_torch(deployment):
    assert {name for name, image in deployment.images.items() if "torch" in image.packages} == {"cytoserve-cuda"}


def test_mlflow_proxies_artifacts_so_clients_need_no_s3_access(deployment):
    deployment.post_sample(0).raise_for_status()
    log = deployment.mlflow_server.log_path.read_text()
    assert "GET /api/2.0/mlflow-artifacts/artifacts/" in log
    assert "presigned" not in log


def test_patient_name_is_absent_from_stores_logs_metrics_and_temporary_files(deployment):
    assert PATIENT_NAME in deployment.post_sample(0).text
    database_url = f"postgresql://mlflow:{POSTGRES_PASSWORD}@{LOOPBACK}:{deployment.ports['postgres']}/mlflow"
    contents = {
        "database": run_program(find_program("pg_dump"), database_url).encode(),
        "metrics": deployment.client.get("/metrics").content,
    }
    for s3_object in deployment.s3_client.list_objects_v2(Bucket=S3_BUCKET)["Contents"]:
        key = s3_object["Key"]
        contents[key] = deployment.s3_client.get_object(Bucket=S3_BUCKET, Key=key)["Body"].read()
    for pattern in ("*.log", "cytoserve/**/*", "*/tmp/**/*"):
        for path in deployment.directory.glob(pattern):
            contents[str(path)] = path.read_bytes() if path.is_file() else b""
    assert b"csnn-class" in contents["database"]
    assert {"onnx", "png", "jsonl", "log"} <= {location.rpartition(".")[2] for location in contents}
    assert [
        location for location, content in contents.items() if contains_patient_name(location.encode() + content)
    ] == []


def test_container_without_api_key_exits_at_startup(deployment):
    image = deployment.images["cytoserve"]
    pod = get_pod_spec(render_manifests("overlays/cpu")["Deployment", "cytoserve"])
    pod = pod | {"containers": [pod["containers"][0] | {"args": []}]}
    bwrap, *arguments = map(str, image.build_command(pod, deployment.directory / "bare", []))
    environment = image.environment | {"BENTOML_HOME": "/tmp"}
    # In an empty network namespace, the service would be unreachable even if it started.
    process = subprocess.run([bwrap, "--unshare-net", *arguments], env=environment, capture_output=True, timeout=120)
    assert b"0.0.0.0 needs an API key" in process.stderr
    assert process.returncode == 1


def test_new_pod_starts_from_shared_cache_while_mlflow_is_down(deployment):
    expected = deployment.post_sample(1).raise_for_status().json()
    deployment.mlflow_server.kill()
    deployment.service.kill()
    deployment.service.ensure_running()
    assert deployment.post_sample(1).json() == expected
