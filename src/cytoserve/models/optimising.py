"""The loss function, optimisation loop and seeding that the families share."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import CosineAnnealingLR


def balanced_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy with equal total weight for each class in `labels`.

        loss = mean_k mean_{i: y_i = k} -log softmax(logits_i)_k

    Calibration restores the class prevalences afterwards.

    Args:
        logits: [cases, classes].
        labels: [cases] of class indices.
    """
    one_hot = (labels[:, None] == torch.arange(logits.shape[1])).float()
    class_counts = one_hot.sum(dim=0)
    # With one-hot targets, `cross_entropy` avoids NLLLoss, which torch lists as non-deterministic on CUDA.
    total = cross_entropy(logits, one_hot, weight=1 / class_counts.clamp(min=1), reduction="sum")
    return total / (class_counts > 0).sum()


def minimise(
    loss: Callable[[int], Tensor],
    parameters: Iterable[Tensor] | Iterable[dict[str, Any]],
    steps: int,
    rate: float,
    weight_decay: float = 0.0,
) -> None:
    """Minimise `loss` with AdamW, annealing the learning rate to 0 on a cosine schedule.

    Args:
        loss: Maps the step index to a scalar loss.
        parameters: The tensors to update, or parameter groups, each with an optional `lr`.
        steps: The number of updates.
        rate: The initial learning rate.
        weight_decay: AdamW's decoupled weight decay.
    """
    optimiser = torch.optim.AdamW(parameters, rate, betas=(0.9, 0.99), weight_decay=weight_decay, fused=True)
    scheduler = CosineAnnealingLR(optimiser, T_max=steps)
    for step in range(steps):
        optimiser.zero_grad()
        torch.autograd.backward(loss(step))
        optimiser.step()
        scheduler.step()


def draw_seed() -> int:
    """Draw a seed for another library's generator from torch's default generator."""
    return int(torch.randint(2**31, ()))
