import dataclasses
from pathlib import Path

import pytest

from cytoserve.errors import InputError
from cytoserve.models.variants import VARIANTS
from cytoserve.training.settings import create_settings, read_recipe
from cytoserve.workflows.options import read_setting_overrides

RECIPES = sorted(Path(__file__).parents[2].glob("models/*/*.yaml"))


def parse_settings(variant_name, assignment):
    return create_settings(VARIANTS[variant_name], read_setting_overrides({"set": assignment}))


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.name)
def test_recipe_is_valid_for_variant_in_its_file_name(recipe):
    variant = VARIANTS[recipe.name.split(".")[0]]
    assert create_settings(variant, read_recipe(recipe)) != variant.family.settings()


@pytest.mark.parametrize(
    ("assignment", "pattern"),
    [("stepz=3", "stepz"), ("steps=many", "steps"), ("restarts=0", "restarts.*0"), ("shift=nan", "shift")],
)
def test_invalid_setting_is_rejected_by_name(assignment, pattern):
    with pytest.raises(InputError, match=pattern) as raised:
        parse_settings("csnn-reg", assignment)
    assert raised.value.code == "bad_setting"


@pytest.mark.parametrize("text", ["8,4", "[8, 4]"])
def test_list_setting_parses_with_or_without_brackets(text):
    assert parse_settings("csnn-reg", f"hidden={text}").hidden == (8, 4)


@pytest.mark.parametrize("variant_name", VARIANTS)
@pytest.mark.parametrize("text", ["nan", "-1000"])
def test_every_numeric_setting_rejects_nan_and_out_of_range_value(variant_name, text):
    defaults = dataclasses.asdict(VARIANTS[variant_name].family.settings())
    # `mask_cells` is text, and a negative `quantification_cells` is reported as a conflict with `detection_cells`.
    for name in defaults.keys() - {"mask_cells", "quantification_cells"}:
        with pytest.raises(InputError, match=name) as raised:
            parse_settings(variant_name, f"{name}={text}")
        assert raised.value.code == "bad_setting"


@pytest.mark.parametrize(
    ("variant_name", "assignment"),
    [
        ("mil-ha", "hidden="),
        ("deep-set", "filters="),
        ("quantiles-lr", "levels="),
        ("terraflow", "elimination_folds=1"),
        ("csnn-reg", "detection_cells=51"),
        ("csnn-mrd", "detection_cells=51"),
    ],
)
def test_empty_or_inconsistent_setting_is_rejected(variant_name, assignment):
    with pytest.raises(InputError, match=assignment.partition("=")[0]) as raised:
        parse_settings(variant_name, assignment)
    assert raised.value.code == "bad_setting"
