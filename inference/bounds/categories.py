"""The updates of appearances and categories (thesis 5.3.4).

They see an image only through the (T, S) weighted statistics of its regions, so the same equations
serve a fit of all images at once, its starts, its moves, and the minibatches of `discover`.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from dpyseg.guides.base import prior_concentration
from dpyseg.guides.segmentation import appearance_params, expected_log_weights
from dpyseg.inference.bounds.terms import dirichlet_kl, stick_counts
from dpyseg.models.likelihoods.base import Blocks
from dpyseg.models.tracing.structure import ImageStructure, Site, Structure

EMPTY = 1e-3  # a region with fewer weighted draws than this has no superpixels


def pooled(probs: Tensor, image: ImageStructure) -> Tensor:
    """(T, S): the statistics of an image's regions, under (N, T) probabilities."""
    return probs.T.to(image.evidence) @ image.evidence


def category_scores(regions: Tensor, coefficients: Tensor, log_frequencies: Tensor) -> Tensor:
    """(M, K): E ln p(category, data) of each region. Their softmax is the best q(category)."""
    return regions @ coefficients.to(regions).T + log_frequencies.to(regions)


def category_counts(probs: Tensor, regions: Tensor) -> tuple[Tensor, Tensor]:
    """What regions add, under (M, K) q(category), to (K, S) appearances and (K-1, 2) sticks."""
    return probs.T.to(regions) @ regions, stick_counts(probs.sum(0))


def conjugate_updates(
    structure: Structure, images: Iterable[tuple[Tensor, Tensor | None]]
) -> dict[Site, Tensor]:
    """The best natural parameters of each conjugate site, given regions and their q(category)."""
    priors = {site: own.prior for site, own in structure.appearances.items()}
    if sticks := structure.category_sticks:
        priors[sticks] = prior_concentration(sticks)
    counts: dict[Site | None, Any] = defaultdict(float)
    for image, (statistics, probs) in zip(structure.images, images, strict=True):
        if probs is not None:
            statistics, stops = category_counts(probs, statistics)
            counts[image.category_sticks] += stops
        for own, (_, part) in zip(image.observations, image.blocks.split(statistics), strict=True):
            counts[own.appearance] += part
    return {site: prior + counts[site] for site, prior in priors.items() if not site.observed}


def conjugate_params(structure: Structure, naturals: Mapping[Site, Tensor]) -> dict[str, Tensor]:
    """A guide's parameters, by name, for the natural parameters of some conjugate sites."""
    params = {}
    for site, natural in naturals.items():
        if site is structure.category_sticks:
            params[f"{site.name}.concentration"] = natural.float()
        else:
            params |= appearance_params(structure.appearances[site], natural)
    return params


@dataclass(frozen=True, eq=False)
class SharedFactors:
    """The natural parameters of the factors that all images share, or of their priors."""

    appearance: Tensor  #: (K, S), the likelihoods side by side. For counts, Dirichlet parameters
    sticks: Tensor  #: (K-1, 2): Beta parameters
    blocks: Blocks

    @classmethod
    def of(cls, structure: Structure, params: Mapping[str, Tensor] | None = None) -> Self:
        """From a guide's parameters or, without any, from the priors."""
        parts, sticks = [], torch.empty(0, 2)
        for site, own in structure.appearances.items():
            roles = own.likelihood.factor_type.arg_constraints
            given = {role: params[f"{site.name}.{role}"] for role in roles} if params else {}
            parts.append(own.likelihood.natural(**given) if params else own.prior)
        if shared := structure.category_sticks:
            sticks = (
                params[f"{shared.name}.concentration"] if params else prior_concentration(shared)
            )
        appearance, sticks = (x.detach().cpu().double() for x in (torch.cat(parts, 1), sticks))
        return cls(appearance, sticks, structure.images[0].blocks)

    def params(self, structure: Structure, regions: Sequence[Tensor]) -> dict[str, Tensor]:
        """A guide's parameters: these factors, and the best q(category) of each image's regions."""
        parts = self.appearance.split(self.blocks.sizes, 1)
        naturals = dict(zip(structure.appearances, parts, strict=True))
        if structure.category_sticks:
            naturals[structure.category_sticks] = self.sticks
        params = conjugate_params(structure, naturals)
        for image, own in zip(structure.images, regions, strict=True):
            assert image.categories
            log_probs = self.scores(own).log_softmax(1)
            params[f"{image.categories.name}.logits"] = log_probs.clamp(min=-30)
        return params

    def scores(self, regions: Tensor) -> Tensor:
        coefficients = self.blocks.expected_coefficients(self.appearance)
        return category_scores(regions, coefficients, expected_log_weights(self.sticks))

    def occupied(self, regions: Tensor) -> Tensor:
        """(M,): whether each region has any superpixels."""
        return self.blocks.draw_count(regions) > EMPTY

    def updated(self, probs: Tensor, regions: Tensor, scale: float, empty: int = 0) -> Self:
        """This prior's conjugate update by regions that each stand for `scale` of their kind.

        `empty` further regions have no data, and take their categories as the others do.
        """
        sums, sticks = (scale * counts.double() for counts in category_counts(probs, regions))
        sticks *= 1 + empty / len(regions)
        return replace(self, appearance=self.appearance + sums, sticks=self.sticks + sticks)

    def towards(self, other: Self, step_size: float) -> Self:
        """A natural-gradient step."""
        appearance = self.appearance.lerp(other.appearance, step_size)
        return replace(
            self, appearance=appearance, sticks=self.sticks.lerp(other.sticks, step_size)
        )

    def divergence(self, prior: Self) -> float:
        sticks = dirichlet_kl(self.sticks, prior.sticks)
        return self.blocks.divergence(self.appearance, prior.appearance) + float(sticks)
