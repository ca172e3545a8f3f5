"""Builds a variant's settings from a recipe file and the user's overrides."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic
import yaml

from cytoserve.errors import InputError, prefix_errors
from cytoserve.models.variants import Variant


def read_recipe(path: Path) -> dict[str, Any]:
    """Return the settings in a YAML recipe file, by name."""
    with prefix_errors(str(path)):
        try:
            content = yaml.safe_load(path.read_bytes()) or {}
        except (OSError, yaml.YAMLError) as error:
            raise InputError("bad_recipe", f"it cannot be read as YAML ({error}).") from None
        if not isinstance(content, dict):
            raise InputError("bad_recipe", "a recipe has a line for each setting, such as `steps: 200`.")
    return {str(key): value for key, value in content.items()}


def create_settings(variant: Variant, overrides: Mapping[str, Any]) -> Any:
    """Return the variant's settings dataclass with `overrides` applied. Text is converted to each field's type.

    Raises:
        InputError: `bad_setting`, for an unknown name, a wrong type or a value outside the field's range.
    """
    settings_type = variant.family.settings
    defaults = dataclasses.asdict(settings_type())
    if unknown_keys := [key for key in overrides if key not in defaults]:
        raise InputError(
            "bad_setting", f"{variant.name} has no setting {', '.join(unknown_keys)}. It has {', '.join(defaults)}."
        )
    values = {key: _to_list(value) if isinstance(defaults[key], tuple) else value for key, value in overrides.items()}
    try:
        return pydantic.TypeAdapter(settings_type).validate_python(values)
    except pydantic.ValidationError as error:
        causes = "; ".join(f"{detail['loc'][0]} is {detail['input']!r}: {detail['msg']}" for detail in error.errors())
        raise InputError("bad_setting", f"the setting {causes}.") from None


def _to_list(value: object) -> object:
    if isinstance(value, str):
        return [item.strip() for item in value.strip("[]()").split(",") if item.strip()]
    return value if isinstance(value, list | tuple) else [value]
