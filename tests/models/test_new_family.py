"""Runs the example family of docs/adding-a-family.md, as written there, through the conformance suite."""

import pytest

import cytoserve.models
from cytoserve.models.variants import VARIANTS, Variant
from tests.models.test_conformance import *  # noqa: F403
from tests.support import cohorts, manual
from tests.support.commands import run_cli

PAGE_PATH = "docs/adding-a-family.md"


@pytest.fixture(scope="module")
def variant(tmp_path_factory):
    family_source, variant_expression = manual.extract_code_blocks(PAGE_PATH, "python")
    package_directory = tmp_path_factory.mktemp("families") / "detectors"
    package_directory.mkdir()
    (package_directory / "__init__.py").touch()
    (package_directory / "family.py").write_text(family_source)
    new_variant = eval(variant_expression, {"Variant": Variant})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cytoserve.models, "__path__", [*cytoserve.models.__path__, str(package_directory.parent)])
        patch.setitem(VARIANTS, new_variant.name, new_variant)
        yield new_variant


def test_documented_command_registers_model_that_predicts(variant, tmp_path, monkeypatch):
    cohorts.write_binary_cohort(tmp_path)
    monkeypatch.chdir(tmp_path)
    result = run_cli(*manual.extract_commands(PAGE_PATH)[0][1:], "--jobs", 1)
    assert result.status == 0, result.stderr
    predictor = cytoserve.load("detected")
    assert (predictor.identity.variant, predictor.card.settings["steps"]) == (variant.name, 50)
    assert [predictor.predict(f"s{subject}.fcs").prediction.label for subject in (0, 1)] == ["healthy", "disease"]
