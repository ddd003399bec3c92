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
    log_prior, slope, curvature = _expectations(prior, loc, scale)
    entropy = (scale.log() + 0.5 * math.log(2 * math.pi * math.e)).sum(dtype=torch.float64)
    return ThresholdTerm(log_prior.sum() + entropy, slope, curvature.clamp(min=1e-3))


def _expectations(prior: Any, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of ln p, its slope and minus its second derivative, for each threshold."""
    nodes, weights = _hermite(loc.device)
    log_prior, slope, curvature = weights @ prior.log_prob(loc + scale * nodes).double()
    return log_prior, slope.float() / scale, curvature.float() / scale.square()


def closest_gaussian(prior: Any, device: torch.device, iterations: int) -> tuple[Tensor, Tensor]:
    """The means and standard deviations of Gaussians close to the thresholds' prior."""
    known = _CLOSEST.setdefault(prior, {})
    if iterations not in known or torch.is_grad_enabled():
        mean = torch.zeros(prior.batch_shape, device=device)
        spread = torch.ones_like(mean)
        for _ in range(iterations):
            _, slope, curvature = _expectations(prior, mean, spread)
            precision = curvature.clamp(min=0.1)
            mean, spread = mean + slope / precision, precision.rsqrt()
        known[iterations] = mean, spread
    return known[iterations]


@cache
def _hermite(device: torch.device) -> tuple[Tensor, Tensor]:
    """(16, 1) nodes and (3, 16) weights. By Stein's identities, the last two give derivatives."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(16)
    rows = np.stack([weights, weights * nodes, weights * (1 - nodes**2)]) / weights.sum()
    return torch.tensor(nodes, device=device)[:, None], torch.tensor(rows, device=device)
