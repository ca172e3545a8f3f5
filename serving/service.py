"""The entry point of `bentoml build` and `bentoml serve`. The image's requirements come from pyproject.toml."""

import tomllib
from collections.abc import Iterator
from pathlib import Path

import bentoml

from cytoserve.serving.service import Cytoserve

__all__ = ["Cytoserve"]

PROJECT_METADATA = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def expand_extras(extras: str) -> Iterator[str]:
    """Yield the requirements of the comma-separated `extras`, expanding references to other extras."""
    for extra in extras.split(","):
        for requirement in PROJECT_METADATA["optional-dependencies"][extra]:
            if requirement.startswith("cytoserve["):
                yield from expand_extras(requirement.removeprefix("cytoserve[").removesuffix("]"))
            else:
                yield requirement


Cytoserve.image = (
    bentoml.images.Image(python_version="3.14")
    .python_packages(
        *PROJECT_METADATA["dependencies"], *expand_extras(getattr(bentoml.use_arguments(), "extras", "postgres"))
    )
    .build_include("constraints.txt")
)
