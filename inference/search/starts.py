"""Labellings from which fits begin."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dpyseg.inference.search.collapsed import LAYER_COST
from dpyseg.inference.search.grouping import Evidence
from dpyseg.inference.search.known_labels import only_labels, potentials_of, respecting
from dpyseg.inference.search.partitions import Partitions
from dpyseg.models.borders import USUAL_DETAIL
from dpyseg.models.tracing.structure import ImageStructure, Structure
from dpyseg.preprocessing.data import Data
from dpyseg.preprocessing.graph import Graph
from dpyseg.preprocessing.superpixels.merging import (
    SMALL_SHARE,
    by_area,
    connected_segments,
    merge_by_contour,
)

CONTOUR_THRESHOLDS = (0.23, 0.29, 0.36)  # at the usual detail
MOST_CLUSTERS = 24
MOST_COMPARED = 64  # regions, unless the truncation allows more
PARTITIONS = 2  # starts, of those that the collapsed ELBO likes best
STRATEGIES = ("auto", "contours", "appearance", "kmeans")


@dataclass(frozen=True, eq=False)
class Labelling:
    """The region of each superpixel of each image and, in a hierarchy, each region's category."""

    labels: list[np.ndarray]
    categories: list[np.ndarray] | None = None

    @classmethod
    def likeliest(cls, responsibilities: list[Any], category_probs: list[Any]) -> Labelling:
        """From each image's (N, T) probabilities of regions and any (T, K) ones of categories."""
        labels = [probs.argmax(1) for probs in responsibilities]
        return cls(labels, [probs.argmax(1) for probs in category_probs] or None)

    def same_as(self, other: Labelling) -> bool:
        mine, theirs = (start.labels + (start.categories or []) for start in (self, other))
        return all(map(np.array_equal, mine, theirs, strict=False))

    def simpler_than(self, other: Labelling) -> bool:
        """Whether this needs fewer regions or categories. An empty one before the last counts."""
        return self._size() < other._size()

    def _size(self) -> int:
        regions = sum(labels.max() + 1 for labels in self.labels)
        pairs = zip(self.categories or [], self.labels, strict=False)
        return regions + max((own[labels].max() for own, labels in pairs), default=0)


def contour_starts(graph: Graph, most: int, thresholds: tuple[float, ...]) -> list[np.ndarray]:
    """Regions left by merging across contours weaker than each threshold, the largest first."""
    cuts = merge_by_contour(graph, thresholds)
    return [_at_most(graph, labels, SMALL_SHARE, most) for labels in cuts]


def _at_most(graph: Graph, labels: np.ndarray, smallest: float, most: int) -> np.ndarray:
    segments = connected_segments(graph, labels, smallest, most)
    return np.where(segments < most, segments, 0)  # a mask may leave more islands than that


def find_starts(
    structure: Structure, data: Data, strategy: str, rng: np.random.Generator
) -> list[Labelling]:
    """Distinct starts by one of the `STRATEGIES`."""
    if strategy not in STRATEGIES:
        raise ValueError(f"init must be one of {STRATEGIES}, labels or params, not {strategy!r}")
    options = [
        find_labellings(image, scene.graph, strategy, rng)
        for image, scene in zip(structure.images, data, strict=True)
    ]
    starts: list[Labelling] = []
    for number in range(max(map(len, options))):
        labels = [choices[min(number, len(choices) - 1)] for choices in options]
        start = with_categories(structure, labels, rng, merge=strategy != "kmeans")
        if not any(start.same_as(other) for other in starts):
            starts.append(start)
    return starts


def find_labellings(
    image: ImageStructure, graph: Graph, strategy: str, rng: np.random.Generator
) -> list[np.ndarray]:
    """One image's candidates: cuts along contours from fine to coarse, then clusterings."""
    if image.labels.observed:
        if not image.labels.prior.support.check(image.labels.value).all():
            raise ValueError(f"{image.labels.name!r} must be whole numbers below {image.size}")
        return [image.labels.value.long().cpu().numpy()]
    found = _candidates(image, graph, strategy, rng)
    if not image.potentials:
        return found
    apart = respecting(image, graph, found[len(found) // 2], spread=False)
    return [*(respecting(image, graph, each) for each in found), apart]


def best_start(image: ImageStructure, graph: Graph, rng: np.random.Generator) -> np.ndarray:
    """The one labelling to fit from, where there is no time for a race."""
    return respecting(image, graph, partition_starts(image, graph, 1, rng)[0])


def partition_starts(
    image: ImageStructure, graph: Graph, count: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Up to `count` labellings that the collapsed ELBO likes, the best first."""
    evidence, cost = Evidence.of(image), LAYER_COST if image.basis else None
    known, starts = only_labels(potentials_of(image)), []
    # Neighbours are merged already. Regions that lie apart may still share a label, and that
    # compares every pair of them, so their number is bounded first.
    for labels in Partitions(image, graph).best(count, rng):
        if labels.max() >= (most := max(image.size, MOST_COMPARED)):
            marked = np.isin(labels, labels[known >= 0])
            labels = np.where(marked, most + labels, evidence.shared(labels, most, rng))
        starts.append(by_area(evidence.merged(labels, cost, image.size, known), graph.areas))
    return starts


def _candidates(
    image: ImageStructure, graph: Graph, strategy: str, rng: np.random.Generator
) -> list[np.ndarray]:
    evidence, spatial = Evidence.of(image), bool(image.basis or image.cuts)
    if strategy == "kmeans":
        return [by_area(evidence.kmeans(image.size, rng), graph.areas)]
    found = []
    if strategy == "auto" and image.cuts:
        found = partition_starts(image, graph, PARTITIONS, rng)
        if image.borders:  # any start below is far behind these, since it ignores the borders
            return found[::-1]
    if strategy == "contours" or (strategy == "auto" and spatial and graph.contours.any()):
        # Stronger evidence supports smaller regions, so it starts from finer cuts.
        detail = float(evidence.blocks.draw_count(evidence.statistics).mean()) / len(
            evidence.blocks.sizes
        )
        zoom = np.clip((USUAL_DETAIL / max(detail, 1e-9)) ** 0.35, 0.6, 1.7)
        found += contour_starts(graph, image.size, tuple(zoom * t for t in CONTOUR_THRESHOLDS))
        if strategy == "contours":
            return found
    views = [evidence]
    if spatial:  # neighbours probably share a region, and so can pool their evidence
        neighbours = graph.adjacency(np.ones(len(graph.edges)))
        around = torch.from_numpy(neighbours @ evidence.statistics.numpy())
        views.append(evidence.like(evidence.statistics + around / 2))
    clusterings = [view.kmeans(min(image.size, MOST_CLUSTERS), rng) for view in views]
    labellings = [evidence.merged(labels) for labels in clusterings]
    labellings.append(evidence.merged(clusterings[-1], LAYER_COST))
    if image.size < MOST_CLUSTERS:  # so few clusters may split a large region and miss a small one
        finer = evidence.merged(evidence.kmeans(MOST_CLUSTERS, rng))
        labellings += [finer] if labellings[0].max() < finer.max() < image.size else []
    return found + [by_area(labels, graph.areas) for labels in labellings]


def given_start(
    structure: Structure, labels: Sequence[np.ndarray], rng: np.random.Generator
) -> Labelling:
    """A caller's labels, checked."""
    labels = [np.asarray(own) for own in labels]
    shapes = [tuple(image.labels.value.shape) for image in structure.images]
    if [own.shape for own in labels] != shapes:
        raise ValueError(f"init needs one label per superpixel: arrays of shapes {shapes}")
    for own, image in zip(labels, structure.images, strict=True):
        if own.dtype.kind not in "iu" or own.min() < 0 or own.max() >= image.size:
            raise ValueError(f"init labels must be whole numbers from 0 to {image.size - 1}")
    return with_categories(structure, labels, rng)


def with_categories(
    structure: Structure, labels: Sequence[np.ndarray], rng: np.random.Generator, merge: bool = True
) -> Labelling:
    """Complete a start by grouping the regions of all images, if the model has categories."""
    site = structure.images[0].categories
    if site is None:
        return Labelling(list(labels))
    if all(image.categories and image.categories.observed for image in structure.images):
        sites: list = [image.categories for image in structure.images]
        pairs = zip(sites, labels, strict=True)
        return Labelling(
            list(labels), [s.value[: own.max() + 1, 0].cpu().numpy() for s, own in pairs]
        )
    regions, ends = _all_regions(structure, labels)
    categories = regions.kmeans(site.prior.size, rng)
    categories = regions.merged(categories) if merge else categories
    return Labelling(list(labels), np.split(by_area(categories, np.ones(len(categories))), ends))


def simplified(structure: Structure, data: Data, found: Labelling) -> Labelling:
    """A fit's labelling with its empty classes dropped, like ones merged, and the largest first."""
    labels = []
    for image, scene, own in zip(structure.images, data, found.labels, strict=True):
        # A region that the contours enclose needs little from its layer.
        cost = None if image.basis is None else LAYER_COST * (not image.basis.uses_contours)
        merged = Evidence.of(image).merged(own, cost, known=only_labels(potentials_of(image)))
        labels.append(respecting(image, scene.graph, by_area(merged, scene.graph.areas)))
    if found.categories is None:
        return Labelling(labels)
    inherited = [  # each new region takes the category of most of its superpixels
        [np.bincount(categories[old[new == n]], minlength=1).argmax() for n in range(new.max() + 1)]
        for categories, old, new in zip(found.categories, found.labels, labels, strict=True)
    ]
    regions, ends = _all_regions(structure, labels)
    merged = regions.merged(np.concatenate(inherited))
    return Labelling(labels, np.split(by_area(merged, np.ones(len(merged))), ends))


def reordered(data: Data, found: Labelling) -> Labelling:
    """The same regions in another depth order: those with the shortest borders come first.

    A layer need not say anything where an earlier one covers it, as a background is covered.
    """
    orders = []
    for scene, labels in zip(data, found.labels, strict=True):
        ends = labels[scene.graph.edges]
        cuts = scene.graph.lengths * (ends[:, 0] != ends[:, 1])
        sizes = np.bincount(labels)
        lengths = np.bincount(ends.ravel(), cuts.repeat(2), len(sizes))
        orders.append(np.lexsort((lengths / np.maximum(sizes, 1), sizes == 0)))
    moved = [np.argsort(order)[own] for order, own in zip(orders, found.labels, strict=True)]
    categories = [own[order] for own, order in zip(found.categories or [], orders, strict=False)]
    return Labelling(moved, categories or None)


def _all_regions(structure: Structure, labels: Sequence[np.ndarray]) -> tuple[Evidence, np.ndarray]:
    """The evidence of every region of every image, and where each image's regions end."""
    pooled = [
        Evidence.of(image).pooled(own) for image, own in zip(structure.images, labels, strict=True)
    ]
    tables = [evidence.statistics for evidence in pooled]
    return pooled[0].like(torch.cat(tables)), np.cumsum([len(rows) for rows in tables])[:-1]
