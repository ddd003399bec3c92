"""The Gaussian likelihood with unknown mean and covariance.

The D columns form B independent groups of d: D groups of one if the covariance is diagonal, and
one group of D if it is full. So one set of equations serves both. Statistics are float64, because
a variance is the small difference of two large sums.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from pyro.distributions import Gamma, constraints
from torch import Tensor

from dpyseg.models.distributions import LazyDistribution
from dpyseg.models.likelihoods.base import ConjugateLikelihood
from dpyseg.models.likelihoods.counts import check_data_share
from dpyseg.preprocessing.checks import check_positive

MOST_FULL_COLUMNS = 64


def _outer(x: Tensor) -> Tensor:
    return x[..., :, None] * x[..., None, :]


def _packed(first: Tensor, second: Tensor, vector: Tensor, matrix: Tensor) -> Tensor:
    """(..., B), (..., B), (..., B, d) and (..., B, d, d), side by side as (..., S)."""
    return torch.cat([first[..., None], second[..., None], vector, matrix.flatten(-2)], -1).flatten(
        -2
    )


def _half_log_determinant(tril: Tensor) -> Tensor:
    return tril.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def _shapes(concentration: Tensor, size: int) -> Tensor:
    """(..., d): the shapes of the Gamma variables in Bartlett's decomposition of a Wishart."""
    return concentration[..., None] + torch.arange(size - 1, -1, -1).to(concentration) / 2


def _mean_and_precision(appearance: Tensor) -> tuple[Tensor, Tensor]:
    """From (..., 1 + d, D) to (..., B, d) and (..., B, d, d)."""
    groups = appearance.double().unflatten(-1, (-1, appearance.shape[-2] - 1)).movedim(-3, -2)
    return groups[..., 0, :], groups[..., 1:, :]


class NormalWishart(LazyDistribution):
    """For each group, precision ~ Wishart and mean ~ N(loc, (count precision)^-1).

    A value is (1 + d, D): the mean, and below it the groups' precision matrices side by side. With
    d = 1 the precision is Gamma(concentration, rate_tril^2).
    """

    has_rsample = True
    arg_constraints = {
        "loc": constraints.real,  # (..., B, d)
        "count": constraints.positive,  # (..., B)
        "concentration": constraints.positive,  # (..., B)
        "rate_tril": constraints.lower_cholesky,  # (..., B, d, d)
    }

    def __init__(
        self, loc: Tensor, count: Tensor, concentration: Tensor, rate_tril: Tensor
    ) -> None:
        self.loc, self.count, self.concentration = loc, count, concentration
        self.rate_tril = rate_tril
        groups, size = loc.shape[-2:]
        super().__init__(loc.shape[:-2], torch.Size((1 + size, groups * size)), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        if self.loc.shape[-1] > 1:  # no bijection leads to the positive definite matrices
            return constraints.dependent(event_dim=2)
        return constraints.independent(
            constraints.stack([constraints.real, constraints.positive], -2), 2
        )

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        shape = (*sample_shape, *self.batch_shape, *self.loc.shape[-2:])
        tril, size = self.rate_tril.double(), shape[-1]
        diagonal = Gamma(_shapes(self.concentration.double(), size).expand(shape), 1.0).rsample()
        noise = tril.new_empty(*shape, size).normal_(0, 0.5**0.5).tril(-1)
        bartlett = noise + diagonal.sqrt().diag_embed()
        root = torch.linalg.solve_triangular(tril.mT, bartlett, upper=True)
        white = tril.new_empty(*shape, 1).normal_()
        offset = tril @ torch.linalg.solve_triangular(bartlett.mT, white, upper=True)
        mean = self.loc + offset[..., 0] * self.count.rsqrt()[..., None]
        groups = torch.cat([mean[..., None, :], root @ root.mT], -2)
        return groups.movedim(-2, -3).flatten(-2).float()

    def log_prob(self, value: Tensor) -> Tensor:
        groups, size = self.loc.shape[-2:]
        family = Gaussian("diagonal" if size == 1 else "full")
        natural = family.natural(self.loc, self.count, self.concentration, self.rate_tril)
        constant = size / 2 * math.log(2 * math.pi) + size * (size - 1) / 4 * math.log(math.pi)
        exponent = (natural * family.coefficients(value)).sum(-1)
        return (exponent - family.log_normaliser(natural) - groups * constant).float()


@dataclass(frozen=True)
class Gaussian(ConjugateLikelihood):
    """Real values that scatter around their class's mean. This is the default for values.

    For one class::

        (mean, precision) ~ NormalWishart        x_i ~ N(mean, precision^-1)

    The prior is centred on the data and follows its scale, so the units of each column do not
    matter unless you give a `variance`. A class's ``appearance`` is its mean above its precision:
    (2, D), or (1 + D, D).
    """

    covariance: str = "diagonal"  #: or "full"
    spread: float = 0.2  #: the variance expected within a class, as a share of the data's
    concentration: float = 3.0  #: how many draws that expectation is worth
    data_share: float = 0.0  #: further draws, as a share of the data's, as in `Appearance`
    #: The variance expected within a class, in the values' own units. The data's scale is then
    #: ignored, and `spread` is the ratio of this to the variance of the classes' means.
    variance: float | None = None
    describes: ClassVar[str | None] = "values"
    factor_type: ClassVar[Any] = NormalWishart

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.covariance not in ("diagonal", "full"):
            raise ValueError(f"covariance must be 'diagonal' or 'full', not {self.covariance!r}")
        check_positive("spread", self.spread)
        check_positive("concentration", self.concentration)
        check_data_share(self.data_share)
        if self.variance is not None:
            check_positive("variance", self.variance)

    def _unpacked(self, table: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        size = 1 if self.covariance == "diagonal" else math.isqrt(table.shape[-1] - 2)
        rows = table.double().unflatten(-1, (-1, 2 + size + size**2))
        matrix = rows[..., 2 + size :].unflatten(-1, (size, size))
        return rows[..., 0], rows[..., 1], rows[..., 2 : 2 + size], matrix

    def statistics(self, x: Tensor, areas: Tensor) -> Tensor:
        if self.covariance == "full" and x.shape[-1] > MOST_FULL_COLUMNS:
            raise ValueError(
                f"a full covariance takes up to {MOST_FULL_COLUMNS} columns, not {x.shape[-1]}: "
                "use a diagonal one, or the leading principal components"
            )
        groups = x.double().unsqueeze(-1 if self.covariance == "diagonal" else -2)
        ones = torch.ones_like(groups[..., 0])
        return _packed(ones, ones, groups, _outer(groups))

    def log_base(self, x: Tensor, areas: Tensor) -> Tensor:
        return torch.full_like(
            x[..., 0], -x.shape[-1] / 2 * math.log(2 * math.pi), dtype=torch.float64
        )

    def coefficients(self, appearance: Tensor) -> Tensor:
        mean, precision = _mean_and_precision(appearance)
        return self._coefficients(mean, precision, precision.slogdet().logabsdet, 0)

    def _coefficients(self, mean: Tensor, precision: Tensor, log_det: Tensor, extra: Any) -> Tensor:
        pull = (precision * mean[..., None, :]).sum(-1)
        return _packed(log_det / 2, -((mean * pull).sum(-1) + extra) / 2, pull, -precision / 2)

    def draw(self, parameters: dict[str, Tensor], like: Tensor, areas: Tensor) -> Tensor:
        mean, precision = _mean_and_precision(parameters["appearance"])
        white = mean.new_empty(*like.shape[:-1], *mean.shape[-2:], 1).normal_()
        offset = torch.linalg.solve_triangular(
            torch.linalg.cholesky(precision).mT, white, upper=True
        )
        return (mean + offset[..., 0]).flatten(-2).float()

    def prior(self, totals: Tensor) -> NormalWishart:
        draws, _, sums, products = self._unpacked(totals)
        mean = sums / draws[:, None]
        variance = products.diagonal(dim1=1, dim2=2) / draws[:, None] - mean.square()
        constant = variance <= 1e-12 * mean.square()  # such a column says nothing, at any scale
        variance = torch.where(constant, mean.square() + 1, variance)
        if self.variance is not None:
            variance = torch.full_like(variance, self.variance / self.spread)
        shape = (self.concentration + self.data_share * draws) / 2
        rate = (shape[:, None] + (mean.shape[1] - 1) / 2) * self.spread * variance
        parts = mean, torch.full_like(draws, self.spread), shape, rate.sqrt().diag_embed()
        return NormalWishart(*(part.float() for part in parts))

    def natural(  # type: ignore[override]
        self, loc: Tensor, count: Tensor, concentration: Tensor, rate_tril: Tensor
    ) -> Tensor:
        loc, count, tril = loc.double(), count.double(), rate_tril.double()
        products = 2 * tril @ tril.mT + count[..., None, None] * _outer(loc)
        return _packed(2 * concentration.double() - 1, count, count[..., None] * loc, products)

    def parameters(self, natural: Tensor) -> dict[str, Tensor]:
        first, count, sums, products = self._unpacked(natural)
        loc = sums / count[..., None]
        rate = (products - count[..., None, None] * _outer(loc)) / 2
        tril = rate.sqrt() if loc.shape[-1] == 1 else torch.linalg.cholesky(rate)
        return {"loc": loc, "count": count, "concentration": (first + 1) / 2, "rate_tril": tril}

    def expected_coefficients(self, natural: Tensor) -> Tensor:
        loc, count, concentration, tril = self.parameters(natural).values()
        size = loc.shape[-1]
        shapes = _shapes(concentration, size)
        inverse = tril**-2 if size == 1 else torch.cholesky_inverse(tril)
        log_det = shapes.digamma().sum(-1) - 2 * _half_log_determinant(tril)
        return self._coefficients(loc, shapes[..., :1, None] * inverse, log_det, size / count)

    def log_normaliser(self, natural: Tensor) -> Tensor:
        loc, count, concentration, tril = self.parameters(natural).values()
        shapes = _shapes(concentration, loc.shape[-1])
        wishart = shapes.lgamma().sum(-1) - 2 * shapes[..., 0] * _half_log_determinant(tril)
        return (wishart - loc.shape[-1] / 2 * count.log()).sum(-1)

    def draw_count(self, statistics: Tensor) -> Tensor:
        return statistics[..., 0]

    def profile(self, statistics: Tensor, prior: Tensor) -> Tensor:
        """Means, in units of the data's spread."""
        (draws, _, sums, _), own = self._unpacked(statistics), self.parameters(prior)
        offsets = (sums - draws[..., None] * own["loc"]) / draws[..., None].clamp(min=1e-12)
        shapes = _shapes(own["concentration"], sums.shape[-1])[..., :1]
        variance = own["rate_tril"].square().sum(-1) / shapes / self.spread
        return (offsets * (2 * variance.numel() * variance).rsqrt()).flatten(-2)
