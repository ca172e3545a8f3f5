"""Serialisation of a network as safetensors and ONNX."""

import logging
import warnings
from collections.abc import Callable

import safetensors.torch
import torch
from torch import Tensor, nn

from cytoserve.models.card import Weights
from cytoserve.models.contract import Network
from cytoserve.models.pooling import pool_sample

EXAMPLE_SIZE = 7
"""The length of the dynamic dimension in the example inputs that are traced."""


class _CellFunctionModule(nn.Module):
    """Exposes one of a network's cell functions as `forward`."""

    def __init__(self, network: Network, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.network = network
        self.function = function

    def forward(self, cells: Tensor) -> Tensor:
        return self.function(cells)


class _HeadModule(nn.Module):
    """Exposes a network's logits, followed by its detail tables in name order, as `forward`."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, pooled: Tensor, present: Tensor, covariates: Tensor) -> tuple[Tensor, ...]:
        details = self.network.details(pooled, present, covariates)
        return self.network.head(pooled, present, covariates), *(details[name] for name in sorted(details))


def export_network(network: Network) -> Weights:
    """Serialise `network` as safetensors, and as one ONNX graph for the head and for each cell function."""
    shape = network.shape
    cell_inputs = {"cells": torch.zeros(shape.inputs, EXAMPLE_SIZE)}
    with torch.no_grad():
        pooled_features = pool_sample(network.pool, network.cells(cell_inputs["cells"]).numpy())
    head_inputs = {
        "pooled": torch.ones(EXAMPLE_SIZE, shape.visits, len(pooled_features)),
        "present": torch.ones(EXAMPLE_SIZE, shape.visits),
        "covariates": torch.zeros(EXAMPLE_SIZE, shape.covariates),
    }

    def export_cell_function(function: Callable[[Tensor], Tensor]) -> bytes:
        module = _CellFunctionModule(network, function)
        return _export_onnx(module, cell_inputs, {"cells": {1: torch.export.Dim.DYNAMIC}})

    return Weights(
        safetensors=safetensors.torch.save({key: tensor.contiguous() for key, tensor in network.state_dict().items()}),
        cells_onnx=export_cell_function(network.cells),
        head_onnx=_export_onnx(
            _HeadModule(network), head_inputs, {name: {0: torch.export.Dim.AUTO} for name in head_inputs}
        ),
        uncertainty_onnx={name: export_cell_function(function) for name, function in network.uncertainty().items()},
    )


def _export_onnx(module: nn.Module, inputs: dict[str, Tensor], dynamic_shapes: dict[str, object]) -> bytes:
    # The exporter warns about torchvision and about internal deprecations. A user cannot act on either.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(module.eval(), kwargs=inputs, dynamic_shapes=dynamic_shapes, verbose=False)
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # These hold stack traces with file paths of the training machine.
    graph: bytes = program.model_proto.SerializeToString()
    return graph
