"""The factors that all guides share: appearance, categories and their sticks."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Self

import pyro
import torch
from pyro.distributions import (
    Beta,
    Categorical,
    Dirichlet,
    Normal,
    TransformedDistribution,
    constraints,
)
from torch import Tensor
from torch.distributions import biject_to

from dpyseg.models.distributions import log_stick_weights
from dpyseg.models.reading import structure_of
from dpyseg.models.structure import ImageStructure, Program, Site, Structure
from dpyseg.preprocessing.data import Data

_numbers = itertools.count()


def unique_prefix() -> str:
    """A prefix for parameter names. Pyro would share the values of two that had the same name."""
    return f"dpyseg{next(_numbers)}:"


def expected_log(concentration: Tensor) -> Tensor:
    """E ln theta under Dirichlet(concentration)."""
    return concentration.digamma() - concentration.sum(-1, keepdim=True).digamma()


def expected_log_weights(concentration: Tensor) -> Tensor:
    """(K,) E ln of the stick-breaking weights, under (K-1, 2) Beta parameters."""
    return log_stick_weights(*expected_log(concentration).unbind(-1))


def prior_concentration(site: Site) -> Tensor:
    """The parameters of a Dirichlet prior, or of Beta sticks as (K-1, 2). Flat for other priors."""
    if isinstance(site.prior, Beta):
        return torch.stack([site.prior.concentration1, site.prior.concentration0], -1)
    if isinstance(site.prior, Dirichlet):
        return site.prior.concentration
    return site.value.new_ones(site.value.shape if site.prior.event_dim else (len(site.value), 2))


class Sampler:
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
        with self.plates(site):
            return pyro.sample(
                site.name, distribution, infer={"enumerate": "parallel"} if summed else {}
            )


class Guide(ABC):
    """A variational family for a model of the collection, and a Pyro program: call it on the data.

    q(theta) is Dirichlet, q(category sticks) Beta and q(category of a region) categorical. A
    subclass supplies the factors of each image's regions. Discrete sites are marked for
    enumeration, so use `TraceEnum_ELBO`. A continuous site that a user has added gets a Normal.

    A parameter is named after its site, as in ``colour_appearance.concentration``, behind a
    prefix that keeps this guide apart from all others in Pyro's store.
    """

    #: The distribution of the labels in the models that this family suits.
    label_prior: type

    def __init__(self, model: Program) -> None:
        self.model = model
        self.prefix = unique_prefix()
        self._reading: tuple[Data, Structure] | None = None
        self.initial: Mapping[str, Tensor] = {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r})"

    def starting_at(self, params: Mapping[str, Tensor], model: Program | None = None) -> Self:
        """A separate guide of the same family, whose parameters start at these values."""
        guide = copy.copy(self)
        guide.prefix, guide.initial, guide.model = unique_prefix(), params, model or self.model
        guide._reading = self._reading if guide.model is self.model else None
        return guide

    @classmethod
    def suits(cls, structure: Structure) -> bool:
        return bool(structure.images) and all(
            image.sticks is None or type(image.labels.prior) is cls.label_prior
            for image in structure.images
        )

    def structure(self, data: Data) -> Structure:
        """The model's structure. Reading it once cannot make a guide wrong, only less apt."""
        if self._reading and self._reading[0] is data:
            return self._reading[1]
        structure = structure_of(self.model, data)
        if not self.suits(structure):
            raise ValueError(
                f"{type(self).__name__} does not suit this model: it needs histograms observed "
                f"through labels that follow {self.label_prior.__name__}"
            )
        self._reading = None if structure.learned else (data, structure)
        return structure

    def __call__(self, data: Data) -> None:
        structure = self.structure(data)
        sample = Sampler(enumerate_choices=not structure.couplings)
        for site in structure.others:
            if not (site.observed or site.prior.has_enumerate_support):
                sample(site, self._unconstrained_normal(site))
        for site in structure.appearances:
            sample(site, Dirichlet(self.concentration(site)))
        if structure.category_sticks:
            sample(
                structure.category_sticks, Beta(*self.concentration(structure.category_sticks).T)
            )
        log_words = self.expected_log_words(structure)
        for image in structure.images:
            log_likelihood = self.log_likelihood(image, log_words)
            if image.categories:
                log_probs = self.category_log_probs(image.categories)
                sample(image.categories, Categorical(logits=log_probs[:, None]))
            if image.sticks:
                self.sample_regions(image, log_likelihood, sample)
            else:
                sample(image.labels, Categorical(logits=log_likelihood))

    @abstractmethod
    def sample_regions(
        self, image: ImageStructure, log_likelihood: Tensor, sample: Sampler
    ) -> None:
        """Sample an image's sticks, layers and labels, given (N, T) expected log likelihoods."""

    def param(
        self,
        site: Site,
        role: str,
        default: Callable[[], Tensor],
        constraint: constraints.Constraint = constraints.real,
    ) -> Tensor:
        name = f"{site.name}.{role}"

        def initial() -> Tensor:
            return (self.initial[name] if name in self.initial else default()).detach().clone()

        return pyro.param(self.prefix + name, initial, constraint)

    def concentration(self, site: Site) -> Tensor:
        """(K, V) parameters of a Dirichlet factor, or (K-1, 2) of a Beta factor."""

        def near_prior() -> Tensor:  # classes that started out equal would never part
            prior = prior_concentration(site)
            return prior + torch.rand_like(prior)

        return self.param(site, "concentration", near_prior, constraints.positive)

    def category_logits(self, site: Site) -> Tensor:
        """(T, K) parameters of q(region t has category k)."""
        shape, device = (len(site.value), site.prior.size), site.value.device
        return self.param(
            site, "logits", lambda: torch.randn(shape, dtype=torch.float32, device=device)
        )

    def category_log_probs(self, site: Site) -> Tensor:
        if site.observed:
            return (
                site.value != torch.arange(site.prior.size, device=site.value.device)
            ).float() * -1e4
        return self.category_logits(site).log_softmax(-1)

    def expected_log_frequencies(self, image: ImageStructure) -> Tensor:
        """(K,): E ln of each category's stick-breaking weight."""
        if image.category_sticks is None:
            return torch.zeros(1, device=image.labels.value.device)
        return expected_log_weights(self.concentration(image.category_sticks))

    def expected_log_words(self, structure: Structure) -> dict[Site, Tensor]:
        """(K, V): E ln theta for each appearance site."""
        return {
            site: site.value.clamp(min=1e-37).log()
            if site.observed
            else expected_log(self.concentration(site))
            for site in structure.appearances
        }

    def log_likelihood(self, image: ImageStructure, log_words: dict[Site, Tensor]) -> Tensor:
        """(N, T): E ln p(x_i | region t), without the multinomial coefficients."""
        evidence = torch.cat([histogram.evidence for histogram in image.histograms], 1)
        words = torch.cat([log_words[histogram.appearance] for histogram in image.histograms], 1)
        if image.categories:
            words = self.category_log_probs(image.categories).exp() @ words
        return sum(image.potentials, evidence @ words.T)

    def _unconstrained_normal(self, site: Site) -> TransformedDistribution:
        transform = biject_to(site.prior.support)
        zeros = torch.zeros_like(transform.inv(site.value))
        loc = self.param(site, "loc", lambda: zeros)
        scale = self.param(site, "scale", lambda: zeros + 0.1, constraints.positive)
        events = site.prior.event_dim + transform.domain.event_dim - transform.codomain.event_dim
        return TransformedDistribution(Normal(loc, scale).to_event(events), transform)
