"""The stored schema of the model card."""

import dataclasses
import json
import zipfile
from pathlib import Path

import pytest

from cytoserve.data.sample import Spillover
from cytoserve.errors import CytoserveError
from cytoserve.models.attribution import AttentionAttribution
from cytoserve.registry.schema import FORMAT_VERSION, STORED_KEYS, decode_card, encode_card
from tests.support.results import flatten_json


def read_version_1_card(name):
    with zipfile.ZipFile(Path(__file__).with_name("format-1") / f"{name}.zip") as archive:
        return json.loads(archive.read("model/model.json"))


def decode_stored_card(stored_card):
    return decode_card(json.dumps(stored_card).encode())


@pytest.mark.parametrize("stored_class", STORED_KEYS, ids=lambda stored_class: stored_class.__name__)
def test_every_field_has_exactly_one_stored_key(stored_class):
    assert sorted(STORED_KEYS[stored_class].values()) == sorted(
        field.name for field in dataclasses.fields(stored_class)
    )


@pytest.mark.parametrize(("name", "expected"), [("mil-ha", AttentionAttribution()), ("auto", None)])
def test_migration_from_version_1_declares_attribution(name, expected):
    assert decode_stored_card(read_version_1_card(name)).tubes[0].attribution == expected


def test_version_1_keys_that_no_archive_has_survive_round_trip():
    stored_card = read_version_1_card("csnn-mrd")
    panel = stored_card["tubes"][0]["panel"]
    panel["compensation"] = {
        "rule": "required",
        "matrix": {"detectors": ["A", "B"], "matrix": [[1.0, 0.1], [0.2, 1.0]]},
    }
    panel["cleanup"] = {
        "channels": [{"name": "Time", "detector": "Time", "aliases": []}],
        "time": 13,
        "ceilings": [262143.0, None],
        "doublets": {"area": 0, "height": 1, "largest_ratio": 1.4},
        "gates": [[2, {"marker": "CD45", "above": 500.0, "below": None}]],
    }
    card = decode_stored_card(stored_card)
    assert card.tubes[0].panel.compensation.matrix == Spillover(["A", "B"], [[1, 0.1], [0.2, 1]])
    assert flatten_json(json.loads(encode_card(card))["tubes"][0]["panel"]).items() >= flatten_json(panel).items()


@pytest.mark.parametrize("modify_panel", [lambda panel: panel.pop("cleanup"), lambda panel: panel.update(offsets=[])])
def test_missing_or_unknown_key_is_rejected_instead_of_defaulted(modify_panel):
    stored_card = read_version_1_card("csnn-mrd")
    modify_panel(stored_card["tubes"][0]["panel"])
    with pytest.raises(ValueError, match="missing or unknown keys"):
        decode_stored_card(stored_card)


def test_later_format_version_is_rejected():
    with pytest.raises(CytoserveError) as raised:
        decode_stored_card(read_version_1_card("auto") | {"format_version": FORMAT_VERSION + 1})
    assert raised.value.code == "newer_model"
