"""The example family in the manual of release 0.1.0 trains and predicts without modification."""

from pathlib import Path

import cytoserve
import cytoserve.models
from cytoserve.models.variants import VARIANTS, Variant
from tests.support import cohorts, manual
from tests.support.commands import run_cli

RELEASED_PAGE = Path(__file__).with_name("adding-a-family-0.1.0.txt")


def test_released_example_trains_and_predicts(tmp_path, monkeypatch):
    family_source, variant_expression = manual.extract_code_blocks(RELEASED_PAGE, "python")
    # A distinct package name excludes the current example from this test, if the same process has imported it.
    package_directory = tmp_path / "families" / "released_detectors"
    package_directory.mkdir(parents=True)
    (package_directory / "__init__.py").touch()
    (package_directory / "family.py").write_text(family_source)
    variant = eval(variant_expression.replace(".detectors.", ".released_detectors."), {"Variant": Variant})
    monkeypatch.setattr(cytoserve.models, "__path__", [*cytoserve.models.__path__, str(package_directory.parent)])
    monkeypatch.setitem(VARIANTS, variant.name, variant)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'mlflow.db'}")
    monkeypatch.chdir(tmp_path)
    cohorts.write_binary_cohort(tmp_path)

    result = run_cli(*manual.extract_commands(RELEASED_PAGE)[0][1:], "--jobs", 1)

    assert result.status == 0, result.stderr
    predictor = cytoserve.load("detected")
    assert (predictor.identity.variant, predictor.card.settings["steps"]) == ("detectors", 50)
    assert [predictor.predict(f"s{subject}.fcs").prediction.label for subject in (0, 1)] == ["healthy", "disease"]
