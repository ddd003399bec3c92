"""The conjugate likelihoods of counts: Dirichlet-multinomial and Gamma-Poisson."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from pyro.distributions import Dirichlet, Gamma, TorchDistribution
from torch import Tensor

from dpyseg.models.distributions import draw_counts, log_multinomial_coefficient
from dpyseg.models.likelihoods.base import ConjugateLikelihood
from dpyseg.models.likelihoods.log_gamma import summed_log_gamma
from dpyseg.preprocessing.checks import check_positive


def check_data_share(value: float) -> None:
    if not 0 <= value <= 10:
        raise ValueError(f"data_share must lie in [0, 10], not {value!r}")


@dataclass(frozen=True)
class _Counts(ConjugateLikelihood):
    concentration: float = 3.0  #: the prior's pseudo-counts for an average word
    adaptation: float = 0.5  #: the share of them that follows the data's word frequencies
    data_share: float = 0.0  #: further pseudo-counts, as a share of the data's weighted counts
    describes: ClassVar[str | None] = "counts"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("concentration", self.concentration)
        if not 0 <= self.adaptation < 1:
            raise ValueError(f"adaptation must lie in [0, 1), not {self.adaptation!r}")
        check_data_share(self.data_share)

    def _pseudo_counts(self, totals: Tensor) -> Tensor:
        relative = (totals + 1e-9) / (totals + 1e-9).mean()
        mass = self.concentration + self.data_share * totals.mean()
        return mass * (1 + self.adaptation * (relative - 1))


@dataclass(frozen=True)
class Appearance(_Counts):
    """The Dirichlet-multinomial likelihood, which is the default for counts.

    For one class::

        theta ~ Dirichlet(rho)        x_i ~ Mult(theta), given its total

    The mass of rho is `concentration` per word, plus `data_share` of the data's weighted counts.
    The share `adaptation` of that mass follows the data's word frequencies; the rest is uniform.

    Real categories are not multinomial, so under a fixed prior ever more data splits them ever
    finer. A prior that grows with the data keeps their breadth the same at any size.
    """

    factor_type: ClassVar[Any] = Dirichlet

    def statistics(self, x: Tensor, areas: Tensor) -> Tensor:
        return x

    def log_base(self, x: Tensor, areas: Tensor) -> Tensor:
        return log_multinomial_coefficient(x)

    def coefficients(self, appearance: Tensor) -> Tensor:
        return appearance.clamp(min=1e-37).log()

    def draw(self, parameters: dict[str, Tensor], like: Tensor, areas: Tensor) -> Tensor:
        return draw_counts(like.sum(-1), parameters["appearance"], like.shape)

    def prior(self, totals: Tensor) -> Dirichlet:
        """The prior of one class's word probabilities, given the data's (V,) weighted counts."""
        return Dirichlet(self._pseudo_counts(totals))

    def natural(self, concentration: Tensor) -> Tensor:  # type: ignore[override]
        return concentration

    def parameters(self, natural: Tensor) -> dict[str, Tensor]:
        return {"concentration": natural}

    def expected_coefficients(self, natural: Tensor) -> Tensor:
        return natural.digamma() - natural.sum(-1, keepdim=True).digamma()

    def log_normaliser(self, natural: Tensor) -> Tensor:
        return summed_log_gamma(natural) - natural.sum(-1).lgamma()

    def draw_count(self, statistics: Tensor) -> Tensor:
        return statistics.sum(-1)

    def profile(self, statistics: Tensor, prior: Tensor) -> Tensor:
        """Roots of shares, between which the distance is Hellinger's."""
        return (statistics / statistics.sum(-1, keepdim=True).clamp(min=1e-12)).sqrt()


#: The algebra of every Dirichlet factor, and so of every Beta factor, which has two columns.
DIRICHLET = Appearance()


@dataclass(frozen=True)
class Poisson(_Counts):
    """The Gamma-Poisson likelihood, for counts whose totals also tell classes apart.

    For one class::

        theta_v ~ Gamma(rho_v, b)     x_iv ~ Poisson(area_i theta_v)

    rho is that of `Appearance`, and b makes the prior's total rate the data's.
    """

    per_area: bool = True  #: False if a larger superpixel is not expected to have more counts
    factor_type: ClassVar[Any] = Gamma

    def _exposure(self, areas: Tensor) -> Tensor:
        return (areas if self.per_area else torch.ones_like(areas))[:, None]

    def statistics(self, x: Tensor, areas: Tensor) -> Tensor:
        return torch.cat([x, self._exposure(areas).expand_as(x)], -1)

    def log_base(self, x: Tensor, areas: Tensor) -> Tensor:
        x = x.double()
        return (x * self._exposure(areas).log() - (x + 1).lgamma()).sum(-1)

    def coefficients(self, appearance: Tensor) -> Tensor:
        return torch.cat([appearance.clamp(min=1e-37).log(), -appearance], -1)

    def draw(self, parameters: dict[str, Tensor], like: Tensor, areas: Tensor) -> Tensor:
        return torch.poisson((parameters["appearance"] * self._exposure(areas)).expand_as(like))

    def prior(self, totals: Tensor) -> TorchDistribution:
        counts, exposure = totals.chunk(2)
        shape = self._pseudo_counts(counts)
        return Gamma(shape, shape.sum() * exposure / counts.sum().clamp(min=1e-3)).to_event(1)

    def natural(self, concentration: Tensor, rate: Tensor) -> Tensor:  # type: ignore[override]
        return torch.cat([concentration, rate], -1)

    def parameters(self, natural: Tensor) -> dict[str, Tensor]:
        return dict(zip(("concentration", "rate"), natural.chunk(2, -1), strict=True))

    def expected_coefficients(self, natural: Tensor) -> Tensor:
        shape, rate = natural.chunk(2, -1)
        return torch.cat([shape.digamma() - rate.log(), -shape / rate], -1)

    def log_normaliser(self, natural: Tensor) -> Tensor:
        shape, rate = natural.chunk(2, -1)
        return (shape.lgamma() - shape * rate.log()).sum(-1)

    def draw_count(self, statistics: Tensor) -> Tensor:
        counts, exposure = statistics.chunk(2, -1)
        return counts.sum(-1) + 0.01 * exposure[..., 0]  # seeing nothing is evidence too

    def profile(self, statistics: Tensor, prior: Tensor) -> Tensor:
        """Roots of rates, relative to the prior's total rate."""
        (counts, exposure), (shape, rate) = statistics.chunk(2, -1), prior.chunk(2, -1)
        return (counts / exposure.clamp(min=1e-12) / (shape / rate).sum(-1)).sqrt()
