"""Carrying a guide's factors from one prior to another, while the data's message stays the same.

A factor is its prior times a message from the data. When a hyperparameter moves the prior, the
factor should move with it: an unused layer all the way, and a well-observed one hardly at all.
Factors that stayed behind would each count as an observation of the old hyperparameter.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dpyseg.guides.thresholds import closest_gaussian, threshold_term
from dpyseg.models.basis import Basis


def carried_thresholds(loc: Tensor, scale: Tensor, old: Any, new: Any) -> tuple[Tensor, Tensor]:
    """The means and standard deviations of Gaussian thresholds, under a new prior."""
    old_loc, old_scale = closest_gaussian(old, loc.device, 4)
    new_loc, new_scale = closest_gaussian(new, loc.device, 4)
    precision = (scale**-2 - old_scale**-2 + new_scale**-2).clamp(min=0.05 * new_scale**-2)
    pull = (new_loc - loc) * new_scale**-2 - (old_loc - loc) * old_scale**-2
    return loc + pull / precision, precision.rsqrt()


def threshold_gains(loc: Tensor, scale: Tensor, old: Any) -> Callable[[Any], float]:
    """What the ELBO gains by carrying thresholds to a prior, if the data's message is Gaussian."""
    centre, spread = closest_gaussian(old, loc.device, 4)

    def level(prior: Any, mean: Tensor, width: Tensor) -> Tensor:
        squares = [((mean - m) ** 2 + width**2) / s**2 for m, s in ((centre, spread), (loc, scale))]
        return threshold_term(prior, mean, width).value + (squares[0] - squares[1]).sum() / 2

    present = level(old, loc, scale)
    return lambda new: float(level(new, *carried_thresholds(loc, scale, old, new)) - present)


def carried_layers(loc: Tensor, scale: Tensor, old: Basis, new: Basis) -> tuple[Tensor, Tensor]:
    """Gaussians on (threshold, weights), for a new basis. The message is on the layers' values."""
    identity = torch.eye(loc.shape[1], dtype=torch.float64, device=loc.device)
    # The old weights that give the same layer as some new ones. It is exact if nothing changes.
    mapping = identity + F.pad((old.projection @ (new.loadings - old.loadings)), (1, 0, 1, 0))
    whitened = torch.linalg.solve_triangular(scale.double(), mapping, upper=False)
    pull = whitened.mT @ torch.linalg.solve_triangular(
        scale.double(), loc.double()[..., None], upper=False
    )
    message, swap = whitened.mT @ whitened, identity - mapping.T @ mapping
    # A factor that is wider than its prior somewhere may leave no precision after the swap.
    unsafe = torch.linalg.cholesky_ex((message + swap - 0.05 * identity).detach()).info > 0
    precision = message + torch.where(unsafe[:, None, None], 0.05 * identity, swap)
    covariance = torch.cholesky_inverse(torch.linalg.cholesky(precision))
    return (covariance @ pull)[..., 0].float(), torch.linalg.cholesky(covariance).float()
