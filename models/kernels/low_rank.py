"""Low-rank factors of correlation matrices."""

import numpy as np
import torch
from torch import Tensor


def with_unit_spread(positions: np.ndarray) -> np.ndarray:
    """(N, D) positions, in units of their root mean square distance from their mean."""
    offsets = positions - positions[0]  # exactly zero if they are all the same
    return offsets / (np.sqrt(offsets.var(0).sum()) or 1.0)


def spread_landmarks(positions: np.ndarray, count: int) -> list[int]:
    """Superpixels spread evenly among (N, D) positions: each is the farthest from those before."""
    distance = np.linalg.norm(positions - positions.mean(0), axis=1)
    chosen = [int(distance.argmin())]
    distance[:] = np.inf
    while len(chosen) < min(count, len(positions)):
        distance = np.minimum(distance, np.linalg.norm(positions - positions[chosen[-1]], axis=1))
        distance[chosen] = -1
        chosen.append(int(distance.argmax()))
    return chosen


def nystrom(correlation: Tensor, landmarks: list[int]) -> Tensor:
    """Loadings from the (N, R) correlations with R landmarks. They vary smoothly with them."""
    inner = correlation[landmarks] + 1e-6 * torch.eye(len(landmarks))
    return torch.linalg.solve_triangular(torch.linalg.cholesky(inner), correlation.T, upper=False).T


def compressed(loadings: Tensor, rank: int) -> Tensor:
    """The `rank` combinations of the columns that keep the most variance."""
    return loadings @ torch.linalg.eigh(loadings.T @ loadings).eigenvectors[:, -rank:]


def with_unit_diagonal(matrix: Tensor) -> Tensor:
    """Treat (N, N) correlations as a basis does: shrink variances above 1, and fill up the rest."""
    scale = matrix.diagonal().clamp(min=1).rsqrt()
    matrix = matrix * scale * scale[:, None]
    return matrix + (1 - matrix.diagonal()).diag()
