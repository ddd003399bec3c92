"""Greedy merging of superpixels across weak contours, and cleaning up labellings."""

import heapq
import math

import numpy as np
from scipy.sparse.csgraph import connected_components

from dpyseg.preprocessing.graph import Graph


class Regions:
    """Groups of superpixels that can be merged, with the borders between them."""

    def __init__(self, graph: Graph, labels: np.ndarray) -> None:
        self._labels = labels
        self.areas: list[float] = np.bincount(labels, graph.areas).tolist()
        self._parent = np.arange(len(self.areas))
        #: For each region and neighbour, the border's length and its summed contour strength.
        self.borders: list[dict[int, tuple[float, float]]] = [{} for _ in self.areas]
        ends = labels[graph.edges]
        apart = ends[:, 0] != ends[:, 1]
        measures = np.stack([graph.lengths, graph.lengths * graph.contours], axis=1)
        for (a, b), border in zip(ends[apart].tolist(), measures[apart].tolist(), strict=True):
            self._extend(a, b, *border)

    def _extend(self, a: int, b: int, length: float, total: float) -> None:
        old_length, old_total = self.borders[a].get(b, (0.0, 0.0))
        self.borders[a][b] = self.borders[b][a] = (old_length + length, old_total + total)

    def strength(self, a: int, b: int) -> float:
        """Mean contour strength on the border between two regions."""
        length, total = self.borders[a][b]
        return total / length

    def merge(self, kept: int, gone: int) -> list[int]:
        """Merge two neighbours. Returns the regions whose border with `kept` has changed."""
        borders, self.borders[gone] = self.borders[gone], {}
        del borders[kept], self.borders[kept][gone]
        for neighbour, border in borders.items():
            del self.borders[neighbour][gone]
            self._extend(kept, neighbour, *border)
        self.areas[kept] += self.areas[gone]
        self._parent[gone] = kept
        return list(borders)

    def labels(self) -> np.ndarray:
        """(N,): the region of each superpixel, numbered from 0."""
        roots = self._parent
        while (roots[roots] != roots).any():
            roots = roots[roots]
        return np.unique(roots[self._labels], return_inverse=True)[1]


def merge_by_contour(
    graph: Graph, thresholds: tuple[float, ...], looks: np.ndarray | None = None
) -> list[np.ndarray]:
    """Remove the weakest border, again and again; return the labels at each rising threshold.

    Given (N, D) `looks`, a border is stronger by the distance between its regions' mean looks.
    """
    regions = Regions(graph, np.arange(len(graph)))
    means = None if looks is None else looks.tolist()

    def strength(a: int, b: int) -> float:
        return regions.strength(a, b) + (math.dist(means[a], means[b]) if means else 0)

    queue = [(strength(a, b), a, b) for a, b in graph.edges.tolist()]
    heapq.heapify(queue)
    cuts = []
    for threshold in thresholds:
        while queue and queue[0][0] < threshold:
            queued, a, b = heapq.heappop(queue)
            if b not in regions.borders[a] or strength(a, b) != queued:
                continue  # the border has changed since it was queued
            if len(regions.borders[a]) < len(regions.borders[b]):
                a, b = b, a
            changed = regions.merge(a, b)
            if means:
                share, changed = regions.areas[b] / regions.areas[a], list(regions.borders[a])
                means[a] = [x + share * (y - x) for x, y in zip(means[a], means[b], strict=True)]
            for neighbour in changed:
                heapq.heappush(queue, (strength(a, neighbour), a, neighbour))
        cuts.append(regions.labels())
    return cuts


def connected_segments(
    graph: Graph, labels: np.ndarray, smallest: float, most: int | None = None
) -> np.ndarray:
    """Cut labels into connected parts, and number those from the largest down.

    A part under the share `smallest` of the image, or outside the `most` largest, joins the
    neighbour across its weakest border, unless a mask has left it none.
    """
    inside = labels[graph.edges[:, 0]] == labels[graph.edges[:, 1]]
    count, parts = connected_components(graph.adjacency(inside.astype(np.int8)) > 0, directed=False)
    regions = Regions(graph, parts)
    queue = [(area, part) for part, area in enumerate(regions.areas)]
    heapq.heapify(queue)
    least = smallest * graph.areas.sum()
    while queue and (queue[0][0] < least or count > (most or count)):
        area, part = heapq.heappop(queue)
        if area == regions.areas[part] and regions.borders[part]:
            # Among equally weak borders, the longest.
            borders = regions.borders[part].items()
            host = min((total / length, -length, other) for other, (length, total) in borders)[2]
            regions.merge(host, part)
            heapq.heappush(queue, (regions.areas[host], host))
            count -= 1
    return by_area(regions.labels(), graph.areas)


def by_area(labels: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """Renumber labels from 0, the largest first."""
    order = np.argsort(-np.bincount(labels, areas), kind="stable")
    return np.argsort(order)[labels]
