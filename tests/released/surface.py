"""Lists the names that users' programs depend on: `python -m tests.released.surface > tests/released/surface.txt`.

Each line is one entry, without any descriptive text. Regenerate the file at a release.
"""

import dataclasses
import json
import re
from pathlib import Path

import prometheus_client.metrics
import typer

import cytoserve
from cytoserve.cli.main import app
from cytoserve.models.variants import VARIANTS
from cytoserve.serving.app import create_app
from cytoserve.serving.metrics import Metrics
from cytoserve.serving.settings import Settings

PROSE_KEYS = {"description", "summary", "title"}
CODE_PATTERN = re.compile(
    r'(?:Error|Flag|raise_if_errors|super\(\)\.__init__)\(\s*"([a-z]+(?:_[a-z0-9]+)*)",|messages\["([a-z_]+)"\]'
)


def list_command_line():
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        for position, argument in enumerate(arguments):
            yield f"command {name} argument {position} required={argument.required} count={argument.nargs}"
        for option in command.params:
            if option not in arguments:
                attributes = f"required={option.required} flag={option.is_flag} multiple={option.multiple}"
                yield from (f"command {name} {flag} {attributes} default={option.default}" for flag in option.opts)


def list_openapi(node, path="openapi"):
    """Yield the path of every leaf. A list's order is not part of the path."""
    if isinstance(node, dict) and node:
        for key, value in node.items():
            if key not in PROSE_KEYS or path.endswith("properties"):
                yield from list_openapi(value, f"{path} {key}")
    elif isinstance(node, list) and node:
        for item in node:
            yield from list_openapi(
                item, f"{path} {item['name']}" if isinstance(item, dict) and "name" in item else path
            )
    else:
        yield f"{path} {json.dumps(node)}"


def list_settings():
    for name, variant in VARIANTS.items():
        yield from (
            f"setting {name} {key}={value}" for key, value in dataclasses.asdict(variant.family.settings()).items()
        )
    yield from (f"variable CYTOSERVE_{name.upper()}" for name in Settings.model_fields)


def list_metrics():
    metrics = Metrics()
    yield from (
        f"metric {family.name} {family.type}" for family in metrics.registry.collect() if "cytoserve" in family.name
    )
    for value in vars(metrics).values():
        if isinstance(value, prometheus_client.metrics.MetricWrapperBase):
            yield f"metric {value._name} labels={','.join(value._labelnames)}"


def list_codes():
    for path in Path(cytoserve.__file__).parent.rglob("*.py"):
        yield from (f"code {error or flag}" for error, flag in CODE_PATTERN.findall(path.read_text()))


def list_surface():
    """Return the entries of the installed version, as a set of lines."""
    return {
        *list_command_line(),
        *list_openapi(create_app().openapi()),
        *list_settings(),
        *list_metrics(),
        *list_codes(),
    }


if __name__ == "__main__":
    print("\n".join(sorted(list_surface())))
