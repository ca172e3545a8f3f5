"""Layers over [features, cells]. With few features and many cells, this layout has the fastest matrix products."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


class CellLinear(nn.Linear):
    """A linear layer from [in_features, cells] to [out_features, cells]."""

    def forward(self, cells: Tensor) -> Tensor:
        return torch.addmm(self.bias[:, None], self.weight, cells)


def build_mlp(widths: Sequence[int]) -> nn.Sequential:
    """Return `CellLinear` layers from `widths[0]` inputs to `widths[-1]` outputs, with a ReLU between layers."""
    layers: list[nn.Module] = []
    for input_width, output_width in pairwise(widths):
        layers += [CellLinear(input_width, output_width), nn.ReLU()]
    return nn.Sequential(*layers[:-1])
