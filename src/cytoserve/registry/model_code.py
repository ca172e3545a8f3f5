"""The models-from-code script that MLflow executes to load a model, instead of unpickling it."""

from mlflow.models import set_model

from cytoserve.registry.pyfunc import CytoserveModel

set_model(CytoserveModel())
