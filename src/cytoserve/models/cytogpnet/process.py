"""The sparse variational Gaussian process in its trainable GPyTorch form."""

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import RBFKernel
from gpytorch.models import ApproximateGP
from gpytorch.variational import CholeskyVariationalDistribution, VariationalStrategy
from torch import Tensor

from cytoserve.models.cytogpnet.posterior import JITTER, Posterior, compute_draws, compute_whitening


class SparseProcess(ApproximateGP):  # type: ignore[misc]
    """f ~ GP(0, exp(-|h - h'|² / 2l²)), with q(u) = N(m, RRᵀ) over the whitened values at trainable inducing points.

    Args:
        points: The initial inducing points, [points, latent].
        length_scale: The initial l.
    """

    def __init__(self, points: Tensor, length_scale: float) -> None:
        distribution = CholeskyVariationalDistribution(len(points))
        strategy = VariationalStrategy(self, points, distribution, learn_inducing_locations=True, jitter_val=JITTER)
        super().__init__(strategy)
        self.kernel = RBFKernel().initialize(lengthscale=length_scale)
        self.mean = distribution.variational_mean
        self.root = distribution.chol_variational_covar
        # q(u) already equals the prior. Without this flag, the first forward pass would reset it to the prior.
        self.variational_strategy.variational_params_initialized.fill_(1)

    @classmethod
    def from_posterior(cls, posterior: Posterior) -> SparseProcess:
        """Rebuild the GPyTorch process of a stored model."""
        process = cls(posterior.points, float(posterior.length_scale))
        with torch.no_grad():
            process.mean.copy_(posterior.mean)
            process.root.copy_(posterior.root)
        return process

    def forward(self, latent: Tensor) -> MultivariateNormal:
        """Return the prior at `latent`, which is [cells, latent]."""
        return MultivariateNormal(latent.new_zeros(len(latent)), self.kernel(latent))

    def draw_values(self, latent: Tensor, noise: Tensor, residual_noise: Tensor) -> Tensor:
        """Return differentiable posterior draws, [draws, cells].

        Args:
            latent: [latent, cells].
            noise: Standard normal, [draws, points].
            residual_noise: Standard normal, [draws, cells].
        """
        points = self.variational_strategy.inducing_points
        whitening = compute_whitening(self.kernel.forward(points, points))
        whitened_covariances = whitening.float() @ self.kernel.forward(points, latent.T)
        return compute_draws(whitened_covariances, self.mean + noise @ self.root.tril().T, residual_noise)

    def compute_kl_divergence(self) -> Tensor:
        """Return KL(q(u) || p(u))."""
        self.train()  # Clears GPyTorch's cache of q(u), which otherwise only GPyTorch's forward pass does.
        divergence: Tensor = self.variational_strategy.kl_divergence()
        return divergence

    @torch.no_grad()
    def copy_parameters_to(self, posterior: Posterior) -> None:
        """Store the trained parameters in `posterior`."""
        points = self.variational_strategy.inducing_points
        posterior.set_parameters(points, self.kernel.lengthscale.squeeze(), self.mean, self.root.tril())
