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

from dpyseg.models.isolation import seeded
from dpyseg.models.likelihoods.counts import DIRICHLET
from dpyseg.models.tracing.structure import Program, Site

_numbers = itertools.count()


def unique_prefix() -> str:
    """A prefix for parameter names. Pyro would share the values of two that had the same name."""
    return f"dpyseg{next(_numbers)}:"


def expected_log(concentration: Tensor) -> Tensor:
    """E ln theta under Dirichlet(concentration)."""
    return DIRICHLET.expected_coefficients(concentration)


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
        #: Values that stand in for parameters, in a guide that is carried to other priors.
        self.overrides: Mapping[str, Tensor] = {}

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
        name = role if "." in role else f"{site.name}.{role}"  # a dotted role is of several sites
        if name in self.overrides:
            return self.overrides[name]

        def initial() -> Tensor:
            value = self.initial[name] if name in self.initial else default()
            return value.detach().to(site.value.device, torch.float32, copy=True)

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
                sample(site, transformed_normal(site, *self.normal(site)))

    def normal(self, site: Site) -> tuple[Tensor, Tensor]:
        """The means and standard deviations of an added site, mapped to the whole real line."""

        def zeros() -> Tensor:
            return torch.zeros_like(biject_to(site.prior.support).inv(site.value))

        loc = self.param(site, "loc", zeros)
        return loc, self.param(site, "scale", lambda: zeros() + 0.1, constraints.positive)


def transformed_normal(site: Site, loc: Tensor, scale: Tensor) -> TransformedDistribution:
    """A Normal, mapped from the real line to a site's support."""
    transform = biject_to(site.prior.support).with_cache()
    events = site.prior.event_dim + transform.domain.event_dim - transform.codomain.event_dim
    return TransformedDistribution(Normal(loc, scale).to_event(events), transform)


def prior_normal(site: Site) -> tuple[Tensor, Tensor]:
    """The means and standard deviations, on the real line, that match a prior's quartiles."""
    with seeded(0):
        draws = biject_to(site.prior.support).inv(site.prior.sample((255,))).float()
    low, median, high = draws.sort(0).values[[63, 127, 191]]
    return median, ((high - low) / 1.35).clamp(1e-6, 1e6)
