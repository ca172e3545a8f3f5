"""The index of a SQLite registry."""

import shutil
import subprocess
import sys

import pytest

import cytoserve
from cytoserve.errors import NotFoundError
from cytoserve.registry.client import Registry
from cytoserve.registry.index import RegistryIndex
from tests.support.commands import run_cli
from tests.support.serving.service_stack import register_versions


def test_predict_after_promotion_imports_neither_mlflow_nor_torch(cll):
    register_versions("cll", "indexed")
    assert run_cli("promote", "indexed/2").status == 0
    command = [sys.executable, "-X", "importtime", "-m", "cytoserve", "predict", "indexed", cll.with_name("S001.fcs")]
    process = subprocess.run(command, capture_output=True, text=True)
    assert "indexed/2" in process.stdout
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert imported_modules & {"onnxruntime", "mlflow", "torch", "pandas"} == {"onnxruntime"}


def test_change_through_mlflow_invalidates_index_immediately(cll):
    register_versions("cll", "moved")
    registry = Registry()
    mlflow_client = Registry().client
    for version_number in (2, 1, 2):
        mlflow_client.set_registered_model_alias("moved", "champion", str(version_number))
        assert registry.resolve_version("moved").version == version_number
        assert Registry().resolve_version("moved").version == version_number
    assert registry.resolve_version("moved@latest").version == 2
    mlflow_client.delete_model_version("moved", "2")
    for reference in ("moved", "moved/2") * 2:
        with pytest.raises(NotFoundError):
            registry.resolve_version(reference)


def test_restoring_database_from_backup_invalidates_index(cll, home, tmp_path):
    backup_path = shutil.copy(home / "mlflow.db", tmp_path / "backup")
    register_versions("cll", "later", 1)
    database_path = shutil.copy(home / "mlflow.db", tmp_path / "mlflow.db")
    index = RegistryIndex(database_path)
    index.write_entries(list)
    assert index.read_entries() == []
    shutil.copy(backup_path, database_path)
    assert index.read_entries() is None


@pytest.mark.parametrize("content", ["", "[]", '{"state": 1}'])
def test_corrupt_index_is_rebuilt(cll, home, content):
    (home / "mlflow.db.index.json").write_text(content)
    assert cytoserve.load("cll").identity.version == 1
    assert RegistryIndex(home / "mlflow.db").read_entries()
