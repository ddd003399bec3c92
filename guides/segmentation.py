"""What the guides of all segmentation models share: appearance, categories and their sticks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from pyro.distributions import Beta, Categorical, Dirichlet
from torch import Tensor

from dpyseg.guides.base import BaseGuide, SiteSampler, expected_log
from dpyseg.models.distributions import log_stick_weights
from dpyseg.models.tracing.reading import structure_of
from dpyseg.models.tracing.structure import ImageStructure, Program, Site, Structure
from dpyseg.preprocessing.data import Data


def expected_log_weights(concentration: Tensor) -> Tensor:
    """(K,) E ln of the stick-breaking weights, under (K-1, 2) Beta parameters."""
    return log_stick_weights(*expected_log(concentration).unbind(-1))


def image_log_words(image: ImageStructure, log_words: Mapping[Site, Tensor]) -> Tensor:
    """(K, V): E ln theta of the histograms that an image observes, side by side."""
    return torch.cat([log_words[histogram.appearance] for histogram in image.histograms], 1)


class Guide(BaseGuide, ABC):
    """A variational family for a model of the collection, and a Pyro program: call it on the data.

    q(theta) is Dirichlet, q(category sticks) Beta and q(category of a region) categorical. A
    subclass supplies the factors of each image's regions. Discrete sites are marked for
    enumeration, so use `TraceEnum_ELBO`. A continuous site that a user has added gets a Normal.
    """

    #: The distribution of the labels in the models that this family suits.
    label_prior: type
    _reading: tuple[Program, Data, Structure] | None = None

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
        structure = structure_of(self.model, data)
        if not self.suits(structure):
            raise ValueError(
                f"{type(self).__name__} does not suit this model: it needs histograms observed "
                f"through labels that follow {self.label_prior.__name__}"
            )
        self._reading = None if structure.learned else (self.model, data, structure)
        return structure

    def __call__(self, data: Data) -> None:
        structure = self.structure(data)
        sample = SiteSampler(enumerate_choices=not structure.couplings)
        self.sample_others(structure.others, sample)
        for site in structure.appearances:
            sample(site, Dirichlet(self.concentration(site)))
        if sticks := structure.category_sticks:
            sample(sticks, Beta(*self.concentration(sticks).T))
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
        self, image: ImageStructure, log_likelihood: Tensor, sample: SiteSampler
    ) -> None:
        """Sample an image's sticks, layers and labels, given (N, T) expected log likelihoods."""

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

    def expected_log_words(
        self, structure: Structure, known: Mapping[Site, Tensor] | None = None
    ) -> dict[Site, Tensor]:
        """(K, V): E ln theta for each appearance site. Some concentrations may be `known`."""
        return {
            site: site.value.clamp(min=1e-37).log()
            if site.observed
            else expected_log(known[site] if known and site in known else self.concentration(site))
            for site in structure.appearances
        }

    def log_likelihood(self, image: ImageStructure, log_words: dict[Site, Tensor]) -> Tensor:
        """(N, T): E ln p(x_i | region t), without the multinomial coefficients."""
        words = image_log_words(image, log_words)
        if image.categories:
            words = self.category_log_probs(image.categories).exp() @ words
        return sum(image.potentials, image.evidence @ words.T)
