"""The reference implementation as a minimal BentoML service."""

from pathlib import Path

import bentoml

from benchmarks.speed.reference.script import load_reference_model


@bentoml.service(workers=1, traffic={"timeout": 600})
class ReferenceService:
    @bentoml.api
    def predict(self, file: Path, model: str, cells: bool = False) -> dict:
        return load_reference_model(model).predict_json([file.read_bytes()], cells)
