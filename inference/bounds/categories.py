"""The updates of appearances and categories (thesis 5.3.4).

They see an image only through the (T, V) weighted counts of its regions, so the same equations
serve a fit of all images at once, its starts, its moves, and the minibatches of `discover`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from dpyseg.guides.base import expected_log, prior_concentration
from dpyseg.guides.segmentation import expected_log_weights
from dpyseg.inference.bounds.terms import dirichlet_kl, stick_counts
from dpyseg.models.tracing.structure import Site, Structure

EMPTY = 1e-3  # a region with fewer weighted counts than this has no superpixels


def category_scores(regions: Tensor, log_words: Tensor, log_frequencies: Tensor) -> Tensor:
    """(M, K): E ln p(category, counts) of each region. Their softmax is the best q(category)."""
    return regions @ log_words.to(regions).T + log_frequencies.to(regions)


def category_counts(probs: Tensor, regions: Tensor) -> tuple[Tensor, Tensor]:
    """What regions add, under an (M, K) q(category), to the (K, V) words and (K-1, 2) sticks."""
    return probs.T @ regions, stick_counts(probs.sum(0))


def conjugate_updates(
    structure: Structure, images: Iterable[tuple[Tensor, Tensor | None]]
) -> dict[Site, Tensor]:
    """The best parameters of each conjugate site, given each image's regions and q(category)."""
    counts: dict[Site | None, Any] = defaultdict(float)
    for image, (words, probs) in zip(structure.images, images, strict=True):
        if probs is not None:
            words, sticks = category_counts(probs, words)
            counts[image.category_sticks] += sticks
        parts = words.split(image.vocabulary_sizes, 1)
        for histogram, part in zip(image.histograms, parts, strict=True):
            counts[histogram.appearance] += part
    return {site: prior_concentration(site) + counts[site] for site in structure.conjugate_sites}


@dataclass(frozen=True, eq=False)
class SharedFactors:
    """The parameters of the factors that all images share, or of their priors."""

    words: Tensor  #: (K, V): Dirichlet parameters, the histograms side by side
    sticks: Tensor  #: (K-1, 2): Beta parameters
    sizes: tuple[int, ...]  #: the number of words in each histogram

    @classmethod
    def of(cls, structure: Structure, concentration: Callable[[Site], Tensor]) -> Self:
        """Gather the parameters that `concentration` gives for each conjugate site."""
        words = torch.cat([concentration(site) for site in structure.appearances], 1)
        site, sizes = structure.category_sticks, structure.images[0].vocabulary_sizes
        sticks = concentration(site) if site else torch.empty(0, 2)
        return cls(words.detach().cpu().double(), sticks.detach().cpu().double(), sizes)

    def params(self, structure: Structure, regions: Sequence[Tensor]) -> dict[str, Tensor]:
        """A guide's parameters: these factors, and the best q(category) of each image's regions."""
        values = [*self.words.split(self.sizes, 1), self.sticks]
        pairs = zip(structure.conjugate_sites, values, strict=False)
        params = {f"{site.name}.concentration": value.float() for site, value in pairs}
        for image, own in zip(structure.images, regions, strict=True):
            assert image.categories
            log_probs = self.scores(own).log_softmax(1)
            params[f"{image.categories.name}.logits"] = log_probs.clamp(min=-30)
        return params

    def scores(self, regions: Tensor) -> Tensor:
        log_words = torch.cat([expected_log(part) for part in self.words.split(self.sizes, 1)], 1)
        return category_scores(regions, log_words, expected_log_weights(self.sticks))

    def updated(self, probs: Tensor, regions: Tensor, scale: float, empty: int = 0) -> Self:
        """This prior's conjugate update by regions that each stand for `scale` of their kind.

        `empty` further regions have no counts, and take their categories as the others do.
        """
        words, sticks = (scale * counts.double() for counts in category_counts(probs, regions))
        sticks *= 1 + empty / len(regions)
        return replace(self, words=self.words + words, sticks=self.sticks + sticks)

    def towards(self, other: Self, step_size: float) -> Self:
        """A natural-gradient step: these parameters are natural ones, up to a constant."""
        words = self.words.lerp(other.words, step_size)
        return replace(self, words=words, sticks=self.sticks.lerp(other.sticks, step_size))

    def divergence(self, prior: Self) -> float:
        pairs = zip(self.words.split(self.sizes, 1), prior.words.split(self.sizes, 1), strict=True)
        return float(sum(dirichlet_kl(q, p) for q, p in [*pairs, (self.sticks, prior.sticks)]))
