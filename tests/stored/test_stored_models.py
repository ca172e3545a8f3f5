"""Models stored by a release load without loss, and reproduce their stored results. The archives never change."""

import json
import shutil
import zipfile

import pytest
import safetensors.numpy

from cytoserve.registry.schema import FORMAT_VERSION, VERSION_KEY
from cytoserve.registry.serialization import CARD_FILE, load_model, save_model
from tests.stored.generate import (
    ARCHIVE_ROOT,
    ARCHIVED_VARIANTS,
    CURRENT_FORMAT_DIRECTORY,
    RESULT_FILE,
    predict_archived_case,
)
from tests.support.results import assert_json_close, flatten_json


@pytest.fixture(params=sorted(ARCHIVE_ROOT.glob("*/*.zip")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def archive_directory(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path)
    return tmp_path


def assert_contains_values(actual, expected, tolerance):
    """Assert that `actual` has every leaf of `expected`. A later release may add fields, and may reword a message."""
    expected_leaves = {path: value for path, value in flatten_json(expected).items() if "/message" not in path}
    actual_leaves = flatten_json(actual)
    assert_json_close({path: actual_leaves[path] for path in expected_leaves}, expected_leaves, tolerance)


def check_version_1_limits(actual, expected):
    """Check, and remove from `expected`, the fields of a burden whose definition changed in format version 2."""
    for result, stored_result in zip([actual, *actual["samples"]], [expected, *expected["samples"]], strict=True):
        burden, stored_burden = result["burden"], stored_result["burden"]
        if stored_burden and stored_burden["lod"] is not None:
            low, high = stored_burden.pop("interval")
            assert burden["interval"][0] <= low < high <= burden["interval"][1]
            assert burden["lod"] > burden["lob"] == pytest.approx(stored_burden.pop("lod"), rel=0.03)


def list_key_paths(value, path=""):
    """Yield the path of every key in a JSON value, without list indices, such as `/tubes/panel/markers/name`."""
    if isinstance(value, list):
        for item in value:
            yield from list_key_paths(item, path)
    elif isinstance(value, dict):
        for key, child in value.items():
            yield f"{path}/{key}"
            yield from list_key_paths(child, f"{path}/{key}")


def read_card_keys(archive_path):
    with zipfile.ZipFile(archive_path) as archive:
        return set(list_key_paths(json.loads(archive.read(f"model/{CARD_FILE}"))))


def read_tensor_keys(archive_path):
    """Return a (file name, key) pair for every tensor in the archive."""
    with zipfile.ZipFile(archive_path) as archive:
        file_names = [name for name in archive.namelist() if name.endswith(".safetensors")]
        return {(name, key) for name in file_names for key in safetensors.numpy.load(archive.read(name))}


def test_current_format_has_archive_of_each_variant():
    assert {path.stem for path in CURRENT_FORMAT_DIRECTORY.iterdir()} == set(ARCHIVED_VARIANTS)


@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
def test_stored_model_reproduces_stored_result(archive_directory, device):
    expected = json.loads((archive_directory / RESULT_FILE).read_text())
    actual = predict_archived_case(archive_directory, device)
    if json.loads((archive_directory / "model" / CARD_FILE).read_text())[VERSION_KEY] == 1:
        check_version_1_limits(actual, expected)
    assert_contains_values(actual, expected, 1e-3)


def test_saving_loaded_model_preserves_card_values_in_current_format(archive_directory):
    save_model(load_model(archive_directory / "model"), archive_directory / "saved")
    stored_card = json.loads((archive_directory / "model" / CARD_FILE).read_text())
    saved_card = json.loads((archive_directory / "saved" / CARD_FILE).read_text())
    assert_contains_values(saved_card, stored_card | {VERSION_KEY: FORMAT_VERSION}, 0)


@pytest.mark.parametrize("read_keys", [read_card_keys, read_tensor_keys])
@pytest.mark.parametrize("archive_path", sorted(ARCHIVE_ROOT.glob("format-1/*.zip")), ids=lambda path: path.stem)
def test_current_format_has_every_key_of_format_1(archive_path, read_keys):
    released_keys = read_keys(archive_path)
    assert released_keys
    assert sorted(released_keys - read_keys(CURRENT_FORMAT_DIRECTORY / archive_path.name)) == []
