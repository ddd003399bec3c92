"""The complete ELBO, with every expectation that has a closed form taken exactly."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from pyro.infer import ELBO
from torch import Tensor

from dpyseg.guides import DPYGuide, Guide, HPYGuide, ThesisGuide
from dpyseg.guides.base import prior_concentration
from dpyseg.inference.joint_bound import joint_bound
from dpyseg.inference.mean_field_bound import mean_field_bound
from dpyseg.inference.natural_gradient import NaturalGradient
from dpyseg.inference.pieces import (
    Assignment,
    RegionBound,
    Update,
    conjugate,
    dirichlet_kl,
    exp,
    stick_counts,
    total,
)
from dpyseg.inference.thesis_bound import thesis_bound
from dpyseg.models.reading import structure_of
from dpyseg.models.structure import ImageStructure, Program, Site, Structure
from dpyseg.preprocessing.data import Data

# Keyed by the method that defines the family, so that a subclass which overrides it is not
# mistaken for its parent.
_REGION_BOUNDS: dict[Any, Callable[[Any, ImageStructure, Tensor], RegionBound]] = {
    DPYGuide.sample_regions: joint_bound,
    HPYGuide.sample_regions: mean_field_bound,
    ThesisGuide.sample_regions: thesis_bound,
}


def has_fast_bound(guide: Program) -> bool:
    """Whether the guide is one of the collection's, unchanged."""
    return (
        isinstance(guide, Guide)
        and type(guide).__call__ is Guide.__call__
        and type(guide).sample_regions in _REGION_BOUNDS
    )


def objections(structure: Structure, guide: Program) -> list[str]:
    """Why `FastELBO` does not apply to this model and guide. Empty if it does."""
    if structure.objections or has_fast_bound(guide):
        return structure.objections
    return ["the guide is not one of dpyseg's"]


@dataclass
class Evaluation:
    """One estimate of the ELBO, and what was worked out on the way."""

    #: The expected log likelihood, and minus the KL divergence of each group of sites.
    terms: dict[str, Any] = field(default_factory=lambda: defaultdict(float))
    responsibilities: list[Tensor] = field(default_factory=list)  #: (N, T) for each image
    updates: list[Update] = field(default_factory=list)

    @property
    def elbo(self) -> Tensor:
        return torch.stack(list(self.terms.values())).sum()


class FastELBO(ELBO):
    """The bound of `TraceEnum_ELBO` for the collection's models and guides, with far less noise.

    It reads the priors and the evidence from the model's trace, and refuses a model that it
    cannot account for in full. Given a `NaturalGradient`, it hands that optimiser its updates;
    without one it computes ordinary gradients, for any optimiser.

    With ``approximate=True`` it passes over what it cannot account for. That is no bound on
    such a model, and serves only to find a good start for a stock ELBO.
    """

    def __init__(self, optim: NaturalGradient | None = None, *, approximate: bool = False) -> None:
        super().__init__()
        self.optim, self.approximate = optim, approximate

    def _get_trace(self, model: Any, guide: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError("FastELBO takes expectations, and has no single trace")

    def loss(self, model: Program, guide: Guide, data: Data) -> float:
        with torch.no_grad():
            return self.differentiable_loss(model, guide, data).item()

    def differentiable_loss(self, model: Program, guide: Guide, data: Data) -> Tensor:
        return -self.evaluate(structure_of(model, data), guide).elbo

    def loss_and_grads(self, model: Program, guide: Guide, data: Data) -> float:
        structure = structure_of(model, data)
        with torch.set_grad_enabled(self.optim is None or structure.learned):
            evaluation = self.evaluate(structure, guide)
            loss = -evaluation.elbo
        if loss.requires_grad:
            loss.backward()
        if self.optim is not None:
            self.optim.pending = evaluation.updates
        return loss.item()

    def evaluate(self, structure: Structure, guide: Guide) -> Evaluation:
        reasons = objections(structure, guide)
        if reasons and not self.approximate:
            raise ValueError(f"FastELBO does not apply, because {reasons[0]}: use TraceEnum_ELBO")
        if not guide.suits(structure):
            raise ValueError(f"{type(guide).__name__} does not suit this model")
        return _Accounts(structure, guide).evaluation


class _Accounts:
    """Adds up the terms of the bound, and the statistics of the shared factors, image by image.

    The updates follow thesis 5.3.4: labels, then categories, then sticks and appearance, each
    from the latest of the others. With conjugate factors alone, no step can lower the bound.
    """

    def __init__(self, structure: Structure, guide: Guide) -> None:
        self.guide, self.evaluation = guide, Evaluation()
        self.log_words = guide.expected_log_words(structure)
        self.statistics: dict[Site, Any] = defaultdict(float)
        self.sticks = structure.category_sticks
        self.log_frequencies = guide.expected_log_frequencies(structure.images[0])
        for image in structure.images:
            self._add_image(image)
        for site, counts in self.statistics.items():
            if not site.observed:
                q, prior = guide.concentration(site), prior_concentration(site)
                term = "category sticks" if site is self.sticks else "appearance"
                self.evaluation.terms[term] -= dirichlet_kl(q, prior)
                self.evaluation.updates.append(conjugate(q, prior + counts))

    def _add_image(self, image: ImageStructure) -> None:
        log_likelihood = self.guide.log_likelihood(image, self.log_words)
        if image.sticks:
            bound = _REGION_BOUNDS[type(self.guide).sample_regions](
                self.guide, image, log_likelihood
            )
        else:
            bound = RegionBound({}, torch.ones_like(log_likelihood))
        terms = self.evaluation.terms
        terms["likelihood"] += total(bound.responsibilities * log_likelihood)
        terms["likelihood"] += sum(histogram.constant for histogram in image.histograms)
        for name, value in bound.terms.items():
            terms[name] += value
        self.evaluation.responsibilities.append(bound.responsibilities)
        if bound.update:
            self.evaluation.updates.append(bound.update)

        counted = (bound.responsibilities if bound.counted is None else bound.counted).detach()
        words = {h.appearance: counted.T @ h.evidence for h in image.histograms}
        if image.categories:
            probs = self._add_categories(image.categories, words)
            words = {site: probs.T @ counts for site, counts in words.items()}
        for site, counts in words.items():
            self.statistics[site] += counts

    def _add_categories(self, site: Site, words: dict[Site, Tensor]) -> Tensor:
        """Account for an image's categories; return their updated (T, K) probabilities."""
        log_probs = self.guide.category_log_probs(site)
        self.evaluation.terms["categories"] += total(
            log_probs.exp() * (self.log_frequencies - log_probs)
        )
        if not site.observed:
            with torch.no_grad():
                scores = sum(counts @ self.log_words[name].T for name, counts in words.items())
                log_probs = (scores + self.log_frequencies).log_softmax(-1).clamp(min=-30)
            assignment = Assignment(self.guide.category_logits(site), log_probs)
            self.evaluation.updates.append(lambda step_size: [assignment])
        probs = exp(log_probs)
        if self.sticks:
            self.statistics[self.sticks] += stick_counts(probs.sum(0))
        return probs
