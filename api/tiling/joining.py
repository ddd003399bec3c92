"""From the segments of tiles to those of their scene."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from skimage.measure import label

from dpyseg.api.tiling.grid import Grid
from dpyseg.api.tiling.matching import matched
from dpyseg.api.tiling.seams import mosaic
from dpyseg.api.tiling.tile import Tile
from dpyseg.preprocessing.graph import Graph, crossings
from dpyseg.preprocessing.images.enlarging import NO_SEGMENT
from dpyseg.preprocessing.images.stores import strips
from dpyseg.preprocessing.superpixels.merging import connected_segments

#: Pixels at the working size, below which a piece that a seam has cut off is given away.
OFFCUT = 150


def joined(
    grid: Grid, tiles: Sequence[Tile], smallest: int, markers: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray | None]:
    """(H, W) labels, numbered as a `Segmentation`'s are, and the boundary probability if the tiles
    have it. That changes tiles at the same seams, so that no border is drawn twice."""
    groups, group_markers = matched(grid, tiles)

    def layers_of(number: int) -> list[np.ndarray]:
        tile, ids = tiles[number], np.append(groups[number], np.int32(NO_SEGMENT))
        return [ids[tile.labels], tile.contours, *([] if tile.doubts is None else tile.doubts[:1])]

    labels, contours, *boundaries = mosaic(grid, layers_of)
    graph, owners = _cut_into_pieces(labels, contours)
    marked = np.zeros(len(graph), bool)
    if markers is not None:
        marked[labels[(markers > 0) & (labels >= 0)]] = True
    segments, total = connected_segments(graph, owners, 0), graph.areas.sum()
    # A small piece is a thing of its own if it is most of what any tile saw of it.
    seen = _largest_areas(tiles, groups, len(group_markers))[owners]
    is_whole = 2 * np.bincount(segments, graph.areas)[segments] > seen
    for least, kept in ((OFFCUT * grid.zoom**2, marked | is_whole), (smallest, marked)):
        segments = connected_segments(graph, segments, least / total, kept=kept)
    ids = np.arange(segments.max() + 1)
    if markers is not None:
        ids[:] = 0
        ids[segments[marked]] = group_markers[owners[marked]]
        ids[ids == 0] = int(markers.max()) + 1 + np.arange(np.count_nonzero(ids == 0))
    numbers = np.append(ids[segments], NO_SEGMENT)
    for rows in strips(labels):
        labels[rows] = numbers[labels[rows]]
    if markers is not None:  # as in a tile, marks that are finer than the working size count too
        np.copyto(labels, markers, "unsafe", where=(markers > 0) & (labels >= 0))
    return labels, boundaries[0] if boundaries else None


def blended(grid: Grid, maps: Sequence[np.ndarray]) -> np.ndarray:
    """(H, W) float32 from the tiles' maps of values from 0 to 1, which fade into one another."""
    whole = np.zeros(grid.shape, np.float32)
    for window, own in zip(grid.windows, maps, strict=True):
        whole[window] += grid.weights(window) * own
    return np.minimum(whole, 1, out=whole)


def _cut_into_pieces(labels: np.ndarray, contours: np.ndarray) -> tuple[Graph, np.ndarray]:
    """Replace the labels by connected pieces. Returns the graph of those, and each one's label.

    No piece reaches beyond a strip of rows, which keeps the temporary arrays small.
    """
    owners, areas, ends, strengths, count = [], [], [], [], 0
    for rows in strips(labels):
        pieces, found = label(labels[rows], NO_SEGMENT, return_num=True, connectivity=1)
        own = np.empty(found + 1, int)
        own[pieces] = labels[rows]
        owners.append(own[1:])
        areas.append(np.bincount(pieces.ravel())[1:])
        labels[rows] = np.where(pieces, pieces + (count - 1), NO_SEGMENT)
        count += found
        linked = np.s_[max(rows.start - 1, 0) : rows.stop]
        for part, (near, far, apart) in (
            (linked, [*crossings(labels[linked])][0]),
            (rows, [*crossings(labels[rows])][1]),
        ):
            ends.append(np.sort([labels[part][side][apart] for side in (near, far)], 0))
            strengths.append(np.maximum(*(contours[part][side][apart] for side in (near, far))))
    # As complex numbers, lengths and contours are summed over each border at once.
    pairs = tuple(np.hstack(ends))
    borders = sparse.csr_array((1 + np.hstack(strengths) / 255 * 1j, pairs), (count, count)).tocoo()
    edges, lengths = np.stack([borders.row, borders.col], 1), borders.data.real
    no_centres = np.zeros((count, 2))
    graph = Graph(labels, np.hstack(areas), no_centres, edges, lengths, borders.data.imag / lengths)
    return graph, np.hstack(owners)


def _largest_areas(tiles: Sequence[Tile], groups: Sequence[np.ndarray], count: int) -> np.ndarray:
    """For each group, the area of its largest segment in any tile."""
    largest = np.zeros(count, int)
    for tile, own in zip(tiles, groups, strict=True):
        np.maximum.at(largest, own, np.bincount(tile.labels[tile.labels >= 0]))
    return largest
