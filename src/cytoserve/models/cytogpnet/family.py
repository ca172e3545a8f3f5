"""cytoGPNet, and its ablation without the Gaussian process."""

from collections.abc import Callable
from functools import partial
from typing import Any

from cytoserve.models.contract import Family, Fit
from cytoserve.models.cytogpnet.explanation import explain_network
from cytoserve.models.cytogpnet.mask import select_cells
from cytoserve.models.cytogpnet.network import AutoencoderNetwork, ProcessNetwork, VisitAttentionNetwork
from cytoserve.models.cytogpnet.settings import AutoencoderSettings, ProcessSettings
from cytoserve.models.cytogpnet.training import train_autoencoder_network, train_process_network
from cytoserve.models.training_set import TrainingSet


def _fit_and_explain(
    train_network: Callable[[TrainingSet, Any], VisitAttentionNetwork], data: TrainingSet, settings: AutoencoderSettings
) -> Fit:
    if not data.final:
        return Fit(train_network(data, settings))
    # Evaluated first, so that an invalid `mask_cells` fails before training.
    subsets = {expression: select_cells(data, expression) for expression in settings.mask_cells}
    return explain_network(train_network(data, settings), data, settings, subsets)


CYTOGPNET = Family(ProcessSettings, ProcessNetwork, partial(_fit_and_explain, train_process_network))
CYTOGPNET_AE = Family(AutoencoderSettings, AutoencoderNetwork, partial(_fit_and_explain, train_autoencoder_network))
