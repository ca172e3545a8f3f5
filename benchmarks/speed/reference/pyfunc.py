"""The reference implementation as an MLflow model. Each input row has one file's bytes."""

import mlflow

from benchmarks.speed.reference.script import load_reference_model


class ReferencePyfunc(mlflow.pyfunc.PythonModel):
    _skip_type_hint_validation = True

    def predict(self, context, model_input, params=None):
        return [
            load_reference_model(params["model"]).predict_json([content], params["cells"])
            for content in model_input["sample"]
        ]


mlflow.models.set_model(ReferencePyfunc())
