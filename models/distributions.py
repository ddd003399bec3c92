"""The distributions that the models need and Pyro lacks.

Those of labels keep the very tensors that they were given. That is how
`dpyseg.models.tracing.reading` can tell from a trace which site feeds which.
"""

import copy
from typing import Any

import torch
from pyro.distributions import (
    Beta,
    Categorical,
    Gamma,
    LowRankMultivariateNormal,
    TorchDistribution,
    constraints,
)
from pyro.distributions.util import broadcast_shape
from torch import Size, Tensor
from torch.nn import functional as F

from dpyseg.models.basis import Basis
from dpyseg.models.probit import log_normal_density, log_probit


def log_stick_weights(log_stop: Tensor, log_pass: Tensor) -> Tensor:
    """Stick breaking: from (..., K-1) ln v_k and ln(1 - v_k) to (..., K) ln v_k prod_l<k (1 - v_l).

    The last stick is fixed at 1, so the weights sum to 1.
    """
    return F.pad(log_stop, (0, 1)) + F.pad(log_pass.cumsum(-1), (1, 0))


def log_multinomial_coefficient(counts: Tensor) -> Tensor:
    """ln(n! / prod x_v!) for each row, in float64."""
    counts = counts.double()
    return (counts.sum(-1) + 1).lgamma() - (counts + 1).lgamma().sum(-1)


def draw_counts(totals: Tensor, probs: Tensor, shape: Size) -> Tensor:
    """Multinomial rows, as a chain of binomials: torch's own cannot vary the total by row."""
    probs = probs.detach().double()
    shares = probs / probs.flip(-1).cumsum(-1).flip(-1).clamp(min=1e-300)
    left = totals.double().expand(shape[:-1])
    columns = []
    for share in shares.expand(shape).unbind(-1):
        columns.append(torch.binomial(left, share))
        left = left - columns[-1]
    return torch.stack(columns, -1).to(totals.dtype)


class LazyDistribution(TorchDistribution):
    """A distribution that computes nothing until asked, and whose parameters broadcast."""

    arg_constraints: dict[str, constraints.Constraint] = {}

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        expanded = copy.copy(self)
        expanded._batch_shape = Size(batch_shape)
        return expanded


class ProbitBeta(LazyDistribution):
    """The threshold Phi^-1(v) of a stick v ~ Beta(a, b): Beta(Phi(x) | a, b) N(x | 0, 1).

    Thesis 6.1.1.
    """

    support = constraints.real

    def __init__(self, sticks: Beta) -> None:
        self.sticks = sticks
        self.a, self.b = sticks.concentration1, sticks.concentration0
        super().__init__(sticks.batch_shape)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        # v = g / (g + h) with g and h Gamma. Inverting the smaller of v and 1 - v never saturates.
        shape = self._extended_shape(sample_shape)
        g, h = (Gamma(c.double().expand(shape), 1.0).sample() for c in (self.a, self.b))
        depth = torch.special.ndtri((torch.minimum(g, h) / (g + h)).clamp(min=1e-300))
        return torch.where(g < h, depth, -depth).to(self.a.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        # Thresholds are few, so two operations in float64 are quicker than `log_probit`'s many.
        log_stop, log_pass = torch.special.log_ndtr(torch.stack([value, -value]).double()).to(value)
        log_beta = self.a.lgamma() + self.b.lgamma() - (self.a + self.b).lgamma()
        return (
            (self.a - 1) * log_stop + (self.b - 1) * log_pass - log_beta + log_normal_density(value)
        )


class GaussianLayer(LazyDistribution):
    """A layer's values at all N superpixels: N(0, A A' + diag(psi))."""

    support = constraints.real_vector

    def __init__(self, basis: Basis) -> None:
        self.basis = basis
        super().__init__(Size(), basis.noise.shape)

    def _normal(self) -> LowRankMultivariateNormal:
        loadings, noise = self.basis.loadings.double(), self.basis.noise.double()
        return LowRankMultivariateNormal(torch.zeros_like(noise), loadings, noise)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._normal().sample((*sample_shape, *self.batch_shape)).float()

    def log_prob(self, value: Tensor) -> Tensor:
        return self._normal().log_prob(value.double()).to(value.dtype)


class Choice(LazyDistribution):
    """A choice among `size` classes, whose log probabilities are worked out on demand."""

    has_enumerate_support = True

    def __init__(self, size: int, batch_shape: tuple[int, ...], device: torch.device) -> None:
        self.size, self.device = size, device
        super().__init__(Size(batch_shape))

    @property
    def logits(self) -> Tensor:
        """(..., size) normalised log probabilities."""
        raise NotImplementedError

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.size - 1)

    def _categorical(self) -> Categorical:
        return Categorical(logits=self.logits, validate_args=self._validate_args)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._categorical().expand(self.batch_shape).sample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._categorical().expand(self.batch_shape).log_prob(value)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        values = torch.arange(self.size, device=self.device).view(-1, *[1] * len(self.batch_shape))
        return values.expand(-1, *self.batch_shape) if expand else values


class StickBreaking(Choice):
    """Class k with probability v_k prod_l<k (1 - v_l), given (..., K-1) sticks."""

    def __init__(self, sticks: Tensor) -> None:
        self.sticks = sticks
        super().__init__(sticks.shape[-1] + 1, (*sticks.shape[:-1], 1), sticks.device)

    @property
    def logits(self) -> Tensor:
        sticks = self.sticks.unsqueeze(-2)
        return log_stick_weights(sticks.log(), torch.log1p(-sticks))


class FirstLayer(Choice):
    """The first layer u_k = A w_k + noise that lies under its threshold, the noise integrated out.

    Superpixel i stops at layer k with probability Phi((threshold_k - a_i w_k) / sqrt(psi_i)).
    Thresholds are (..., K-1) and weights (..., K-1, R).
    """

    def __init__(self, thresholds: Tensor, weights: Tensor, basis: Basis) -> None:
        self.thresholds, self.weights, self.basis = thresholds, weights, basis
        batch = broadcast_shape(thresholds.shape[:-1], weights.shape[:-2])
        super().__init__(thresholds.shape[-1] + 1, (*batch, len(basis.noise)), thresholds.device)

    @property
    def logits(self) -> Tensor:
        gaps = self.thresholds.unsqueeze(-2) - self.basis.loadings @ self.weights.mT
        return log_stick_weights(*log_probit(gaps * self.basis.noise.rsqrt()[:, None]))


class FirstUnderThreshold(Choice):
    """The first of the (..., K-1, N) layers that lies under its threshold: thesis equation 3.

    The label is a function of its parents, and a guide must use the same function. The two
    point masses then cancel in the ELBO (6.3.2), so `log_prob` leaves this one out.
    """

    def __init__(self, thresholds: Tensor, layers: Tensor) -> None:
        self.thresholds, self.layers = thresholds, layers
        batch = broadcast_shape(thresholds.shape[:-1], layers.shape[:-2])
        super().__init__(thresholds.shape[-1] + 1, (*batch, layers.shape[-1]), thresholds.device)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        passed = (self.layers >= self.thresholds.unsqueeze(-1)).cumprod(-2).sum(-2)
        return passed.expand(self._extended_shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.layers.new_zeros(broadcast_shape(value.shape, self.batch_shape))
