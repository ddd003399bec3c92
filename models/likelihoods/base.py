"""What a likelihood is: a density with priors, and what a conjugate one adds to that."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from pyro.distributions import Independent
from torch import Tensor

from dpyseg.preprocessing.checks import make_plain
from dpyseg.preprocessing.exclusion import lazy_property


@dataclass(frozen=True)
class Likelihood:
    """Subclass this and write `priors` and `density`. Its parameters take gradient steps.

    Examples
    --------
    >>> from pyro import distributions as dist
    >>> from dpyseg.models import DPY, Likelihood
    >>> class Laplace(Likelihood):
    ...     def priors(self, x):
    ...         return {"loc": dist.Normal(x.mean(0), x.std(0))}
    ...     def density(self, loc):
    ...         return dist.Laplace(loc, 0.1)
    >>> model = DPY(likelihoods={"bands": Laplace()})
    """

    #: What it can describe: "counts", "values", or None for either.
    describes: ClassVar[str | None] = None

    def __post_init__(self) -> None:
        make_plain(self)

    def priors(self, x: Tensor) -> dict[str, Any]:
        """The prior of each of one class's parameters, by name, given all the (N, D) data."""
        raise NotImplementedError(f"{type(self).__name__} must define priors(x)")

    def density(self, *arguments: Tensor, **parameters: Tensor) -> Any:
        """The Pyro distribution of a superpixel's D numbers, given its class's parameters."""
        raise NotImplementedError(f"{type(self).__name__} must define density(**parameters)")

    def log_density(self, parameters: dict[str, Tensor], x: Tensor, areas: Tensor) -> Tensor:
        """(..., N), given parameters that broadcast with the (N, D) data."""
        density = self.density(**parameters)
        return density.log_prob(x) if density.event_dim else density.log_prob(x).sum(-1)

    def draw(self, parameters: dict[str, Tensor], like: Tensor, areas: Tensor) -> Tensor:
        """New data, in the shape of `like`."""
        density = self.density(**parameters)
        return density.expand(like.shape[: like.ndim - density.event_dim]).sample()


@dataclass(frozen=True)
class ConjugateLikelihood(Likelihood, ABC):
    """An exponential family with a conjugate prior, whose updates have a closed form.

    Its densities are::

        ln p(x | theta) = statistics(x) . coefficients(theta) + log_base(x)
        ln p(theta)     = natural . coefficients(theta) - log_normaliser(natural) + ...

    So a class's posterior has the prior's natural parameters plus its superpixels' statistics.
    Its one parameter, theta, is called ``appearance``.
    """

    #: The class of the prior and of the posterior. The guide's parameters are its arguments.
    factor_type: ClassVar[Any]

    @abstractmethod
    def statistics(self, x: Tensor, areas: Tensor) -> Tensor:
        """(N, S) sufficient statistics of (N, D) data."""

    @abstractmethod
    def log_base(self, x: Tensor, areas: Tensor) -> Tensor:
        """(N,): the part of the log density that no parameter touches, in float64."""

    @abstractmethod
    def coefficients(self, appearance: Tensor) -> Tensor:
        """(..., S): what multiplies the statistics."""

    @abstractmethod
    def prior(self, totals: Tensor) -> Any:
        """The prior of one class, given the (S,) weighted statistics of all the data."""

    @abstractmethod
    def natural(self, *arguments: Tensor, **parameters: Tensor) -> Tensor:
        """(..., S) natural parameters, from the arguments of `factor_type`."""

    @abstractmethod
    def parameters(self, natural: Tensor) -> dict[str, Tensor]:
        """The reverse of `natural`."""

    @abstractmethod
    def expected_coefficients(self, natural: Tensor) -> Tensor:
        """(..., S): times the statistics, this gives the expected log density."""

    @abstractmethod
    def log_normaliser(self, natural: Tensor) -> Tensor:
        """(...,), up to a constant."""

    @abstractmethod
    def draw_count(self, statistics: Tensor) -> Tensor:
        """(...,): how many draws some statistics stand for."""

    @abstractmethod
    def profile(self, statistics: Tensor, prior: Tensor) -> Tensor:
        """(..., P): points, about 1 apart for unlike classes, by which k-means makes starts."""

    def log_density(self, parameters: dict[str, Tensor], x: Tensor, areas: Tensor) -> Tensor:
        coefficients = self.coefficients(parameters["appearance"])
        statistics = self.statistics(x, areas).to(coefficients.dtype)
        return torch.einsum("...s,...s->...", statistics, coefficients) + self.log_base(x, areas)

    def factor(self, parameters: dict[str, Tensor]) -> Any:
        """The distribution of theta, for a batch of classes."""
        factor = self.factor_type(**parameters)
        return factor.to_event(len(factor.batch_shape) - 1)

    def natural_of(self, prior: Any) -> Tensor | None:
        """A prior's natural parameters, or None if it is not conjugate."""
        base = prior.base_dist if isinstance(prior, Independent) else prior
        if type(base) is not self.factor_type:
            return None
        natural = self.natural(**{name: getattr(base, name) for name in base.arg_constraints})
        return natural.expand(*prior.batch_shape, -1)

    def divergence(self, natural: Tensor, prior: Tensor, expected: Tensor | None = None) -> Tensor:
        """KL from rows of natural parameters to their prior, summed in float64.

        `expected` saves working out their `expected_coefficients` again.
        """
        shared = prior.ndim == 2 and prior.stride(0) == 0  # one row that a plate has expanded
        q, p = natural.double(), (prior[:1] if shared else prior).double()
        products = (q - p) * (self.expected_coefficients(q) if expected is None else expected)
        return (self.log_normaliser(p) - self.log_normaliser(q) + products.sum(-1)).sum()


@dataclass(frozen=True)
class Blocks:
    """Several conjugate likelihoods, whose statistics and parameters stand side by side."""

    likelihoods: tuple[ConjugateLikelihood, ...]
    sizes: tuple[int, ...]  #: the number of statistics of each

    def split(self, *tables: Tensor) -> Iterator[tuple[Any, ...]]:
        """Each likelihood, with its columns of each table."""
        columns = (table.split_with_sizes(self.sizes, -1) if self.sizes else () for table in tables)
        return zip(self.likelihoods, *columns, strict=True)

    @lazy_property
    def _alike(self) -> bool:
        first = self.likelihoods[0]
        return len(set(self.sizes)) == 1 and all(own == first for own in self.likelihoods)

    def expected_coefficients(self, natural: Tensor) -> Tensor:
        return torch.cat([own.expected_coefficients(x) for own, x in self.split(natural)], -1)

    def log_normaliser(self, natural: Tensor) -> Tensor:
        if len(self.sizes) > 1 and self._alike:  # a search calls this often, so all go at once
            side_by_side = natural.unflatten(-1, (len(self.sizes), self.sizes[0]))
            return self.likelihoods[0].log_normaliser(side_by_side).sum(-1)
        zero = natural.new_zeros(natural.shape[:-1])
        return sum((own.log_normaliser(x) for own, x in self.split(natural)), zero)

    def divergence(self, natural: Tensor, prior: Tensor) -> float:
        return float(sum(own.divergence(q, p) for own, q, p in self.split(natural, prior)))

    def draw_count(self, statistics: Tensor) -> Tensor:
        """Summed over the likelihoods."""
        zero = statistics.new_zeros(statistics.shape[:-1])
        return sum((own.draw_count(x) for own, x in self.split(statistics)), zero)

    def profile(self, statistics: Tensor, prior: Tensor) -> Tensor:
        parts = [own.profile(x, p) for own, x, p in self.split(statistics, prior)]
        return torch.cat(parts, -1) / len(parts) ** 0.5
