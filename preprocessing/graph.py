"""Superpixels as a graph: their sizes, their centres, and the borders between them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse

from dpyseg.preprocessing.images.enlarging import NO_SEGMENT, stretch

MAX_SUPERPIXELS = 50_000


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """N superpixels and the E borders between neighbours."""

    index: np.ndarray  #: (h, w) the superpixel of each pixel, from 0 to N - 1, or -1 if masked
    areas: np.ndarray  #: (N,) in pixels
    centres: np.ndarray  #: (N, 2) row and column, in units of sqrt(h w)
    edges: np.ndarray  #: (E, 2) neighbours, the lower index first
    lengths: np.ndarray  #: (E,) border lengths in pixels
    contours: np.ndarray  #: (E,) mean contour strength on each border, from 0 to 1
    #: For a kernel, the (N, D) `values` of the scene that the graph belongs to, by name.
    values: Mapping[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.areas)

    def __repr__(self) -> str:
        return f"Graph({len(self)} superpixels, {len(self.edges)} edges)"

    @classmethod
    def from_superpixels(cls, superpixels: np.ndarray, contours: np.ndarray | None = None) -> Graph:
        """Build the graph of an integer label image. Superpixels are numbered in order of id.

        Pixels with a negative id belong to none.
        """
        superpixels = np.asarray(superpixels)
        if superpixels.ndim != 2 or superpixels.dtype.kind not in "iu" or superpixels.size == 0:
            raise ValueError(
                "superpixels must be an (H, W) array of integers, "
                f"not {superpixels.dtype} of shape {superpixels.shape}"
            )
        contours = np.zeros(superpixels.shape) if contours is None else np.asarray(contours)
        if contours.shape != superpixels.shape or not ((contours >= 0) & (contours <= 1)).all():
            raise ValueError(f"contours must have shape {superpixels.shape} and lie in [0, 1]")
        inside, index = superpixels >= 0, np.full(superpixels.shape, NO_SEGMENT)
        flat = superpixels[inside].astype(np.int64)
        if flat.max(initial=0) > superpixels.size or not np.bincount(flat).all():
            flat = np.unique(flat, return_inverse=True)[1]
        areas = np.bincount(flat)
        if not 0 < len(areas) <= MAX_SUPERPIXELS:
            raise ValueError(
                f"{len(areas):,} superpixels; the limits are 1 and {MAX_SUPERPIXELS:,}"
            )
        index[inside] = flat
        rows, columns = (np.arange(side) + 0.5 for side in index.shape)
        places = np.broadcast_arrays(rows[:, None], columns)
        sums = [np.bincount(flat, axis[inside]) for axis in places]
        centres = np.stack(sums, axis=1) / areas[:, None] / np.sqrt(index.size)
        return cls(index.astype(np.int32), areas, centres, *_borders(index, contours, len(areas)))

    @classmethod
    def grid(cls, rows: int, columns: int, cell: int = 1) -> Graph:
        """Square superpixels of side `cell`, with no contours."""
        cells = np.arange(rows * columns).reshape(rows, columns)
        return cls.from_superpixels(cells.repeat(cell, 0).repeat(cell, 1))

    @property
    def relative_lengths(self) -> np.ndarray:
        """(E,) border lengths, in sides of an average superpixel."""
        return self.lengths / np.sqrt(self.areas.mean())

    def spread(self, values: np.ndarray, outside: float = NO_SEGMENT) -> np.ndarray:
        """(h, w): one value per superpixel, over its pixels."""
        values = np.asarray(values)
        return np.append(values, np.array(outside).astype(np.promote_types(values.dtype, np.int8)))[
            self.index
        ]

    def sums(self, grid: np.ndarray) -> np.ndarray:
        """(N, D): over each superpixel's pixels, of a (rows, columns, D) grid that spans them."""
        count = grid[..., 0].size
        cells = stretch(np.arange(count).reshape(grid.shape[:2]), self.index.shape)
        pixels = np.ones(cells.size, np.float32), (self.index.ravel() + 1, cells.ravel())
        overlaps = sparse.coo_array(pixels, shape=(len(self) + 1, count))
        # Where many pixels share a cell of many values, it pays to add up their overlaps first.
        return ((overlaps.tocsr() if grid.shape[2] > 16 else overlaps) @ grid.reshape(count, -1))[
            1:
        ]

    def means(self, grid: np.ndarray) -> np.ndarray:
        """As `sums`, divided by the areas."""
        return self.sums(grid) / self.areas[:, None]

    def along_borders(self, grid: np.ndarray) -> np.ndarray:
        """(E,): as `contours`, for another (h, w) map."""
        return _borders(self.index.astype(np.int64), grid, len(self))[2]

    def within(self, inside: np.ndarray) -> Graph:
        """The graph of the connected pieces that an (h, w) mask leaves of the superpixels."""
        return self.divided(inside)

    def divided(self, parts: np.ndarray) -> Graph:
        """The graph of the connected pieces into which (h, w) ids cut the superpixels.

        Pixels with the id 0 are left out. A new border within a superpixel has no contour.
        """
        from skimage.measure import label

        inside = (parts > 0) & (self.index >= 0)
        pairs = np.where(inside, self.index + len(self) * parts.astype(np.int64), 0)
        pieces = label(pairs, background=0, connectivity=1) - 1
        graph = Graph.from_superpixels(pieces)
        parents = np.empty(len(graph), int)
        parents[pieces[inside]] = self.index[inside]
        if not len(graph.edges):
            return graph
        return replace(graph, contours=self.adjacency(self.contours)[tuple(parents[graph.edges].T)])

    def coarsened(self, labels: np.ndarray) -> Graph:
        """The graph of groups of superpixels, given (N,) labels from 0 with none missing."""
        areas = np.bincount(labels, self.areas)
        centres = np.stack([np.bincount(labels, self.areas * axis) for axis in self.centres.T], 1)
        ends = np.sort(labels[self.edges], axis=1)
        apart = ends[:, 0] != ends[:, 1]
        edges, edge = np.unique(ends[apart], axis=0, return_inverse=True)
        lengths, totals = (np.bincount(edge, (self.lengths * x)[apart]) for x in (1, self.contours))
        return Graph(
            self.spread(labels), areas, centres / areas[:, None], edges, lengths, totals / lengths
        )

    def adjacency(self, weights: np.ndarray) -> sparse.csr_array:
        """The symmetric (N, N) matrix with one weight per edge."""
        upper = sparse.csr_array((weights, tuple(self.edges.T)), shape=(len(self), len(self)))
        return upper + upper.T


def crossings(ids: np.ndarray) -> Iterator[tuple[Any, Any, np.ndarray]]:
    """Down, then across: the windows of neighbouring pixels, and where two segments meet."""
    for near, far in ((np.s_[:-1], np.s_[1:]), (np.s_[:, :-1], np.s_[:, 1:])):
        yield near, far, (ids[near] != ids[far]) & (np.minimum(ids[near], ids[far]) >= 0)


def _borders(
    index: np.ndarray, contours: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    keys, strengths, width = [], [], index.shape[1]
    ids, heights = index.ravel(), contours.ravel()
    for (_, _, crossing), across in zip(crossings(index), (False, True), strict=True):
        near = np.flatnonzero(crossing)  # taking by position is far quicker than by a mask
        near = near + near // max(width - 1, 1) if across else near
        far = near + (1 if across else width)
        a, b = ids[near], ids[far]
        keys.append(np.minimum(a, b) * count + np.maximum(a, b))
        strengths.append(np.maximum(heights[near], heights[far]))
    pairs, edge, lengths = np.unique(np.concatenate(keys), return_inverse=True, return_counts=True)
    totals = np.bincount(edge, np.concatenate(strengths))
    return np.stack(np.divmod(pairs, count), axis=1), lengths, totals / lengths
