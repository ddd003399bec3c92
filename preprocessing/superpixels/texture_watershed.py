"""Superpixels whose borders follow changes of texture, and not the edges within one."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.ndimage import gaussian_filter, zoom

from dpyseg.preprocessing.checks import check_count
from dpyseg.preprocessing.features import Feature
from dpyseg.preprocessing.graph import Graph
from dpyseg.preprocessing.images.picture import Picture
from dpyseg.preprocessing.superpixels.base import Superpixels
from dpyseg.preprocessing.superpixels.watershed import flood
from dpyseg.preprocessing.texture_factors import TextureFactors

BLUR = 6.0  # pixels
HALF_CONTOUR = 0.5  # the gradient of the factors, per pixel, at which a contour is one half


@dataclass(frozen=True)
class TextureWatershed(Superpixels):
    """Compact watershed on the gradient of `TextureFactors`. It uses no trained weights.

    A texture needs a certain area to show itself, so a larger picture gets more superpixels of the
    same size, up to `count`.
    """

    count: int = 10_000
    spacing: int = 16  #: the pixels between the centres of neighbouring superpixels
    features: ClassVar[tuple[Feature, ...]] = (TextureFactors(),)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("spacing", self.spacing, 10**4)

    def __call__(self, picture: Picture) -> Graph:
        contours = _contours(TextureFactors().describe(picture))
        count = min(self.count, max(1, round(contours.size / self.spacing**2)))
        return Graph.from_superpixels(flood(contours, count), contours)


def _contours(factors: np.ndarray) -> np.ndarray:
    """(h, w) from 0 to 1, given (h, w, D) factors."""
    height, width = factors.shape[:2]
    # The blur leaves no finer detail, so it is done at half the resolution.
    even = np.pad(factors, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
    rows = even[::2] + even[1::2]
    halved = (rows[:, ::2] + rows[:, 1::2]) / 4
    slopes = (gaussian_filter(halved, BLUR / 2, order, axes=(0, 1)) for order in ((0, 1), (1, 0)))
    gradient = np.sqrt(sum(np.einsum("hwd,hwd->hw", slope, slope) for slope in slopes)) / 2
    gradient = zoom(gradient, 2, order=1, mode="nearest", grid_mode=True)[:height, :width]
    return gradient / (gradient + HALF_CONTOUR)
