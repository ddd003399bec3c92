"""What every guide has: parameters under names of its own, and Dirichlet factors."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Self

import pyro
import torch
from pyro.distributions import Beta, Dirichlet, Normal, TransformedDistribution, constraints
from torch import Tensor
from torch.distributions import biject_to

from dpyseg.models.tracing.structure import Program, Site

_numbers = itertools.count()


def unique_prefix() -> str:
    """A prefix for parameter names. Pyro would share the values of two that had the same name."""
    return f"dpyseg{next(_numbers)}:"


def expected_log(concentration: Tensor) -> Tensor:
    """E ln theta under Dirichlet(concentration)."""
    return concentration.digamma() - concentration.sum(-1, keepdim=True).digamma()


def dirichlet_mean(concentration: Tensor) -> Tensor:
    return concentration / concentration.sum(-1, keepdim=True)


def prior_concentration(site: Site) -> Tensor:
    """The parameters of a Dirichlet prior, or of Beta sticks as (K-1, 2). Flat for other priors."""
    if isinstance(site.prior, Beta):
        return torch.stack([site.prior.concentration1, site.prior.concentration0], -1)
    if isinstance(site.prior, Dirichlet):
        return site.prior.concentration
    return site.value.new_ones(site.value.shape if site.prior.event_dim else (len(site.value), 2))


class SiteSampler:
    """Samples a model's sites in the model's own plates, leaving out those that it observes."""

    def __init__(self, enumerate_choices: bool) -> None:
        self._enumerate_choices = enumerate_choices
        self._plates: dict[str, pyro.plate] = {}

    def plates(self, site: Site) -> ExitStack:
        stack = ExitStack()
        for frame in site.plates:
            if frame.name not in self._plates:
                self._plates[frame.name] = pyro.plate(frame.name, frame.size, dim=frame.dim)
            stack.enter_context(self._plates[frame.name])
        return stack

    def __call__(self, site: Site, distribution: Any) -> Tensor:
        if site.observed:
            return site.value
        summed = self._enumerate_choices and distribution.has_enumerate_support
        infer: Any = {"enumerate": "parallel"} if summed else {}
        with self.plates(site):
            return pyro.sample(site.name, distribution, infer=infer)


class BaseGuide(ABC):
    """A guide of the collection.

    A parameter is named after its site, as in ``colour_appearance.concentration``, behind a
    prefix that keeps this guide apart from all others in Pyro's store.
    """

    def __init__(self, model: Program) -> None:
        self.model = model
        self.prefix = unique_prefix()
        self.initial: Mapping[str, Tensor] = {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r})"

    @abstractmethod
    def __call__(self, data: Any) -> None: ...

    @abstractmethod
    def structure(self, data: Any) -> Any:
        """The model's sites by their parts. Raises `ValueError` if the guide does not suit it."""

    def starting_at(self, params: Mapping[str, Tensor], model: Program | None = None) -> Self:
        """A separate guide of the same family, whose parameters start at these values."""
        guide = copy.copy(self)
        guide.prefix, guide.initial, guide.model = unique_prefix(), params, model or self.model
        return guide

    def param(
        self,
        site: Site,
        role: str,
        default: Callable[[], Tensor],
        constraint: constraints.Constraint = constraints.real,
    ) -> Tensor:
        name = f"{site.name}.{role}"

        def initial() -> Tensor:
            value = self.initial[name] if name in self.initial else default()
            return value.detach().to(site.value.device, copy=True)

        return pyro.param(self.prefix + name, initial, constraint)

    def concentration(self, site: Site) -> Tensor:
        """(K, V) parameters of a Dirichlet factor, or (K-1, 2) of a Beta factor."""

        def near_prior() -> Tensor:  # classes that started out equal would never part
            prior = prior_concentration(site)
            return prior + torch.rand_like(prior)

        return self.param(site, "concentration", near_prior, constraints.positive)

    def sample_others(self, sites: Iterable[Site], sample: SiteSampler) -> None:
        """Give a Normal to each continuous site that a user has added."""
        for site in sites:
            if not (site.observed or site.prior.has_enumerate_support):
                sample(site, self._unconstrained_normal(site))

    def _unconstrained_normal(self, site: Site) -> TransformedDistribution:
        transform = biject_to(site.prior.support)
        zeros = torch.zeros_like(transform.inv(site.value))
        loc = self.param(site, "loc", lambda: zeros)
        scale = self.param(site, "scale", lambda: zeros + 0.1, constraints.positive)
        events = site.prior.event_dim + transform.domain.event_dim - transform.codomain.event_dim
        return TransformedDistribution(Normal(loc, scale).to_event(events), transform)
