"""The reference implementation as a script: `python -m benchmarks.speed.reference.script NAME FILE...`.

Models are loaded from plain directories, so its time includes no registry access.
"""

import json
import os
import sys
from functools import cache
from pathlib import Path

from benchmarks.speed.reference.model import ReferenceModel
from cytoserve.registry.serialization import load_model


def get_reference_directory(model_name: str) -> Path:
    return Path(os.environ["CYTOSERVE_HOME"], "stock", model_name)


@cache
def load_reference_model(model_name: str) -> ReferenceModel:
    return ReferenceModel(load_model(get_reference_directory(model_name)))


if __name__ == "__main__":
    for path in sys.argv[2:]:
        print(json.dumps(load_reference_model(sys.argv[1]).predict_json([Path(path).read_bytes()])))
