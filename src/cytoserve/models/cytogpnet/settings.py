"""The settings of cytoGPNet. `models/cytogpnet/README.md` lists the defaults that differ from the paper."""

import math
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Interval

from cytoserve.models.settings import BoundedCount, LayerWidth, LearningRate, PositiveInt

MAX_PANEL_MARKERS = 128
"""A panel with more features is treated as genes."""


@dataclass(frozen=True)
class AutoencoderSettings:
    """The settings of `cytogpnet-ae`."""

    hidden: tuple[LayerWidth, ...] = ()
    """The widths of the encoder's hidden layers. The default is 16, or 256, 64 and 16 above `MAX_PANEL_MARKERS`."""
    latent: LayerWidth = 4
    pretraining_steps: BoundedCount = 200
    pretraining_epochs: BoundedCount = 0
    """The number of passes over all cells. If positive, it overrides `pretraining_steps`."""
    pretraining_cells: PositiveInt = 256
    pretraining_rate: LearningRate | None = None
    """The default is 0.04 / sqrt(marker count)."""
    steps: PositiveInt = 200
    epochs: BoundedCount = 0
    """The number of passes over all cases. If positive, it overrides `steps`."""
    batch_cases: Annotated[int, Ge(2)] = 32
    batch_cells: BoundedCount = 6144
    """The number of cells per step, divided equally among its samples. 0 uses all cells, as the paper does."""
    learning_rate: LearningRate = 0.03
    encoder_rate: LearningRate | None = None
    """The default is half of the default `pretraining_rate`."""
    mask_steps: PositiveInt = 150
    mask_penalty: Annotated[float, Interval(ge=0, le=1e3)] = 0.1
    """The mask's L1 penalty λ, multiplied by the root of the marker count."""
    mask_cells: tuple[str, ...] = ()
    """Subsets of cells to fit additional masks for. Each is a cell type, or gates joined by `&`."""

    def get_encoder_widths(self, marker_count: int) -> list[int]:
        """Return the widths of the encoder's input, hidden and latent layers."""
        default_hidden = (16,) if marker_count <= MAX_PANEL_MARKERS else (256, 64, 16)
        return [marker_count, *(self.hidden or default_hidden), self.latent]

    def get_autoencoder_rates(self, marker_count: int) -> tuple[float, float]:
        """Return the encoder's learning rates in pretraining and in end-to-end training.

        Adam updates every weight by a similar amount, so the defaults decrease with the number of inputs.
        """
        default_rate = 0.04 / math.sqrt(marker_count)
        return self.pretraining_rate or default_rate, self.encoder_rate or default_rate / 2


@dataclass(frozen=True)
class ProcessSettings(AutoencoderSettings):
    """The settings of `cytogpnet`."""

    inducing_points: Annotated[int, Interval(ge=2, le=1000)] = 48
    length_scale: Annotated[float, Interval(ge=1e-3, le=1e3)] = 1.5
    """The kernel's initial length scale, in standard deviations of the latent space."""
