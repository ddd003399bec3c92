"""Greedy merging of superpixels across weak contours, and cleaning up labellings."""

import numpy as np

from dpyseg.preprocessing.compiling import compiled
from dpyseg.preprocessing.graph import Graph
from dpyseg.preprocessing.superpixels.regions import Regions, merge_pieces, merge_weakest

SMALL_SHARE = 0.003  # of the image, under which a piece may be only a speck


def merge_by_contour(
    graph: Graph, thresholds: tuple[float, ...], descriptors: np.ndarray | None = None
) -> list[np.ndarray]:
    """Remove the weakest border, again and again; return the labels at each rising threshold.

    Given (N, D) `descriptors`, a border is stronger by the distance between its regions' means.
    """
    means = (
        np.empty((len(graph), 0)) if descriptors is None else np.array(descriptors, "f8", order="C")
    )
    return merge_weakest(Regions.of(graph), np.array(thresholds, float), means)


def connected_segments(
    graph: Graph,
    labels: np.ndarray,
    smallest: float,
    most: int | None = None,
    kept: np.ndarray | None = None,
) -> np.ndarray:
    """Cut labels into connected parts, and number those from the largest down.

    A part under the share `smallest` of the image, or outside the `most` largest, joins the
    neighbour across its weakest border, unless a mask has left it none. A part is never too small
    if it holds a superpixel for which the (N,) `kept` is True.
    """
    least, labels = float(smallest * graph.areas.sum()), np.array(labels, np.int64)
    regions = Regions.of(graph)
    if kept is not None:
        regions.areas[kept] += least
    pieces = merge_pieces(regions, labels, least, int(most or len(graph)))
    return by_area(pieces, graph.areas)


def linked_groups(links: np.ndarray, count: int) -> np.ndarray:
    """(count,): the groups that (2, E) links make of some items, in the order of their first."""
    return _linked_groups(np.ascontiguousarray(links.T, np.int64), count)


@compiled()
def _linked_groups(links: np.ndarray, count: int) -> np.ndarray:
    """Union-find, in which an item's parent always comes before it."""
    parents = np.arange(count)
    for link in range(len(links)):
        first, second = links[link, 0], links[link, 1]
        while first != second:
            first, second = max(first, second), min(first, second)
            above = parents[first]
            parents[first] = min(above, second)
            first = second if above == first else above
    groups, found = np.empty(count, np.int64), 0
    for item in range(count):
        groups[item] = found if parents[item] == item else groups[parents[item]]
        found += parents[item] == item
    return groups


def by_area(labels: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """Renumber labels from 0, the largest first."""
    order = np.argsort(-np.bincount(labels, areas), kind="stable")
    return np.argsort(order)[labels]
