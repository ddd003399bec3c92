"""The complete ELBO, with every expectation that has a closed form taken exactly."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from pyro.distributions import constraints
from torch import Tensor

from dpyseg.guides import DPYGuide, Guide, HPYGuide, ThesisGuide
from dpyseg.guides.base import prior_concentration
from dpyseg.guides.segmentation import image_log_words
from dpyseg.inference.bounds.categories import category_scores, conjugate_updates
from dpyseg.inference.bounds.closed_form import ClosedFormELBO
from dpyseg.inference.bounds.dpy import dpy_bound
from dpyseg.inference.bounds.hpy import hpy_bound
from dpyseg.inference.bounds.natural_gradient import NaturalGradient
from dpyseg.inference.bounds.terms import (
    Assignment,
    RegionBound,
    RegionStep,
    dirichlet_kl,
    exp,
    total,
)
from dpyseg.inference.bounds.thesis import thesis_bound
from dpyseg.models.tracing.reading import structure_of
from dpyseg.models.tracing.structure import ImageStructure, Program, Structure
from dpyseg.preprocessing.data import Data

# Keyed by the method that defines the family, so that a subclass which overrides it is not
# mistaken for its parent.
_REGION_BOUNDS: dict[Any, Callable[[Any, ImageStructure, Tensor], RegionBound]] = {
    DPYGuide.sample_regions: dpy_bound,
    HPYGuide.sample_regions: hpy_bound,
    ThesisGuide.sample_regions: thesis_bound,
}


def has_fast_bound(guide: Program) -> bool:
    """Whether the guide is one of the collection's, unchanged."""
    return (
        isinstance(guide, Guide)
        and type(guide).__call__ is Guide.__call__
        and type(guide).sample_regions in _REGION_BOUNDS
    )


def fallback_reasons(structure: Structure, guide: Program) -> list[str]:
    """Why `FastELBO` does not apply to this model and guide. Empty if it does."""
    if structure.fallback_reasons or has_fast_bound(guide):
        return structure.fallback_reasons
    return ["the guide is not one of dpyseg's"]


class FastELBO(ClosedFormELBO):
    """The bound of `TraceEnum_ELBO` for the collection's models and guides, with far less noise.

    It reads the priors and the evidence from the model's trace, and refuses a model that it
    cannot account for in full. Given a `NaturalGradient`, it works out that optimiser's steps;
    without one it computes ordinary gradients, for any optimiser.

    With ``approximate=True`` it passes over what it cannot account for. That is no bound on
    such a model, and serves only to find a good start for a stock ELBO. With ``local=True`` the
    appearance and the category sticks stay as they are, and their terms are left out.
    """

    def __init__(
        self,
        optim: NaturalGradient | None = None,
        *,
        approximate: bool = False,
        local: bool = False,
    ) -> None:
        super().__init__(optim)
        self.approximate, self.local = approximate, local

    def differentiable_loss(self, model: Program, guide: Guide, data: Data) -> Tensor:
        return -self.evaluate(structure_of(model, data), guide).elbo

    def loss_and_grads(self, model: Program, guide: Guide, data: Data) -> float:
        structure = guide.structure(data) if self.approximate else structure_of(model, data)
        with torch.set_grad_enabled(self.optim is None or structure.learned):
            evaluation = self.evaluate(structure, guide)
            loss = -evaluation.elbo
        if loss.requires_grad:
            loss.backward()
        if self.optim is not None:
            self.optim.pending = evaluation.step(self.optim.step_size)
        return loss.item()

    def evaluate(self, structure: Structure, guide: Guide) -> "Evaluation":
        reasons = fallback_reasons(structure, guide)
        if reasons and not self.approximate:
            raise ValueError(f"FastELBO does not apply, because {reasons[0]}: use TraceEnum_ELBO")
        if not guide.suits(structure):
            raise ValueError(f"{type(guide).__name__} does not suit this model")
        return Evaluation(structure, guide, self.local)


class Evaluation:
    """One estimate of the ELBO, and the step that follows from it."""

    def __init__(self, structure: Structure, guide: Guide, local: bool) -> None:
        self._structure, self._guide = structure, guide
        sites = [] if local else [site for site in structure.conjugate_sites if not site.observed]
        self._conjugates = {site: guide.concentration(site) for site in sites}
        self._log_words = guide.expected_log_words(structure, self._conjugates)
        self._log_frequencies = guide.expected_log_frequencies(structure.images[0])
        #: The expected log likelihood, and minus the KL divergence of each group of sites.
        self.terms: dict[str, Any] = defaultdict(float)
        self._bounds = [self._add_image(image) for image in structure.images]
        for site, concentration in self._conjugates.items():
            term = "category sticks" if site is structure.category_sticks else "appearance"
            self.terms[term] -= dirichlet_kl(concentration, prior_concentration(site))

    @property
    def elbo(self) -> Tensor:
        return torch.stack(list(self.terms.values())).sum()

    @property
    def responsibilities(self) -> list[Tensor]:
        """(N, T) for each image."""
        return [bound.responsibilities for bound in self._bounds]

    def _add_image(self, image: ImageStructure) -> RegionBound:
        log_likelihood = self._guide.log_likelihood(image, self._log_words)
        if image.sticks:
            bound_of = _REGION_BOUNDS[type(self._guide).sample_regions]
            bound = bound_of(self._guide, image, log_likelihood)
        else:
            certain = torch.ones_like(log_likelihood)
            bound = RegionBound({}, certain, lambda size: RegionStep([], certain))
        self.terms["likelihood"] += total(bound.responsibilities * log_likelihood)
        self.terms["likelihood"] += sum(histogram.constant for histogram in image.histograms)
        for name, value in bound.terms.items():
            self.terms[name] += value
        if image.categories:
            log_probs = self._guide.category_log_probs(image.categories)
            self.terms["categories"] += total(log_probs.exp() * (self._log_frequencies - log_probs))
        return bound

    @torch.no_grad()
    def step(self, size: float) -> list[Assignment]:
        """Regions, then categories, then sticks and appearance, each from the latest of the others.

        This is the order of thesis 5.3.4. With conjugate factors alone it cannot lower the bound.
        """
        assignments: list[Assignment] = []
        images = []
        for image, bound in zip(self._structure.images, self._bounds, strict=True):
            moves, counted = bound.step(size)
            assignments += moves
            regions, site, log_probs = counted.T @ image.evidence, image.categories, None
            if site and site.observed:
                log_probs = self._guide.category_log_probs(site)
            elif site:
                log_words = image_log_words(image, self._log_words)
                scores = category_scores(regions, log_words, self._log_frequencies)
                log_probs = scores.log_softmax(-1).clamp(min=-30)
                assignments.append(Assignment(self._guide.category_logits(site), log_probs))
            images.append((regions, None if log_probs is None else exp(log_probs)))
        optimum = conjugate_updates(self._structure, images) if self._conjugates else {}
        for site, param in self._conjugates.items():
            assignments.append(Assignment(param, optimum[site], constraints.positive))
        return assignments
