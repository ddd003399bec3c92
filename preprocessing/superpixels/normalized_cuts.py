"""The thesis's superpixels: normalized cuts of a pixel affinity graph (section 3).

A thousand eigenvectors of a matrix with a row per pixel are out of reach, so the problem is
solved at two scales. Eigenvectors are sought among the functions that are constant on tiny
basins of a few pixels (the Rayleigh-Ritz method), and the cut is made in two rounds: into
about sqrt(count) parts, then each part into its share of the superpixels.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import linalg, ndimage, sparse
from scipy.sparse.linalg import eigsh
from skimage.draw import line
from skimage.filters import sobel

from dpyseg.preprocessing.clustering import kmeans, nearest
from dpyseg.preprocessing.features import HSV, Feature, Texture
from dpyseg.preprocessing.graph import Graph
from dpyseg.preprocessing.images.picture import Picture
from dpyseg.preprocessing.superpixels.base import Superpixels
from dpyseg.preprocessing.superpixels.merging import connected_segments
from dpyseg.preprocessing.superpixels.pixel_cues import Cues, chi_squared
from dpyseg.preprocessing.superpixels.watershed import flood

#: The (row, column) steps at which pixels are compared; each also stands for its opposite.
OFFSETS = ((0, 1), (1, 0), (2, 2), (2, -2), (0, 3), (3, 0))
HSV_SCALES = (0.1, 0.1, 0.1)  # sigma_h, sigma_s and sigma_v
TEXTURE_SCALE = 0.1  # sigma_tex
BASINS_PER_SUPERPIXEL = 8

Window = tuple[slice, slice]


@dataclass(frozen=True)
class NormalizedCuts(Superpixels):
    """Spectral clustering of colour, texture and intervening-contour affinities."""

    features: ClassVar[tuple[Feature, ...]] = (HSV(), Texture())

    def __call__(self, picture: Picture) -> Graph:
        cues = Cues.of(picture)
        gradient = np.add.reduce([sobel(picture.rgb[..., c] / np.float32(255)) for c in range(3)])
        basins = Graph.from_superpixels(
            flood(gradient, BASINS_PER_SUPERPIXEL * max(self.count, 1000))
        )
        affinity = _between_basins(cues, basins.index)
        rng = np.random.default_rng(0)
        parts = spectral_clusters(affinity, round(self.count**0.5), rng)
        labels = np.empty(len(basins), int)
        for part in np.unique(parts):
            members = np.flatnonzero(parts == part)
            share = round(self.count * basins.areas[members].sum() / basins.index.size)
            pieces = spectral_clusters(affinity[members][:, members], share, rng)
            labels[members] = part * len(basins) + pieces
        superpixels = connected_segments(basins, labels, smallest=0, most=self.count)
        # A ridge is one pixel wide, and a border may run just beside it.
        return Graph.from_superpixels(
            superpixels[basins.index], ndimage.maximum_filter(cues.contours, 3)
        )


def pixel_affinities(cues: Cues) -> Iterator[tuple[Window, Window, np.ndarray]]:
    """For each offset, two windows and W = W_IC (W_HSV + W_TEXTURE) between them (3.3)."""
    height, width = cues.contours.shape
    for down, right in OFFSETS:
        if down >= height or abs(right) >= width:
            continue
        left = max(0, -right)
        on_the_way = [
            (
                slice(row, row + height - down),
                slice(left + column, left + column + width - abs(right)),
            )
            for row, column in zip(*line(0, 0, down, right), strict=True)
        ]
        near, far = on_the_way[0], on_the_way[-1]
        intervening = 1 - np.maximum.reduce([cues.contours[window] for window in on_the_way])
        channels = zip(cues.hsv, HSV_SCALES, strict=True)
        colour = np.exp(-sum(chi_squared(h[:, *near], h[:, *far]) / scale for h, scale in channels))
        texture = np.exp(
            -cues.texton_distances[cues.textons[near], cues.textons[far]] / TEXTURE_SCALE
        )
        yield near, far, intervening * (colour + texture)


def _between_basins(cues: Cues, basins: np.ndarray) -> sparse.csr_array:
    """P' W P, where P marks the basin of each pixel."""
    count = basins.max() + 1
    summed = sparse.eye_array(count, format="csr") * 1e-6  # so that no degree is zero
    for near, far, weights in pixel_affinities(cues):
        ends = (basins[near].ravel(), basins[far].ravel())
        summed += sparse.csr_array((weights.ravel().astype(float), ends), shape=(count, count))
    return summed + summed.T


def smallest_eigenvectors(affinity: sparse.csr_array, count: int) -> np.ndarray:
    """(M, count): the solutions of (D - W) y = lambda D y with the smallest lambda (3.1)."""
    root = affinity.sum(1) ** -0.5
    laplacian = sparse.eye_array(len(root)) - affinity * root * root[:, None]
    if len(root) < max(200, 4 * count):
        vectors = linalg.eigh(laplacian.toarray(), subset_by_index=(0, count - 1))[1]
    else:
        start = np.random.default_rng(0).random(len(root))
        vectors = eigsh(laplacian.tocsc(), count, sigma=-1e-4, v0=start, tol=1e-3)[1]
    return vectors * root[:, None]


def spectral_clusters(
    affinity: sparse.csr_array, count: int, rng: np.random.Generator
) -> np.ndarray:
    """(M,): k-means on the directions of the rows of the first `count` eigenvectors."""
    points = smallest_eigenvectors(affinity, min(max(count, 1), affinity.shape[0]))
    points /= np.linalg.norm(points, axis=1, keepdims=True) + 1e-12
    return nearest(points, kmeans(points, points.shape[1], rng))
