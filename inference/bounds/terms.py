"""Pieces from which the fast ELBO of each guide is put together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.nn import functional as F

from dpyseg.models.likelihoods.counts import DIRICHLET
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
    #: (S, N, T): q(label_i = t) given each of S joint draws of the rest, with gradients. Given
    #: one draw, the labels are independent.
    conditionals: Callable[[], Tensor]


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
    return DIRICHLET.divergence(concentration, prior)


def tail_sums(values: Tensor) -> Tensor:
    """(..., K): the sum over each class and all those after it."""
    return values.flip(-1).cumsum(-1).flip(-1)


def later_sums(values: Tensor) -> Tensor:
    """From (..., K) to (..., K-1): the sum over all the classes after each."""
    return tail_sums(values[..., 1:])


def stick_counts(class_counts: Tensor) -> Tensor:
    """(K-1, 2): how many stopped at each stick and how many passed it (thesis 5.3.2)."""
    return torch.stack([class_counts[:-1], later_sums(class_counts)], -1)


def margin_slopes(weights: Tensor, margins: Tensor, log_stop: Tensor, log_pass: Tensor) -> Tensor:
    """The derivative of sum_k weights_k ln p(label = k) by the (..., K-1) probit margins."""
    log_density = log_normal_density(margins)
    stopping, passing = exp(log_density - log_stop), exp(log_density - log_pass)
    # This product is `later_sums`, and quicker on many short rows.
    later = weights @ weights.new_ones(weights.shape[-1], margins.shape[-1]).tril_(-1)
    return weights[..., :-1] * stopping - later * passing


def layer_precisions(design: Tensor, curvature: Tensor, threshold_curvature: Tensor) -> Tensor:
    """(K, 1+R, 1+R): the prior's precision, plus (N, K) curvatures of the margins."""
    prior = F.pad(threshold_curvature[:, None], (0, design.shape[1] - 1), value=1.0)
    weighted = design.T.contiguous() * curvature.T.contiguous()[:, None]
    return weighted @ design + prior.diag_embed()
