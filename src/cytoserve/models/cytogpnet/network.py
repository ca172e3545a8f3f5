"""The cytoGPNet network: an encoder, a value for each cell, and attention pooling for each visit."""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from cytoserve.models.card import DRAWS, VARIANCE, Shape
from cytoserve.models.contract import Network
from cytoserve.models.cytogpnet.posterior import Posterior
from cytoserve.models.cytogpnet.settings import AutoencoderSettings, ProcessSettings
from cytoserve.models.cytogpnet.trajectory import TrajectoryHead
from cytoserve.models.nn.layers import CellLinear, build_mlp
from cytoserve.models.pooling import MeanPool

MAX_LOG_ATTENTION = 8.0
SERVED_DRAW_COUNT = 100


def compute_attention(coefficients: Tensor, values: Tensor) -> Tensor:
    """Return the softmax numerator exp(a f). It is bounded, so blocks can be summed without a shared maximum."""
    return (coefficients * values).clamp(-MAX_LOG_ATTENTION, MAX_LOG_ATTENTION).exp()


def draw_antithetic_noise(draw_count: int, point_count: int, visit_count: int) -> tuple[Tensor, Tensor]:
    """Draw standard normal noise in which the second half of the draws negates the first.

    Returns:
        The noise of the inducing values, [draws, points], and of the residual, [draws, visits]. All cells of a sample
        have the same residual noise, so that pooling does not average it out. Its correlation between a case's visits
        is 0.5, because their cells are similar but not identical.
    """
    inducing_noise = torch.randn(draw_count // 2, point_count)
    case_noise = torch.randn(draw_count // 2, 1)
    visit_noise = torch.randn(draw_count // 2, visit_count)
    residual_noise = (case_noise + visit_noise) / 2**0.5
    return torch.cat([inducing_noise, -inducing_noise]), torch.cat([residual_noise, -residual_noise])


class VisitAttentionNetwork(Network):
    """For the cells x_j of visit t:

        h_j = encoder(x_j)        f_j = value(h_j)
        s_t = Σ_j exp(a_t f_j) f_j / Σ_j exp(a_t f_j)
        logits = TrajectoryHead(s, covariates)

    A cell has 1 + 2 * visits outputs: f, then exp(a_t f) for each visit, then exp(a_t f) f for each visit.

    Attributes:
        attention_coefficients: a, [visits].
    """

    pool = MeanPool()
    stored_keys: ClassVar = {"attention_coefficients": "sharpness"}

    def __init__(self, shape: Shape, settings: AutoencoderSettings) -> None:
        super().__init__(shape, settings)
        self.encoder = build_mlp(settings.get_encoder_widths(shape.markers))
        self.attention_coefficients = nn.Parameter(torch.zeros(shape.visits))
        self.classifier = TrajectoryHead(shape)

    def encode_cells(self, cells: Tensor) -> Tensor:
        """Map [inputs, cells] to h, [latent, cells]."""
        latent: Tensor = self.encoder(cells[: self.shape.markers] if self.shape.cell_types else cells)
        return latent

    @abstractmethod
    def compute_values(self, latent: Tensor) -> Tensor:
        """Map h, [latent, cells], to f, [1, cells]."""

    def score_cells(self, cells: Tensor) -> Tensor:
        """Map [inputs, cells] to f, [1, cells]."""
        return self.compute_values(self.encode_cells(cells))

    def cells(self, cells: Tensor) -> Tensor:
        values = self.score_cells(cells)
        weights = compute_attention(self.attention_coefficients[:, None], values)
        return torch.cat([values, weights, weights * values])

    def head(self, pooled: Tensor, present: Tensor, covariates: Tensor) -> Tensor:
        visit_count = self.shape.visits
        # Each visit's sample is pooled under every a_t. The diagonal selects the coefficient of the same visit.
        diagonal = torch.eye(visit_count, device=pooled.device)
        weights = (pooled[:, :, 1 : 1 + visit_count] * diagonal).sum(dim=2)
        weighted_values = (pooled[:, :, 1 + visit_count : 1 + 2 * visit_count] * diagonal).sum(dim=2)
        logits: Tensor = self.classifier(weighted_values / (weights + (1 - present)), present, covariates)
        return logits


class AutoencoderNetwork(VisitAttentionNetwork):
    """The paper's ablation, in which f is a linear function of h."""

    def __init__(self, shape: Shape, settings: AutoencoderSettings) -> None:
        super().__init__(shape, settings)
        self.readout = CellLinear(settings.latent, 1)

    def compute_values(self, latent: Tensor) -> Tensor:
        values: Tensor = self.readout(latent)
        return values


class ProcessNetwork(VisitAttentionNetwork):
    """The full model, in which f is the predictive mean of a Gaussian process over h.

    Attributes:
        noise: [1 + draws, points], fixed at construction. Row 0 is zero, so that draw 0 is the predictive mean.
        residual_noise: [1 + draws, visits], likewise.
        draw_offsets: [1 + draws, visits], each draw's mean shift of the training summaries. It is subtracted, because
            the head's intercept would absorb it.
    """

    noise: Tensor
    residual_noise: Tensor
    draw_offsets: Tensor

    def __init__(self, shape: Shape, settings: ProcessSettings) -> None:
        super().__init__(shape, settings)
        self.posterior = Posterior(settings.inducing_points, settings.latent)
        noise, residual_noise = draw_antithetic_noise(SERVED_DRAW_COUNT, settings.inducing_points, shape.visits)
        self.register_buffer("noise", nn.functional.pad(noise, (0, 0, 1, 0)))
        self.register_buffer("residual_noise", nn.functional.pad(residual_noise, (0, 0, 1, 0)))
        self.register_buffer("draw_offsets", torch.zeros(1 + SERVED_DRAW_COUNT, shape.visits))

    def compute_values(self, latent: Tensor) -> Tensor:
        values: Tensor = self.posterior(latent)
        return values

    def uncertainty(self) -> dict[str, Callable[[Tensor], Tensor]]:
        return {DRAWS: self._compute_draw_outputs, VARIANCE: self._compute_score_variance}

    def _compute_draw_outputs(self, cells: Tensor) -> Tensor:
        values = self.posterior.draw_values(self.encode_cells(cells), self.noise, self.residual_noise.T[:, :, None])
        weights = compute_attention(self.attention_coefficients[:, None, None], values)
        return torch.cat([values[:1], weights, weights * (values - self.draw_offsets.T[:, :, None])])

    def _compute_score_variance(self, cells: Tensor) -> Tensor:
        return self.posterior.compute_variance(self.encode_cells(cells))
