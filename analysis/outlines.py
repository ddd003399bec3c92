"""Polygons that hold exactly the pixels of each segment.

A run is a rectangle, one pixel wide. The runs of a connected piece are glued together along a
spanning tree of those that touch, and the polygon is the outline of that. Where the tree leaves two
runs unglued, the outline passes between them and back, through a slit of no width. That is how it
reaches a hole, which COCO's polygons have no other way to describe.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import minimum_spanning_tree

from dpyseg.analysis.runs import Runs
from dpyseg.preprocessing.compiling import compiled


def outlines(runs: Runs) -> list[list[np.ndarray]]:
    """For each segment, the (corners, 2) x and y of a polygon for each of its connected pieces.

    The corners are those of pixels, so the first pixel spans 0 to 1.
    """
    found: list[list[np.ndarray]] = [[] for _ in runs.ids]
    if not found:
        return found
    # Edge 2r runs rightwards along the top of run r, and edge 2r + 1 back along its bottom.
    following = _following_edges(len(runs.tops), *_glued(runs))
    rows = np.stack([runs.tops, runs.bottoms], 1).ravel()
    ends = np.stack([runs.columns + 1, runs.columns], 1).ravel()
    edges, starts = _cycles(following)
    for own in np.split(edges, starts[1:]):
        turns = own[rows[own] != rows[following[own]]]
        corners = np.stack([ends[turns], rows[turns], ends[turns], rows[following[turns]]], 1)
        found[runs.segments[own[0] // 2]].append(corners.reshape(-1, 2))
    return found


def _glued(runs: Runs) -> tuple[np.ndarray, np.ndarray]:
    """The left and the right run of each pair in the trees, in order of both."""
    count, (height, width) = len(runs.tops), runs.shape
    # On one line, with a spare column between segments, touching runs are an interval.
    offsets = (runs.segments * (width + 1) + runs.columns) * height
    tops, bottoms = offsets + runs.tops, offsets + runs.bottoms
    first = np.searchsorted(bottoms, tops + height, "right")
    numbers = np.searchsorted(tops, bottoms + height) - first
    left = np.arange(count).repeat(numbers)
    right = np.arange(len(left)) + (first - numbers.cumsum() + numbers)[left]
    shared = np.minimum(runs.bottoms[left], runs.bottoms[right])
    shared -= np.maximum(runs.tops[left], runs.tops[right])
    # The longest contacts are glued, so that the slits are as short as they can be.
    contacts = sparse.csr_array((height + 1.0 - shared, (left, right)), (count, count))
    left, right = np.sort(minimum_spanning_tree(contacts).tocoo().coords, 0)
    order = np.lexsort((right, left))
    return left[order], right[order]


def _following_edges(count: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """(2R,): the edge that the outline takes after each, going clockwise."""
    following = np.arange(2 * count) ^ 1  # round a side that nothing is glued to
    same_left, same_right = left[1:] == left[:-1], right[1:] == right[:-1]
    # A top leads to the highest neighbour on its right: to the top of that or, if that is also
    # glued to a run above this one, back along the bottom of that run.
    pairs = np.flatnonzero(np.diff(left, prepend=-1))
    blocked = np.append(False, same_right)[pairs]
    following[2 * left[pairs]] = np.where(blocked, 2 * left[pairs - 1] + 1, 2 * right[pairs])
    # A bottom does the same upside down, with the lowest neighbour on its left.
    pairs = np.flatnonzero(np.diff(right, append=-1))
    blocked, below = np.append(same_left, False)[pairs], np.roll(right, -1)[pairs]
    following[2 * right[pairs] + 1] = np.where(blocked, 2 * below, 2 * left[pairs] + 1)
    return following


@compiled(nogil=True)
def _cycles(following: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All edges, one outline after another, and the place at which each outline starts."""
    edges, starts = np.empty_like(following), np.zeros(len(following), np.bool_)
    seen, done = starts.copy(), 0
    for first in range(len(following)):
        edge = first
        while not seen[edge]:
            edges[done], starts[done], seen[edge] = edge, edge == first, True
            edge, done = following[edge], done + 1
    return edges, np.flatnonzero(starts)
