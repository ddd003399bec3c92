"""Muon (Jordan et al. 2024). Torch's own computes in bfloat16, which most processors lack."""

from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.95
#: Of an odd polynomial that, applied again and again, takes every singular value near to 1.
FIRST, THIRD, FIFTH = 3.4445, -4.775, 2.0315


class Muon:
    """Steps along each kernel's momentum, with all its singular values made alike."""

    def __init__(self, kernels: Iterable[Tensor], decay: float) -> None:
        self.momenta = [(kernel, torch.zeros_like(kernel).flatten(1)) for kernel in kernels]
        self.decay = decay

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """An entry moves about as far as AdamW would move it at this rate."""
        for kernel, momentum in self.momenta:
            if kernel.grad is not None:
                gradient = kernel.grad.flatten(1)
                ahead = gradient + MOMENTUM * momentum.mul_(MOMENTUM).add_(gradient)
                direction = 0.2 * max(ahead.shape) ** 0.5 * _orthogonal(ahead)
                kernel -= rate * (direction.reshape(kernel.shape) + self.decay * kernel)


def _orthogonal(matrix: Tensor) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return _orthogonal(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = FIRST * matrix + (THIRD * gram + FIFTH * gram @ gram) @ matrix
    return matrix
