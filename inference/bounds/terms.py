"""Pieces from which the fast ELBO of each guide is put together."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.nn import functional as F

from dpyseg.guides.base import expected_log
from dpyseg.models.probit import log_normal_density


class Assignment(NamedTuple):
    """A new value for a Pyro parameter."""

    param: Tensor
    value: Tensor
    constraint: constraints.Constraint = constraints.real


class RegionStep(NamedTuple):
    """A step on the factors of one image's regions."""

    assignments: list[Assignment]
    #: (N, T): the responsibilities that the updates of categories and appearance should count.
    counted: Tensor


@dataclass(frozen=True)
class RegionBound:
    """What one image's regions add to the ELBO, given (N, T) expected log likelihoods."""

    #: Everything but the expected log likelihood itself, by name.
    terms: dict[str, Tensor]
    #: (N, T): q(label_i = t).
    responsibilities: Tensor
    #: Works out the natural-gradient step of a given size.
    step: Callable[[float], RegionStep]


def total(values: Tensor) -> Tensor:
    return values.sum(dtype=torch.float64)


def exp(log_values: Tensor) -> Tensor:
    """exp, floored above the subnormal numbers on which processors are slow."""
    return log_values.clamp(min=-50).exp()


def with_gradient(value: Tensor, *slopes: tuple[Tensor, Tensor]) -> Tensor:
    """`value`, with the derivative `slope` towards each (tensor, slope) that needs one."""
    value = value.detach()
    for tensor, slope in slopes:
        if tensor.requires_grad:
            value = value + total((tensor - tensor.detach()) * slope.detach())
    return value


def dirichlet_kl(concentration: Tensor, prior: Tensor) -> Tensor:
    """KL from Dirichlet rows to their prior, summed. A Beta is a Dirichlet with two columns."""

    def log_normaliser(c: Tensor) -> Tensor:
        return c.lgamma().sum(-1) - c.sum(-1).lgamma()

    shared = prior.ndim == 2 and prior.stride(0) == 0  # one row that a plate has expanded
    q, p = concentration.double(), (prior[:1] if shared else prior).double()
    return total(log_normaliser(p) - log_normaliser(q) + ((q - p) * expected_log(q)).sum(-1))


def later_sums(values: Tensor) -> Tensor:
    """From (..., K) to (..., K-1): the sum over all the classes after each."""
    return values[..., 1:].flip(-1).cumsum(-1).flip(-1)


def stick_counts(class_counts: Tensor) -> Tensor:
    """(K-1, 2): how many stopped at each stick and how many passed it (thesis 5.3.2)."""
    return torch.stack([class_counts[:-1], later_sums(class_counts)], -1)


def margin_slopes(weights: Tensor, margins: Tensor, log_stop: Tensor, log_pass: Tensor) -> Tensor:
    """The derivative of sum_k weights_k ln p(label = k) by the (..., K-1) probit margins."""
    log_density = log_normal_density(margins)
    stopping, passing = exp(log_density - log_stop), exp(log_density - log_pass)
    return weights[..., :-1] * stopping - later_sums(weights) * passing


class ThresholdTerm(NamedTuple):
    value: Tensor  #: -KL(q || p), summed over layers
    slope: Tensor  #: (T-1,) E d ln p / d threshold
    curvature: Tensor  #: (T-1,) -E d^2 ln p / d threshold^2, kept positive


def threshold_term(prior: Any, loc: Tensor, scale: Tensor) -> ThresholdTerm:
    """Gaussian thresholds against any prior density, by Gauss-Hermite quadrature."""
    nodes, weights = _hermite(loc.device)
    log_prior = weights * prior.log_prob(loc + scale * nodes)
    entropy = total(scale.log() + 0.5 * math.log(2 * math.pi * math.e))
    with torch.no_grad():  # Stein's identities give the derivatives from the same values
        slope = (log_prior * nodes).sum(0) / scale
        curvature = -(log_prior * (nodes.square() - 1)).sum(0) / scale.square()
    return ThresholdTerm(
        total(log_prior) + entropy, slope.float(), curvature.float().clamp(min=1e-3)
    )


@cache
def _hermite(device: torch.device) -> tuple[Tensor, Tensor]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(16)
    return torch.tensor(nodes, device=device)[:, None], torch.tensor(
        weights / weights.sum(), device=device
    )[:, None]


def layer_precisions(design: Tensor, curvature: Tensor, threshold_curvature: Tensor) -> Tensor:
    """(K, 1+R, 1+R): the prior's precision, plus (N, K) curvatures of the margins."""
    prior = F.pad(threshold_curvature[:, None], (0, design.shape[1] - 1), value=1.0)
    weighted = design.T.contiguous() * curvature.T.contiguous()[:, None]
    return weighted @ design + prior.diag_embed()
