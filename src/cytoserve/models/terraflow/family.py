"""The two variants. Training is imported lazily, because a GPU server restores the network without scikit-learn."""

from cytoserve.models.contract import Family, Fit
from cytoserve.models.terraflow.network import BooleanTerraFlow, SigmoidTerraFlow
from cytoserve.models.terraflow.settings import BooleanSettings, SigmoidSettings
from cytoserve.models.training_set import TrainingSet


def _fit_sigmoid(data: TrainingSet, settings: SigmoidSettings) -> Fit:
    from cytoserve.models.terraflow.training import train_sigmoid

    return train_sigmoid(data, settings)


def _fit_boolean(data: TrainingSet, settings: BooleanSettings) -> Fit:
    from cytoserve.models.terraflow.training import train_boolean

    return train_boolean(data, settings)


TERRAFLOW = Family(SigmoidSettings, SigmoidTerraFlow, _fit_sigmoid)
TERRAFLOW_BOOLEAN = Family(BooleanSettings, BooleanTerraFlow, _fit_boolean)
