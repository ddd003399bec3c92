"""Cutting superpixels, so that none holds pixels of two kinds."""

from dataclasses import replace

import numpy as np
from skimage.measure import label

from dpyseg.preprocessing.graph import Graph
from dpyseg.preprocessing.images.enlarging import filled
from dpyseg.preprocessing.superpixels.merging import connected_segments

CERTAIN = 1.0  # the contour between superpixels of two kinds
SMALLEST_THING = 3  # in pixels. Anything smaller is taken for noise
MOST_THINGS = 4000  # beyond which the smallest are given up, to bound the time of a fit
SLIVER = 0.25  # as a share of an average superpixel


def cut_along(graph: Graph, kinds: np.ndarray) -> tuple[Graph, np.ndarray]:
    """Connected superpixels that each hold one of the (h, w) `kinds`, and the (N,) kind of each.

    A small thing becomes a superpixel however few there were, and a sliver joins a neighbour of its
    own kind.
    """
    inside = graph.index >= 0
    kinds = _without_specks(kinds, inside)
    if not np.ptp(kinds[inside]):
        return graph, np.full(len(graph), kinds[inside][0])
    pieces, least = graph.divided(kinds + 1), SLIVER / len(graph)
    own = np.empty(len(pieces), int)
    own[pieces.index[inside]] = kinds[inside]
    alike = np.equal(*own[pieces.edges.T])
    within_kinds = replace(
        pieces,
        edges=pieces.edges[alike],
        lengths=pieces.lengths[alike],
        contours=pieces.contours[alike],
    )
    groups = connected_segments(within_kinds, np.arange(len(pieces)), least)
    pieces = replace(pieces, contours=np.where(alike, pieces.contours, CERTAIN))
    cut = pieces.coarsened(groups)
    cut = replace(cut, areas=cut.areas.astype(int), lengths=cut.lengths.astype(int))
    return cut, own[np.unique(groups, return_index=True)[1]]


def _without_specks(kinds: np.ndarray, inside: np.ndarray) -> np.ndarray:
    things = label(np.where(inside, kinds + 1, 0), connectivity=1)
    sizes = np.bincount(things.ravel())
    sizes[0] = 0
    too_many = int(np.sort(sizes)[::-1][MOST_THINGS:].max(initial=0))
    kept = sizes >= max(SMALLEST_THING, too_many + 1)
    return filled(kinds, kept[things]) if kept.any() else np.full_like(kinds, kinds[inside].min())
