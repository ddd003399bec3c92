"""Which segments of different tiles are one thing.

Two segments that overlap want to be one, since otherwise a border must be invented between their
tiles. Two that touch within a tile want to stay apart, since otherwise their border is lost. Both
wishes are lengths of border, and add up as groups grow, so a tile that misses a border cannot undo
all that others have found. This is greedy additive edge contraction for the multicut problem.
"""

import heapq
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from dpyseg.api.tiling.grid import Grid
from dpyseg.api.tiling.tile import Tile
from dpyseg.preprocessing.graph import crossings

#: The costs of a pixel of border that is invented, and of one that is lost where there is no
#: contour. One on the strongest contour costs `CONTOUR` more.
INVENTED, LOST, CONTOUR = 3.0, 1.0, 8.0
SHARED = 0.5  # of the smaller segment's part in an overlap. Less may be a border that has shifted


def matched(grid: Grid, tiles: Sequence[Tile]) -> tuple[list[np.ndarray], np.ndarray]:
    """For each tile the group of each of its segments, and for each group its marker or 0."""
    markers = np.concatenate([tile.markers for tile in tiles])
    firsts = np.cumsum([0, *(len(tile.markers) for tile in tiles)])
    # All segments with one marker begin as one group.
    names = np.where(markers > 0, -markers, np.arange(len(markers)))
    names, nodes = np.unique(names, return_inverse=True)
    bonds: list[dict[int, float]] = [{} for _ in names]
    for first, second, table in _wishes(grid, tiles):
        ends = nodes[firsts[first] + table.row], nodes[firsts[second] + table.col]
        for a, b, wish in zip(*(x.tolist() for x in (*ends, table.data)), strict=True):
            if a != b:
                bonds[a][b] = bonds[b][a] = bonds[a].get(b, 0) + wish
    own = np.maximum(-names, 0)
    groups = _contracted(bonds, own)
    return np.split(groups[nodes], firsts[1:-1]), own


def _wishes(grid: Grid, tiles: Sequence[Tile]) -> Iterator[tuple[int, int, sparse.coo_array]]:
    """Two tiles, and the length of border that is saved by joining each pair of their segments."""
    across, overlap = len(grid.columns), grid.overlap
    for number, (tile, window) in enumerate(zip(tiles, grid.windows, strict=True)):
        labels, weights = tile.labels, grid.weights(window)
        for near, far, apart in crossings(labels):
            costs = weights[near][apart] * (LOST + CONTOUR / 255 * tile.contours[near][apart])
            yield number, number, _table(labels[near][apart], labels[far][apart], -costs)
        if number % across:
            before = tiles[number - 1].labels[:, -overlap:]
            yield number - 1, number, _overlaps(before, labels[:, :overlap], weights[:, :overlap])
        if number >= across:
            before = tiles[number - across].labels[-overlap:]
            yield (
                number - across,
                number,
                _overlaps(before.T, labels[:overlap].T, weights[:overlap].T),
            )


def _overlaps(before: np.ndarray, after: np.ndarray, weights: np.ndarray) -> sparse.coo_array:
    """Of an overlap that is (length, width), given the later tile's `weights` there."""
    # Each row adds up to its share of a pixel of seam, and counts most where both tiles see well.
    weights = weights * weights[:, ::-1] / weights.max(1, keepdims=True)
    weights *= 6 / weights.shape[1]
    table = _table(before[before >= 0], after[before >= 0], weights[before >= 0])
    smaller = np.minimum(table.sum(1)[table.row], table.sum(0)[table.col])
    table.data *= INVENTED * (table.data > SHARED * smaller)
    table.eliminate_zeros()
    return table


def _table(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> sparse.coo_array:
    """The sum of the weights for each pair of ids."""
    shape = int(first.max(initial=0)) + 1, int(second.max(initial=0)) + 1
    return sparse.csr_array((weights, (first, second)), shape).tocoo()


def _contracted(bonds: list[dict[int, float]], markers: np.ndarray) -> np.ndarray:
    """Join across the strongest bond while one is positive. A group takes on its member's marker,
    in place, and no two markers are joined."""
    queue = [(-x, a, b) for a, own in enumerate(bonds) for b, x in own.items() if a < b and x > 0]
    heapq.heapify(queue)
    joins = []
    while queue:
        queued, kept, gone = heapq.heappop(queue)
        if bonds[kept].get(gone) != -queued or (markers[kept] and markers[gone]):
            continue
        if len(bonds[kept]) < len(bonds[gone]):  # so that a background is not copied each time
            kept, gone = gone, kept
        for other, bond in bonds[gone].items():
            del bonds[other][gone]
            if other != kept:
                total = bonds[kept][other] = bonds[other][kept] = bonds[kept].get(other, 0) + bond
                if total > 0:
                    heapq.heappush(queue, (-total, kept, other))
        bonds[gone], markers[kept] = {}, max(markers[kept], markers[gone])
        joins.append((kept, gone))
    groups = np.arange(len(bonds), dtype=np.int32)
    for kept, gone in reversed(joins):
        groups[gone] = groups[kept]
    return groups
