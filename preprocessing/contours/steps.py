"""Contours that need no training: steps in the values, measured against the noise around them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from dpyseg.preprocessing.exclusion import lazy_property
from dpyseg.preprocessing.graph import Graph
from dpyseg.preprocessing.images.enlarging import stretch

EDGE = 2.5  # the contrast that noise hardly ever reaches
PLAIN, CLEAR = 6.0, 4.0  # that of a step which nobody would doubt, and of one between flat areas
HIGHEST = 5.0  # of the relief before it is scaled, in an image with no plainer step
LEAST_FLAT = 4  # pixels in a flat area
BLUR = 1.2  # in pixels, which takes out about as much noise as halving the resolution does
#: Of the edges that are plain, at no trust and at full trust. A usual photograph has 0.2.
TRUSTED_SHARES = 0.78, 0.9


@dataclass(eq=False)
class Steps:
    """The slopes of an image of any number of planes. A slope over the noise is a contrast."""

    planes: np.ndarray  #: (h, w, D)
    slopes: np.ndarray  #: (h, w) lengths of the gradient, over all planes
    noise: np.ndarray  #: (h, w) about the slope that noise and texture have here
    inside: np.ndarray | bool  #: (h, w): False where a mask hides the image
    #: From 0 to 1: how far the image is made of flat areas and plain steps between them.
    trust: float = 0.0

    @classmethod
    def of(cls, planes: np.ndarray, least_noise: float, inside: np.ndarray | None = None) -> Self:
        """`least_noise` keeps the faintest steps in a flawless image from counting."""
        slopes, shown = _slopes(planes), True if inside is None else inside
        # Within four pixels of any step lies ground that only noise makes uneven. Texture has none.
        uneven = np.where(shown, ndimage.uniform_filter(slopes, 3), np.inf)
        ground = _around(np.minimum, uneven[::2, ::2], 5)
        usual = ground[known].mean() if (known := np.isfinite(ground)).any() else 0.0
        noise = ndimage.uniform_filter(np.where(known, ground, usual), 7) + (usual + least_noise)
        return cls(planes, slopes, stretch(noise, slopes.shape), shown)

    @classmethod
    def plain(
        cls, planes: np.ndarray, least_noise: float, inside: np.ndarray | None = None
    ) -> Self:
        """As `of`, with their `trust`. Noisy or blurred steps may be plain at half size."""
        steps = cls.of(planes, least_noise, inside)
        if (trust := steps._plainness()) < 1 and min(planes.shape[:2]) > 1:
            rows, columns = (side // 2 * 2 for side in planes.shape[:2])
            pairs = planes[:rows:2].astype(np.float32) + planes[1:rows:2]
            halved = (pairs[:, :columns:2] + pairs[:, 1:columns:2]) / 4
            within = None if inside is None else inside[:rows:2, :columns:2]
            if (coarse := cls.of(halved, least_noise, within)._plainness()) > 2 * trust:
                blurred = ndimage.gaussian_filter(planes.astype(np.float32), BLUR, axes=(0, 1))
                steps, trust = cls.of(blurred, least_noise / 2, inside), coarse
        steps.trust = trust  # a copy would work out its contrasts and flats again
        return steps

    @lazy_property
    def contrasts(self) -> np.ndarray:
        return self.slopes / self.noise

    def _plainness(self) -> float:
        """As `trust`, at this scale."""
        crests = (self.slopes > 0.8 * _around(np.maximum, self.slopes, 5)) & self.inside
        edges = crests & (self.contrasts > EDGE)
        plain = edges & (self.contrasts > PLAIN)
        clear, count = edges & (self.contrasts > CLEAR), max(int(edges.sum()), 1)
        if np.count_nonzero(clear) > TRUSTED_SHARES[0] * count:  # which few photographs have
            plain |= clear & self._between_flats()
        return float(np.interp(np.count_nonzero(plain) / count, TRUSTED_SHARES, (0, 1)))

    @property
    def relief(self) -> np.ndarray:
        """(h, w) from 0 to 1, with a ridge along the middle of each step."""
        heights = np.log1p(np.square(self.contrasts / EDGE))
        return heights / max(heights.max(), HIGHEST)

    @lazy_property
    def flats(self) -> np.ndarray:
        """(h, w): the areas that edges enclose, numbered from 1, and 0 on those edges."""
        flats = ndimage.label((self.contrasts < EDGE) & self.inside)[0]
        return flats * (np.bincount(flats.ravel()) >= LEAST_FLAT)[flats]

    @property
    def flanks(self) -> np.ndarray:
        """(h, w): whether a pixel lies on the side of an edge, however gently that slopes there."""
        peaks = _around(np.maximum, self.slopes, 7)
        return (peaks > EDGE * self.noise) & (3 * self.slopes > peaks)

    def summits(self, flats: np.ndarray) -> np.ndarray:
        """(M, 2): the level tops of blurred things, which are too round to hold one of `flats`."""
        level = self.slopes == _around(np.minimum, self.slopes, 5)
        level &= self.slopes < _around(np.maximum, self.slopes, 9) / 2
        return np.argwhere(level & (_around(np.maximum, flats, 5) == 0) & self.inside)

    def _between_flats(self) -> np.ndarray:
        """(h, w): whether two flat areas lie within four pixels."""
        flats = self.flats
        lowest = _around(np.minimum, np.where(flats, flats, flats.max()), 9)
        return _around(np.maximum, flats, 9) > lowest

    def levels(self, graph: Graph) -> np.ndarray:
        """(N, D): the superpixels' means, in which the mixed pixels on a step count for little."""
        weights = (1 + np.square(self.contrasts / EDGE))[..., None] ** -2
        return graph.sums(weights * self.planes) / graph.sums(weights)

    def contours(self, graph: Graph, even: float) -> np.ndarray:
        """(E,) from 0 to 1, and one half on a border whose contrast is `even`.

        It counts only as far as the two sides differ, so that a speck or a thin line on the border
        is no step, and nor is the flank of a step beside it.
        """
        first, second = self.levels(graph)[graph.edges.T]
        heights = np.linalg.norm(first - second, axis=1)
        slopes = np.minimum(graph.along_borders(self.slopes), heights / 2)
        odds = (slopes / (even * graph.along_borders(self.noise))) ** 4
        return odds / (1 + odds)


def _around(extreme: np.ufunc, grid: np.ndarray, side: int) -> np.ndarray:
    """(h, w): the `np.minimum` or `np.maximum` of a square about each pixel. SciPy's is slower."""
    grid, width = np.pad(grid, side // 2, "edge"), 1
    while shift := min(width, side - width):
        grid = extreme(grid[shift:], grid[:-shift])
        grid, width = extreme(grid[:, shift:], grid[:, :-shift]), width + shift
    return grid


def _slopes(planes: np.ndarray) -> np.ndarray:
    """(h, w): Sobel's gradient, in units for each pixel."""
    squares = np.zeros(planes.shape[:2], np.float32)
    kind = np.int16 if planes.dtype == np.uint8 else np.float32  # which is as exact, and quicker
    for plane in np.moveaxis(planes, -1, 0):
        padded = np.pad(plane.astype(kind), 1, "edge")
        down, across = padded[2:] - padded[:-2], padded[:, 2:] - padded[:, :-2]
        squares += np.square(down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:], dtype=np.float32)
        squares += np.square(across[:-2] + 2 * across[1:-1] + across[2:], dtype=np.float32)
    return np.sqrt(squares) / 8
