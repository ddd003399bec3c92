"""What the guides of all segmentation models share: appearance, categories and their sticks."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Self

import pyro
import torch
from pyro.distributions import Beta, Categorical, constraints
from torch import Tensor

from dpyseg.guides.base import BaseGuide, SiteSampler, expected_log, prior_concentration
from dpyseg.guides.hyperparameters import HyperparameterFactor
from dpyseg.models.distributions import log_stick_weights
from dpyseg.models.tracing.reading import structure_of
from dpyseg.models.tracing.structure import (
    ImageStructure,
    Observation,
    Program,
    Site,
    Structure,
    reread,
)
from dpyseg.preprocessing.data import Data


def expected_log_weights(concentration: Tensor) -> Tensor:
    """(K,) E ln of the stick-breaking weights, under (K-1, 2) Beta parameters."""
    return log_stick_weights(*expected_log(concentration).unbind(-1))


def image_coefficients(image: ImageStructure, coefficients: Mapping[Site, Tensor]) -> Tensor:
    """(K, S): the expected coefficients of an image's observations, side by side."""
    classes = image.categories.prior.size if image.categories else image.size
    parts = [coefficients[each.appearance] for each in image.observations]
    return torch.cat([image.evidence.new_zeros(classes, 0), *parts], 1)


class Guide(BaseGuide, ABC):
    """A variational family for a model of the collection, and a Pyro program: call it on the data.

    q(theta) is conjugate, q(category sticks) Beta and q(category of a region) categorical. A
    subclass supplies the factors of each image's regions. Discrete sites are marked for
    enumeration, so use `TraceEnum_ELBO`.

    Hyperparameters get one Gaussian, and the other factors follow their draw. An added site that
    is tied to no other keeps its prior, and any other continuous one gets a Normal.
    """

    #: The distribution of the labels in the models that this family suits.
    label_prior: type
    _reading: tuple[Program, Data, Structure] | None = None
    _centred: tuple[Structure, list[float], Structure] | None = None

    @classmethod
    def suits(cls, structure: Structure) -> bool:
        return bool(structure.images) and all(
            image.sticks is None or type(image.labels.prior) is cls.label_prior
            for image in structure.images
        )

    def structure(self, data: Data) -> Structure:
        """The model's structure. Reading it once cannot make a guide wrong, only less apt."""
        if self._reading and self._reading[0] is self.model and self._reading[1] is data:
            return self._reading[2]
        return self.adopt(data, structure_of(self.model, data))

    def adopt(self, data: Data, structure: Structure) -> Structure:
        """Keep this reading of the model on this data."""
        if not self.suits(structure):
            raise ValueError(
                f"{type(self).__name__} does not suit this model: it needs "
                f"labels that follow {self.label_prior.__name__}"
            )
        self._reading = self.model, data, structure
        return structure

    def centred(
        self, data: Data, structure: Structure | None = None, model: Program | None = None
    ) -> Structure:
        """The structure at the present parameters, and at the centre of q(hyperparameters).

        These are the priors that the guide's own parameters belong to.
        """
        structure = structure or self.structure(data)
        if not (structure.params or structure.hyperparameters):
            return structure
        factor, store = HyperparameterFactor(self, structure), pyro.get_param_store()
        learned = [store[name].item() for name in structure.learned_numbers if name in store]
        place = [*factor.loc.tolist(), *learned]
        remember = len(learned) == len(structure.params) and not torch.is_grad_enabled()
        if remember and self._centred and self._centred[:2] == (structure, place):
            return self._centred[2]
        centred = reread(model or self.model, data, structure, factor.values(factor.loc))
        self._centred = (structure, place, centred) if remember else None
        return centred

    def __call__(self, data: Data) -> None:
        structure, guide = self.centred(data), self
        sample = SiteSampler(enumerate_choices=not structure.couplings)
        if values := HyperparameterFactor(self, structure).sample(sample):
            old, structure = structure, reread(self.model, data, structure, values)
            guide = self.carried(old, structure)
        self.sample_others(structure.gradient_sites, sample)
        for site in (structure.sites[name] for name in structure.unused):
            with sample.plates(site):
                pyro.sample(site.name, site.prior)
        for site, own in structure.appearances.items():
            if not site.observed:
                sample(site, own.likelihood.factor(guide.appearance(own)))
        if sticks := structure.category_sticks:
            sample(sticks, Beta(*guide.concentration(sticks).T))
        coefficients = guide.expected_coefficients(structure, guide.naturals(structure))
        for image in structure.images:
            log_likelihood = guide.log_likelihood(image, coefficients)
            log_likelihood = with_label_terms(log_likelihood, image, guide.messages(image))
            if image.categories:
                log_probs = guide.category_log_probs(image.categories)
                sample(image.categories, Categorical(logits=log_probs[:, None]))
            if image.sticks:
                guide.sample_regions(image, log_likelihood, sample)
            else:
                sample(image.labels, Categorical(logits=log_likelihood))

    @abstractmethod
    def sample_regions(
        self, image: ImageStructure, log_likelihood: Tensor, sample: SiteSampler
    ) -> None:
        """Sample an image's sticks, layers and labels, given (N, T) expected log likelihoods."""

    def carried(self, old: Structure, new: Structure) -> Self:
        """This guide, with its factors carried from the priors of one structure to another's."""
        guide, overrides = copy.copy(self), dict[str, Tensor]()
        for before, after in zip(old.appearances.values(), new.appearances.values(), strict=True):
            if not (before.appearance.observed or before.prior.equal(after.prior)):
                natural = before.likelihood.natural(**self.appearance(before))
                overrides |= appearance_params(before, natural - before.prior + after.prior)
        if old.category_sticks and new.category_sticks:
            overrides |= self.carried_sticks(old.category_sticks, new.category_sticks)
        for first, second in zip(old.images, new.images, strict=True):
            overrides |= self.carried_regions(first, second) if first.sticks else {}
        guide.overrides = overrides
        return guide

    def carried_regions(self, old: ImageStructure, new: ImageStructure) -> dict[str, Tensor]:
        """The parameters of an image's regions that should follow their priors. None has to."""
        return {}

    def carried_sticks(self, old: Site, new: Site) -> dict[str, Tensor]:
        change = prior_concentration(new) - prior_concentration(old)
        if not change.any():
            return {}
        return {f"{old.name}.concentration": (self.concentration(old) + change).clamp(min=1e-3)}

    def category_logits(self, site: Site) -> Tensor:
        """(T, K) parameters of q(region t has category k)."""
        zeros = site.value.new_zeros(len(site.value), site.prior.size, dtype=torch.float32)
        return self.param(site, "logits", zeros.normal_)

    def category_log_probs(self, site: Site) -> Tensor:
        if site.observed:
            each = torch.arange(site.prior.size, device=site.value.device)
            return (site.value != each).float() * -1e4
        return self.category_logits(site).log_softmax(-1)

    def expected_log_frequencies(self, image: ImageStructure) -> Tensor:
        """(K,): E ln of each category's stick-breaking weight."""
        if image.category_sticks is None:
            return torch.zeros(1, device=image.labels.value.device)
        return expected_log_weights(self.concentration(image.category_sticks))

    def appearance(self, own: Observation) -> dict[str, Tensor]:
        """The parameters of q(theta), as the likelihood's factor takes them."""

        start: dict[str, Tensor] = {}

        def near_prior(role: str) -> Tensor:  # classes that started out equal would never part
            if not start:
                rows = own.evidence[torch.randint(len(own.evidence), own.prior.shape[:1])]
                start.update(
                    own.likelihood.parameters(own.prior + rows * torch.rand_like(rows[:, :1]))
                )
            return start[role]

        return {
            role: self.param(own.appearance, role, partial(near_prior, role), entrywise(rule))
            for role, rule in own.likelihood.factor_type.arg_constraints.items()
        }

    def appearances(self, structure: Structure) -> dict[Site, dict[str, Tensor]]:
        """The parameters of each appearance that is not given."""
        return {
            s: self.appearance(own) for s, own in structure.appearances.items() if not s.observed
        }

    def naturals(
        self, structure: Structure, params: Mapping[Site, Mapping[str, Tensor]] | None = None
    ) -> dict[Site, Tensor]:
        """(K, S) natural parameters of q(theta), from those of `appearances`."""
        each = (params or self.appearances(structure)).items()
        return {site: structure.appearances[site].likelihood.natural(**own) for site, own in each}

    def expected_coefficients(
        self, structure: Structure, naturals: Mapping[Site, Tensor]
    ) -> dict[Site, Tensor]:
        """(K, S) for each appearance: for word counts, E ln theta."""
        return {
            site: own.likelihood.coefficients(site.value)
            if site.observed
            else own.likelihood.expected_coefficients(naturals[site])
            for site, own in structure.appearances.items()
        }

    def log_likelihood(self, image: ImageStructure, coefficients: dict[Site, Tensor]) -> Tensor:
        """(N, T): E ln p(x_i | region t) of the conjugate observations, less their constants."""
        table = image_coefficients(image, coefficients)
        if image.categories:
            table = self.category_log_probs(image.categories).exp().to(table) @ table
        return (image.evidence @ table.T).float()

    def messages(self, image: ImageStructure) -> Tensor | None:
        """(N, T): parameters that stand, in q(label), for the terms that have no closed form.

        At the optimum they are those terms' expectations under the other factors.
        """
        if not (image.cuts or image.random_terms):
            return None
        shape = len(image.labels.value), image.size
        return self.param(image.labels, "messages", lambda: torch.zeros(shape))


def with_label_terms(
    log_likelihood: Tensor, image: ImageStructure, messages: Tensor | None
) -> Tensor:
    """(N, T): the likelihood, and all else that q(label) counts."""
    return sum(image.potentials, log_likelihood if messages is None else log_likelihood + messages)


def appearance_params(own: Observation, natural: Tensor) -> dict[str, Tensor]:
    """A guide's parameters, by name, for given natural parameters of an appearance."""
    parameters = own.likelihood.parameters(natural).items()
    return {f"{own.appearance.name}.{role}": value.float() for role, value in parameters}


def entrywise(rule: constraints.Constraint) -> constraints.Constraint:
    return getattr(rule, "base_constraint", rule)
