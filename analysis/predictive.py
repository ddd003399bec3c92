"""Draws from a fit, each with what the model makes of it."""

from dataclasses import dataclass

import numpy as np
import torch
from pyro import poutine
from pyro.distributions import DirichletMultinomial
from torch import Tensor
from torch.nn import functional as F

from dpyseg.inference.draws import draw
from dpyseg.inference.record import Fit
from dpyseg.models.distributions import FirstUnderThreshold, draw_counts
from dpyseg.models.isolation import isolated
from dpyseg.models.likelihoods.base import Likelihood
from dpyseg.models.likelihoods.counts import Appearance
from dpyseg.models.likelihoods.observing import ClassConditional
from dpyseg.models.tracing.reading import structure_of
from dpyseg.models.tracing.structure import ImageStructure, Site, Structure, trace_sites
from dpyseg.preprocessing import Scene


def fitted_structure(fit: Fit) -> Structure:
    with isolated(), torch.no_grad():
        return structure_of(fit.model, fit.data)


def observations(structure: Structure) -> list[Site]:
    """The observed data: not factors, nor latent sites that were conditioned."""
    known = [histogram.site for image in structure.images for histogram in image.observations]
    known += [image.borders for image in structure.images if image.borders]
    return known + [site for site in structure.others if site.observed and site.value.numel()]


def measured_sites(structure: Structure, image: ImageStructure) -> dict[str, Site]:
    """The sites of an image's counts and values under any `Likelihood`, by the table's name."""
    return {
        site.name.removeprefix(image.labels.name.removesuffix("labels")): site
        for site in observations(structure)
        if type(site.prior) is ClassConditional and site.prior.labels is image.labels.value
    }


def given_totals(site: Site) -> bool:
    """Whether an observed site is multinomial, and so says nothing about its rows' totals."""
    density = site.prior
    if isinstance(density, ClassConditional):
        if type(density.likelihood).density is Likelihood.density:
            return isinstance(density.likelihood, Appearance)
        density = density.likelihood.density(**density.parameters)
    while hasattr(density, "base_dist"):
        density = density.base_dist
    return isinstance(density, torch.distributions.Multinomial | DirichletMultinomial)


def has_label_terms(image: ImageStructure) -> bool:
    """Whether factors reshape the prior of the labels, which running the model ignores."""
    return image.has_label_terms and not image.labels.observed


def visible_rows(scene: Scene) -> np.ndarray:
    """(N,): whether each superpixel is observed."""
    return np.ones(len(scene), bool) if scene.visible is None else scene.visible


@dataclass(frozen=True, eq=False)
class Replay:
    """The model's sites, with its latent ones at one draw."""

    structure: Structure
    sites: dict[str, Site]

    def replicate(self) -> dict[str, Tensor]:
        """New data. Multinomial counts keep their observed totals."""
        return {site.name: _redrawn(self.sites[site.name]) for site in observations(self.structure)}

    def pointwise(self) -> Tensor:
        """The log likelihood of each visible superpixel of each image in turn, at its weight.

        A superpixel's own label is summed out. Left in, it would all but name the held-out counts.
        """
        if not self.structure.images:
            own = [self.sites[site.name] for site in observations(self.structure)]
            return torch.cat([site.prior.log_prob(site.value).flatten() for site in own])
        parts = []
        for image in self.structure.images:
            each, joint = self._label_prior(image)
            visible = None
            for site in (
                self.sites[s.name] for s in measured_sites(self.structure, image).values()
            ):
                joint = joint + site.prior.given(each).log_prob(site.value)
                visible = site.prior.measurement.visible
            parts.append(joint.logsumexp(0)[slice(None) if visible is None else visible > 0])
        return torch.cat(parts)

    def _label_prior(self, image: ImageStructure) -> tuple[Tensor, Tensor]:
        """A superpixel's possible labels, and their log probabilities given all but its own row."""
        labels = self.sites[image.labels.name]
        if isinstance(labels.prior, FirstUnderThreshold) or image.labels.observed:
            return labels.value[None], torch.zeros((), device=labels.value.device)
        each = labels.prior.enumerate_support(expand=False)
        log_probs = labels.prior.log_prob(each)
        if not (image.cuts or image.potentials):
            return each, log_probs
        terms = sum(image.potentials, log_probs.new_zeros(len(labels.value), image.size))
        for ends, costs in image.cuts:
            for own, other in (ends, ends.flip(0)):  # agreeing with a neighbour saves the cost
                saved = costs[:, None] * F.one_hot(labels.value[other], image.size)
                terms = terms.index_add(0, own, saved.to(terms))
        return each, (log_probs + terms.T).log_softmax(0)


def _redrawn(site: Site) -> Tensor:
    if isinstance(site.prior, torch.distributions.Multinomial):  # its total is often just a bound
        return draw_counts(site.value.sum(-1), site.prior.probs, site.value.shape)
    return site.prior.sample()


def replays(fit: Fit, count: int, seed: int, keep: tuple[str, ...] | None = None) -> list[Replay]:
    """Run the model at draws from the guide. With `keep`, other sites come from the prior."""
    found = []
    with isolated(seed), torch.no_grad():
        structure = structure_of(fit.model, fit.data)
        for _ in range(count):
            values = {} if keep == () else draw(fit.model, fit.guide, fit.data, structure)
            given = {name: value for name, value in values.items() if keep is None or name in keep}
            model, fresh = poutine.condition(fit.model, given), int(torch.randint(2**62, ()))
            found.append(Replay(structure, trace_sites(model, fit.data, fresh)[0]))
    return found
