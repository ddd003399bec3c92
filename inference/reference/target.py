"""The density that the sampler draws from, as read from a model's traced `Structure`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from pyro.distributions import Beta
from torch import Tensor

from dpyseg.guides.base import prior_concentration
from dpyseg.inference.reference.label_moves import Neighbours
from dpyseg.inference.reference.priors import Carried, Layers, Sticks
from dpyseg.models.distributions import ProbitBeta
from dpyseg.models.likelihoods.base import Blocks
from dpyseg.models.tracing.structure import ImageStructure, Site, Structure
from dpyseg.preprocessing.data import Data
from dpyseg.preprocessing.exclusion import lazy_property
from dpyseg.preprocessing.graph import Graph

#: Each image's labels and classes, as the first two entries of `Regions` hold them.
type Choices = Sequence[Sequence[Any]]
#: For each image or for none, log factors on its (N, T) labels and its (N, K) classes.
type Factors = Sequence[tuple[Any, Any]]


class Regions(NamedTuple):
    """The state of one image."""

    labels: np.ndarray  #: (N,)
    classes: np.ndarray  #: (T,) each region's category or, without categories, its own number
    carried: Carried


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


@dataclass(frozen=True, eq=False)
class Appearances:
    """The classes that some images share, with their conjugate parameters integrated out."""

    sites: tuple[Site, ...]
    blocks: Blocks
    prior: np.ndarray  #: (K, S) natural parameters
    members: tuple[int, ...]  #: the images

    def log_normaliser(self, natural: np.ndarray) -> np.ndarray:
        return self.blocks.log_normaliser(torch.from_numpy(natural)).numpy()

    @lazy_property
    def exchangeable(self) -> bool:
        return bool((self.prior == self.prior[0]).all())


@dataclass(frozen=True, eq=False)
class ImageTarget:
    prior: Sticks | Layers
    group: int  #: which of the target's `appearances` it has
    evidence: np.ndarray  #: (N, S)
    neighbours: Neighbours
    by_label: np.ndarray  #: (N, T) log factors
    by_class: np.ndarray  #: (N, K) log factors

    def log_factors(self, labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """(...,): the sum of both tables, for (..., N) labels and (..., T) classes."""
        rows, own = np.arange(labels.shape[-1]), np.take_along_axis(classes, labels, -1)
        return (self.by_label[rows, labels] + self.by_class[rows, own]).sum(-1)

    def log_cuts(self, labels: np.ndarray) -> float:
        offsets, others, costs = self.neighbours
        return -costs[labels.repeat(np.diff(offsets)) != labels[others]].sum() / 2


@dataclass(frozen=True, eq=False)
class Target:
    """A model at one value of its added sites, with appearances and Beta sticks integrated out."""

    images: tuple[ImageTarget, ...]
    appearances: tuple[Appearances, ...]
    categories: Sticks | None  #: their prior, if regions have categories
    constant: float  #: what the data adds for any labels
    log_added: float = 0.0  #: the density of the added sites that read no label

    @classmethod
    def of(cls, structure: Structure, data: Data, earlier: Target | None = None) -> Self:
        """`earlier` is the same model under other hyperparameters, and saves work."""
        groups, images, constant = _groups(structure), [], sum(structure.constants)
        for number, (image, scene) in enumerate(zip(structure.images, data, strict=True)):
            group = next(n for n, each in enumerate(groups) if number in each.members)
            old = earlier and earlier.images[number]
            prior: Sticks | Layers = Sticks(_shapes(image.sticks))
            if image.basis:
                prior = Layers.of(prior.shapes, image.basis, len(data), old and old.prior)
            neighbours = old.neighbours if old else _neighbours(image, scene.graph)
            by_label = sum(map(as_array, image.potentials), np.zeros((len(scene), image.size)))
            by_class = np.zeros((len(scene), len(groups[group].prior)))
            evidence = as_array(image.evidence)
            images.append(ImageTarget(prior, group, evidence, neighbours, by_label, by_class))
            constant += sum(each.constant.item() for each in image.observations)
            constant += image.uncut_borders if image.borders else 0
        shared = (
            Sticks(_shapes(structure.category_sticks)) if structure.images[0].categories else None
        )
        return cls(tuple(images), groups, shared, constant)

    def plus(self, tables: Factors) -> Self:
        """With further log factors on each image's labels and classes."""
        if not tables:
            return self
        images = (
            replace(image, by_label=image.by_label + by_label, by_class=image.by_class + by_class)
            for image, (by_label, by_class) in zip(self.images, tables, strict=True)
        )
        return replace(self, images=tuple(images))

    def start(
        self, choices: Choices, rng: np.random.Generator, draws: int = 1
    ) -> tuple[list[Regions], float]:
        """A state at each image's labels and classes, and an estimate of its marginal log joint."""
        state, total = [], self.log_added
        for image, (labels, classes, *_) in zip(self.images, choices, strict=True):
            labels, classes = labels.astype(np.int64), classes.astype(np.int64)
            carried, log_prior = image.prior.start(labels, rng, draws)
            state.append(Regions(labels, classes, carried))
            total += log_prior
        return state, total + self.log_likelihood(state) + self.log_categories(state)

    def reweighed(self, state: Sequence[Regions]) -> list[Regions]:
        """A state from under other hyperparameters, with the same labels and noise."""
        moved = []
        for image, (labels, classes, carried) in zip(self.images, state, strict=True):
            depths = range(len(classes))
            carried = image.prior.moved(carried, labels, np.array(depths), depths)
            moved.append(Regions(labels, classes, carried))
        return moved

    def natural(self, group: int, state: Sequence[Regions]) -> np.ndarray:
        """(K, S): the natural parameters of the classes' posteriors."""
        natural = self.appearances[group].prior.copy()
        for number in self.appearances[group].members:
            labels, classes, _ = state[number]
            members = classes[labels] == np.arange(len(natural))[:, None]
            natural += members @ self.images[number].evidence
        return natural

    def log_likelihood(self, state: Sequence[Regions]) -> float:
        """ln p(data | labels, categories), with the terms on the labels."""
        total = self.constant
        for group, own in enumerate(self.appearances):
            after, before = own.log_normaliser(np.stack([self.natural(group, state), own.prior]))
            total += (after - before).sum()
        for image, (labels, classes, _) in zip(self.images, state, strict=True):
            total += image.log_factors(labels, classes) + image.log_cuts(labels)
        return float(total)

    def log_categories(self, state: Sequence[Regions]) -> float:
        """ln p(the categories of the regions in use)."""
        return self.categories.start(used_categories(state))[1] if self.categories else 0.0

    def log_joint(self, state: Sequence[Regions]) -> float:
        """Relative to the standard normal density of the layers' noise."""
        labels = sum(regions.carried.log_weights.sum() for regions in state)
        return self.log_likelihood(state) + self.log_categories(state) + labels + self.log_added


def used_categories(state: Sequence[Regions]) -> np.ndarray:
    return np.concatenate([classes[np.unique(labels)] for labels, classes, _ in state])


def refusals(structure: Structure) -> Iterator[str]:
    """The ways in which a model differs from what `Target` computes."""
    yield from structure.fallback_reasons
    chosen = [image.categories for image in structure.images]
    for site in (*structure.appearances, *chosen):
        if site and site.observed:
            yield f"{site.name!r} is conditioned"
    for image in structure.images:
        prior = image.sticks and image.sticks.prior
        if image.layers and not (type(prior) is ProbitBeta and type(prior.sticks) is Beta):
            assert image.sticks
            yield f"the prior of {image.sticks.name!r} is replaced"
    owned = [site for sites in set(map(_appearance_sites, structure.images)) for site in sites]
    for site in structure.appearances:
        if owned.count(site) > 1:
            yield f"{site.name!r} is shared apart from the other appearances"


def _appearance_sites(image: ImageStructure) -> tuple[Site, ...]:
    return tuple(each.appearance for each in image.observations)


def _groups(structure: Structure) -> tuple[Appearances, ...]:
    members: dict[Any, list[int]] = {}
    for number, image in enumerate(structure.images):
        members.setdefault(_appearance_sites(image) or number, []).append(number)
    groups = []
    for numbers in members.values():
        image = structure.images[numbers[0]]
        size = image.categories.prior.size if image.categories else image.size
        prior = np.hstack([np.empty((size, 0)), *(as_array(o.prior) for o in image.observations)])
        groups.append(Appearances(_appearance_sites(image), image.blocks, prior, tuple(numbers)))
    return tuple(groups)


def _shapes(site: Site | None) -> np.ndarray:
    if site is None:
        return np.empty((0, 2))
    beta = replace(site, prior=getattr(site.prior, "sticks", site.prior))
    return as_array(prior_concentration(beta).expand(len(site.value), 2).contiguous())


def _neighbours(image: ImageStructure, graph: Graph) -> Neighbours:
    """The graph's own edges cost nothing, but clusters grow along them too."""
    ends = np.hstack([graph.edges.T, *(cuts.ends.cpu().numpy() for cuts in image.cuts)])
    costs = np.hstack([np.zeros(len(graph.edges)), *(as_array(cuts.costs) for cuts in image.cuts)])
    first, second = np.hstack([ends, ends[::-1]]).astype(np.int64)
    apart = first != second
    keys, pair = np.unique((first * len(graph) + second)[apart], return_inverse=True)
    rows, others = np.divmod(keys, len(graph))
    summed = np.bincount(pair, np.tile(costs, 2)[apart]).astype(float)
    return np.searchsorted(rows, np.arange(len(graph) + 1)), others, summed
