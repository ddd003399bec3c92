"""Groups of superpixels that merge one pair at a time, in Numba."""

import heapq
from typing import NamedTuple

import numpy as np

from dpyseg.preprocessing.compiling import compiled
from dpyseg.preprocessing.graph import Graph


class Regions(NamedTuple):
    """Border e has the halves 2e and 2e + 1, and each region keeps a linked list of its halves."""

    owners: np.ndarray  #: (2E,) the region of each half
    following: np.ndarray  #: (2E,) the next half of the same region, or -1
    first: np.ndarray  #: (N,) a region's first half, or -1
    lengths: np.ndarray  #: (E,) 0 once a border is gone
    totals: np.ndarray  #: (E,) summed contour strength
    areas: np.ndarray  #: (N,)
    parents: np.ndarray  #: (N,) the region that each has joined, or itself
    shared: np.ndarray  #: (N,) scratch: the border with the region that is growing, or -1

    @classmethod
    def of(cls, graph: Graph) -> Regions:
        owners, unset = graph.edges.astype(np.int64).ravel(), np.full(len(graph), -1)
        lengths, areas = graph.lengths.astype(float), graph.areas.astype(float)
        following, first = _linked(owners, unset.copy())
        totals = lengths * graph.contours
        return cls(owners, following, first, lengths, totals, areas, np.arange(len(graph)), unset)


@compiled()
def _linked(owners: np.ndarray, first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    following = np.empty_like(owners)
    for half in range(len(owners)):
        following[half], first[owners[half]] = first[owners[half]], half
    return following, first


@compiled()
def _merge(regions: Regions, border: int) -> tuple[int, int]:
    """Merge the regions on both sides of a border. Returns the one kept and the one gone."""
    owners, following, first, lengths, totals, areas, parents, shared = regions
    kept, gone = owners[2 * border], owners[2 * border + 1]
    if areas[kept] < areas[gone]:
        kept, gone = gone, kept
    lengths[border], head = 0, -1
    for region in (kept, gone):
        half = first[region]
        while half >= 0:
            after, edge, neighbour = following[half], half // 2, owners[half ^ 1]
            if lengths[edge] and shared[neighbour] >= 0:
                lengths[shared[neighbour]] += lengths[edge]
                totals[shared[neighbour]] += totals[edge]
                lengths[edge] = 0
            elif lengths[edge]:
                shared[neighbour], owners[half], following[half], head = edge, kept, head, half
            half = after
    first[kept], first[gone], parents[gone] = head, -1, kept
    areas[kept] += areas[gone]
    while head >= 0:
        shared[owners[head ^ 1]], head = -1, following[head]
    return kept, gone


@compiled()
def _labels(parents: np.ndarray) -> np.ndarray:
    """The region of each superpixel, numbered from 0."""
    numbers, labels, count = np.empty_like(parents), np.empty_like(parents), 0
    for region in range(len(parents)):
        numbers[region] = count
        count += parents[region] == region
    for member in range(len(parents)):
        region = member
        while parents[region] != region:
            region = parents[region]
        labels[member] = numbers[region]
    return labels


@compiled()
def _strength(regions: Regions, border: int, descriptors: np.ndarray) -> float:
    a, b, squared = regions.owners[2 * border], regions.owners[2 * border + 1], 0.0
    for axis in range(descriptors.shape[1]):
        squared += (descriptors[a, axis] - descriptors[b, axis]) ** 2
    return regions.totals[border] / regions.lengths[border] + squared**0.5


@compiled()
def merge_weakest(
    regions: Regions, thresholds: np.ndarray, descriptors: np.ndarray
) -> list[np.ndarray]:
    """See `merge_by_contour`. The (N, D) `descriptors` become the means of the regions."""
    queue = [
        (_strength(regions, border, descriptors), border) for border in range(len(regions.lengths))
    ]
    strengths = [strength for strength, _ in queue]
    heapq.heapify(queue)
    cuts = []
    for threshold in thresholds:
        while len(queue) and queue[0][0] < threshold:
            queued, border = heapq.heappop(queue)
            if not regions.lengths[border] or strengths[border] != queued:
                continue  # the border has changed since it was queued
            kept, gone = _merge(regions, border)
            share, half = regions.areas[gone] / regions.areas[kept], regions.first[kept]
            for axis in range(descriptors.shape[1]):
                descriptors[kept, axis] += share * (
                    descriptors[gone, axis] - descriptors[kept, axis]
                )
            while half >= 0:
                strength = _strength(regions, half // 2, descriptors)
                if strength != strengths[half // 2]:
                    strengths[half // 2] = strength
                    heapq.heappush(queue, (strength, half // 2))
                half = regions.following[half]
        cuts.append(_labels(regions.parents))
    return cuts


@compiled()
def merge_pieces(regions: Regions, labels: np.ndarray, least: float, most: int) -> np.ndarray:
    """See `connected_segments`."""
    owners, following, first, lengths, totals, areas, parents, _ = regions
    for border in range(len(lengths)):
        if lengths[border] and labels[owners[2 * border]] == labels[owners[2 * border + 1]]:
            _merge(regions, border)
    queue = [(areas[part], part) for part in range(len(areas)) if parents[part] == part]
    count = len(queue)
    heapq.heapify(queue)
    while len(queue) and (queue[0][0] < least or count > most):
        area, part = heapq.heappop(queue)
        half, weakest = first[part] if area == areas[part] else -1, (np.inf, 0.0, -1)
        while half >= 0:
            border, half = half // 2, following[half]
            if lengths[border]:  # among equally weak borders, the longest
                candidate = (totals[border] / lengths[border], -lengths[border], border)
                weakest = candidate if candidate < weakest else weakest
        if weakest[2] >= 0:
            kept = _merge(regions, weakest[2])[0]
            heapq.heappush(queue, (areas[kept], kept))
            count -= 1
    return _labels(parents)
