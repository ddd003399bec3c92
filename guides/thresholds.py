"""Gaussian factors of thresholds, against a prior of any shape."""

import math
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

_CLOSEST: WeakKeyDictionary[Any, dict[int, tuple[Tensor, Tensor]]] = WeakKeyDictionary()


class ThresholdTerm(NamedTuple):
    value: Tensor  #: -KL(q || p), summed over layers
    slope: Tensor  #: (T-1,) E d ln p / d threshold
    curvature: Tensor  #: (T-1,) -E d^2 ln p / d threshold^2, kept positive


def threshold_term(prior: Any, loc: Tensor, scale: Tensor) -> ThresholdTerm:
    """Gaussian thresholds against any prior density, by Gauss-Hermite quadrature."""
    nodes, weights = _hermite(loc.device)
    log_prior = weights * prior.log_prob(loc + scale * nodes)
    entropy = (scale.log() + 0.5 * math.log(2 * math.pi * math.e)).sum(dtype=torch.float64)
    # Stein's identities give the derivatives from the same values.
    slope = (log_prior * nodes).sum(0) / scale
    curvature = -(log_prior * (nodes.square() - 1)).sum(0) / scale.square()
    return ThresholdTerm(
        log_prior.sum() + entropy, slope.float(), curvature.float().clamp(min=1e-3)
    )


def closest_gaussian(prior: Any, device: torch.device, iterations: int) -> tuple[Tensor, Tensor]:
    """The means and standard deviations of Gaussians close to the thresholds' prior."""
    known = _CLOSEST.setdefault(prior, {})
    if iterations not in known or torch.is_grad_enabled():
        mean = torch.zeros(prior.batch_shape, device=device)
        spread = torch.ones_like(mean)
        for _ in range(iterations):
            term = threshold_term(prior, mean, spread)
            precision = term.curvature.clamp(min=0.1)
            mean, spread = mean + term.slope / precision, precision.rsqrt()
        known[iterations] = mean, spread
    return known[iterations]


@cache
def _hermite(device: torch.device) -> tuple[Tensor, Tensor]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(16)
    return torch.tensor(nodes, device=device)[:, None], torch.tensor(
        weights / weights.sum(), device=device
    )[:, None]
