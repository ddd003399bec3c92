"""The ELBO at given hyperparameters, with each expectation that has a closed form taken exactly."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from pyro.distributions import constraints
from torch import Tensor

from dpyseg.guides import DPYGuide, Guide, HPYGuide, ThesisGuide
from dpyseg.guides.base import prior_concentration
from dpyseg.guides.segmentation import (
    appearance_params,
    entrywise,
    image_coefficients,
    with_label_terms,
)
from dpyseg.inference.bounds.added import AddedTerms, Pace, Rerun, with_equal_tail
from dpyseg.inference.bounds.categories import category_scores, conjugate_updates, pooled
from dpyseg.inference.bounds.cuts import expected_cost, neighbour_messages
from dpyseg.inference.bounds.dpy import dpy_bound
from dpyseg.inference.bounds.hpy import hpy_bound
from dpyseg.inference.bounds.terms import (
    Assignment,
    RegionBound,
    RegionStep,
    dirichlet_kl,
    exp,
    total,
)
from dpyseg.inference.bounds.thesis import thesis_bound
from dpyseg.models.tracing.dependencies import log_density
from dpyseg.models.tracing.structure import ImageStructure, Structure

#: The share of its old value that a message keeps. Under observed borders few labels are in doubt.
DAMPING, HELD_DAMPING = 0.5, 0.3

# Keyed by the method that defines the family, so that a subclass which overrides it is not
# mistaken for its parent.
REGION_BOUNDS: dict[Any, Callable[[Any, ImageStructure, Tensor], RegionBound]] = {
    DPYGuide.sample_regions: dpy_bound,
    HPYGuide.sample_regions: hpy_bound,
    ThesisGuide.sample_regions: thesis_bound,
}


class Evaluation:
    """One estimate of the ELBO, and the step that follows from it.

    One that is for `stepping` treats added sites and costs on pairs more roughly, to save time.
    A `local` one leaves out the appearance and the category sticks.
    """

    def __init__(
        self, structure: Structure, guide: Guide, rerun: Rerun, *, local: bool, stepping: bool
    ) -> None:
        self._structure, self._guide = structure, guide
        self._local, self._stepping = local, stepping
        self._appearances = guide.appearances(structure)
        naturals = guide.naturals(structure, self._appearances)
        self._coefficients = guide.expected_coefficients(structure, naturals)
        self._log_frequencies = guide.expected_log_frequencies(structure.images[0])
        self._added = AddedTerms(structure, guide, rerun, stepping)
        self._messages = {image: guide.messages(image) for image in structure.images}
        #: The expected log likelihood, and minus the KL divergence of each group of sites.
        self.terms: dict[str, Any] = defaultdict(float)
        self._bounds = [self._add_image(image) for image in structure.images]
        for site, own in () if local else structure.appearances.items():
            self.terms["appearance"] += (
                total(log_density(site))
                if site.observed
                else -own.likelihood.divergence(naturals[site], own.prior, self._coefficients[site])
            )
        if (sticks := structure.category_sticks) and not (local or sticks.observed):
            prior = prior_concentration(sticks)
            self.terms["category sticks"] -= dirichlet_kl(guide.concentration(sticks), prior)
        if structure.others:
            self.terms["added sites"] += self._added.value + sum(structure.constants)

    @property
    def elbo(self) -> Tensor:
        return torch.as_tensor(sum(self.terms.values()))

    @property
    def responsibilities(self) -> list[Tensor]:
        """(N, T) for each image."""
        return [bound.responsibilities for bound in self._bounds]

    def _add_image(self, image: ImageStructure) -> RegionBound:
        guide, messages = self._guide, self._messages[image]
        log_likelihood = guide.log_likelihood(image, self._coefficients)
        if image.sticks:
            logits = with_label_terms(log_likelihood, image, messages)
            bound = REGION_BOUNDS[type(guide).sample_regions](guide, image, logits)
        else:
            ones = torch.ones_like(log_likelihood)
            bound = RegionBound({}, ones, lambda size: RegionStep([], ones), lambda: ones[None])
        probs = bound.responsibilities
        self.terms["likelihood"] += total(probs * log_likelihood) + image.constant
        for name, value in bound.terms.items():
            self.terms[name] += value
        # With no terms of a user's, all that is left of the messages belongs to the labels' KL.
        aside = "label terms" if image.has_label_terms else "labels"
        for potentials in image.potentials:
            self.terms[aside] += total(probs * potentials)
        chosen = None
        if image.categories:
            log_probs = guide.category_log_probs(image.categories)
            chosen = log_probs.exp()
            self.terms["categories"] += total(chosen * (self._log_frequencies - log_probs))
        if messages is not None:
            draws = probs[None]
            if not self._stepping:
                draws = bound.conditionals()
                probs = draws.mean(0)
                # The guide counted its messages, where the model has the terms that they stand for.
                self.terms[aside] += total((bound.responsibilities - probs) * messages)
            own = int(image.borders is not None)
            self.terms[aside] -= expected_cost(image.cuts[own:], draws)
            if image.borders:
                self.terms["borders"] += image.uncut_borders - expected_cost(image.cuts[:1], draws)
            if image.random_terms:
                self.terms["likelihood"] += total(probs * self._added.table(image, chosen))
        return bound

    @torch.no_grad()
    def step(self, size: float, paces: dict[str, Pace]) -> list[Assignment]:
        """Regions, then categories, then all that is shared, each from the latest of the others.

        This is the order of thesis 5.3.4. With conjugate factors alone it cannot lower the bound.
        """
        assignments: list[Assignment] = []
        images, weighted = [], []
        for image, bound in zip(self._structure.images, self._bounds, strict=True):
            moves, counted = bound.step(size)
            regions, probs = pooled(counted, image), None
            if site := image.categories:
                log_probs = self._best_categories(image, counted, regions)
                if not site.observed:
                    moves.append(Assignment(self._guide.category_logits(site), log_probs))
                probs = exp(log_probs)
            if (messages := self._messages[image]) is not None:
                new = self._next_messages(image, messages, counted, probs)
                moves.append(Assignment(messages, new))
                with torch.enable_grad():
                    weighted.append((counted, self._added.table(image, probs)))
            assignments += moves
            images.append((regions, probs))
        assignments += self._added.step(size, paces, weighted)
        return assignments + ([] if self._local else self._conjugate_steps(images))

    def _best_categories(self, image: ImageStructure, counted: Tensor, regions: Tensor) -> Tensor:
        assert image.categories
        if image.categories.observed:
            return self._guide.category_log_probs(image.categories)
        coefficients = image_coefficients(image, self._coefficients)
        scores = category_scores(regions, coefficients, self._log_frequencies)
        if image in self._added.by_category:
            scores = scores + counted.T @ self._added.by_category[image]
        return scores.log_softmax(-1).clamp(min=-30).float()

    def _next_messages(
        self, image: ImageStructure, old: Tensor, counted: Tensor, probs: Tensor | None
    ) -> Tensor:
        messages = neighbour_messages(image, counted)
        if image.random_terms:
            messages = messages + self._added.table(image, probs)
        if image.cuts:  # neighbours that all moved at once could swap labels for ever
            messages = messages.lerp(old.to(messages), HELD_DAMPING if image.held else DAMPING)
        return with_equal_tail(messages, counted)

    def _conjugate_steps(self, images: list[tuple[Tensor, Tensor | None]]) -> list[Assignment]:
        structure, guide, moves = self._structure, self._guide, []
        for site, natural in conjugate_updates(structure, images).items():
            if site is structure.category_sticks:
                moves.append(Assignment(guide.concentration(site), natural, constraints.positive))
                continue
            own = structure.appearances[site]
            rules, new = own.likelihood.factor_type.arg_constraints, appearance_params(own, natural)
            for role, param in self._appearances[site].items():
                moves.append(Assignment(param, new[f"{site.name}.{role}"], entrywise(rules[role])))
        return moves
