"""A trained Gaussian process as precomputed matrices, so that prediction needs no linear solve and no GPyTorch."""

import torch
from torch import Tensor, nn

JITTER = 1e-3
"""Added to the kernel's diagonal. It bounds the precomputed weights, for float32 precision."""


def compute_whitening(covariances: Tensor) -> Tensor:
    """Return L⁻¹ in float64, where LLᵀ = `covariances` + JITTER · I is the inducing points' prior covariance."""
    identity = torch.eye(len(covariances), dtype=torch.float64)
    cholesky_factor = torch.linalg.cholesky(covariances.double() + JITTER * identity)
    inverse: Tensor = torch.linalg.solve_triangular(cholesky_factor, identity, upper=False)
    return inverse


def compute_residual_variance(whitened: Tensor) -> Tensor:
    """Map L⁻¹k, [points, cells], to the prior variance given the inducing points, 1 + JITTER - |L⁻¹k|², [1, cells]."""
    return (1 + JITTER - whitened.square().sum(dim=0, keepdim=True)).clamp(min=JITTER)


def compute_draws(whitened: Tensor, inducing_draws: Tensor, residual_noise: Tensor) -> Tensor:
    """Return posterior draws f = uᵀL⁻¹k + ε sqrt(residual variance), [..., draws, cells].

    Args:
        whitened: L⁻¹k, [points, cells].
        inducing_draws: u, [draws, points].
        residual_noise: ε, standard normal, [..., draws, cells or 1].
    """
    return inducing_draws @ whitened + residual_noise * compute_residual_variance(whitened).sqrt()


class Posterior(nn.Module):
    """The predictive distribution of a whitened sparse variational Gaussian process.

    For a latent point h, with k_p = exp(-|h - z_p|² / 2l²), LLᵀ the prior covariance of z, and q(u) = N(m, RRᵀ):

        mean = mᵀL⁻¹k        variance = 1 - |L⁻¹k|² + |RᵀL⁻¹k|²

    Attributes:
        points: z, the inducing points, [points, latent].
        length_scale: l, a scalar.
        mean: m, [points].
        root: R, [points, points].
        exponents: [points, 2 * latent + 1], whose product with (h, h², 1) is log k.
        whitening: L⁻¹, [points, points].
        mean_weights: mᵀL⁻¹, [1, points].
    """

    points: Tensor
    length_scale: Tensor
    mean: Tensor
    root: Tensor
    exponents: Tensor
    whitening: Tensor
    mean_weights: Tensor

    def __init__(self, point_count: int, latent_size: int) -> None:
        super().__init__()
        self.register_buffer("points", torch.zeros(point_count, latent_size))
        self.register_buffer("length_scale", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(point_count))
        self.register_buffer("root", torch.zeros(point_count, point_count))
        self.register_buffer("exponents", torch.zeros(point_count, 2 * latent_size + 1))
        self.register_buffer("whitening", torch.zeros(point_count, point_count))
        self.register_buffer("mean_weights", torch.zeros(1, point_count))

    def set_parameters(self, points: Tensor, length_scale: Tensor, mean: Tensor, root: Tensor) -> None:
        """Copy the trained z, l, m and R, and precompute the other attributes in float64."""
        self.points = points.detach().clone()
        self.length_scale = length_scale.detach().clone()
        self.mean = mean.detach().clone()
        self.root = root.detach().clone()
        points = self.points.double()
        squared_length = self.length_scale.double().square()
        # -|h - z|² / 2 is one product with (h, h², 1). Factored into several exponentials, it overflows for large h.
        coefficients = [points, torch.full_like(points, -0.5), points.square().sum(dim=1, keepdim=True) / -2]
        whitening = compute_whitening((torch.cdist(points, points).square() / (-2 * squared_length)).exp())
        self.exponents = (torch.cat(coefficients, dim=1) / squared_length).float()
        self.whitening = whitening.float()
        self.mean_weights = (self.mean.double()[None] @ whitening).float()

    def compute_covariances(self, latent: Tensor) -> Tensor:
        """Map [latent, cells] to k, [points, cells]."""
        return (self.exponents @ torch.cat([latent, latent * latent, torch.ones_like(latent[:1])])).exp()

    def forward(self, latent: Tensor) -> Tensor:
        """Map [latent, cells] to the predictive mean, [1, cells]."""
        return self.mean_weights @ self.compute_covariances(latent)

    def compute_variance(self, latent: Tensor) -> Tensor:
        """Map [latent, cells] to the predictive variance, [1, cells]."""
        whitened_covariances = self.whitening @ self.compute_covariances(latent)
        return compute_residual_variance(whitened_covariances) + (self.root.T @ whitened_covariances).square().sum(
            dim=0, keepdim=True
        )

    def draw_values(self, latent: Tensor, noise: Tensor, residual_noise: Tensor) -> Tensor:
        """Map [latent, cells] to `compute_draws` with u = m + R `noise`, for standard normal [draws, points]."""
        whitened_covariances = self.whitening @ self.compute_covariances(latent)
        return compute_draws(whitened_covariances, self.mean + noise @ self.root.T, residual_noise)
